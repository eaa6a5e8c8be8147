"""Trains an MLP block whose batch is split over one mesh axis and hidden units over the other.

The model holds no collective. Each device runs its own shard's kernels, and the second layer's
partial products are summed before its bias and residual are added. With no accelerator, eight CPU
devices stand in.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh

from jax_cutlass import cutlass_gemm

BATCH, WIDTH, HIDDEN_PER_DEVICE = 128, 64, 64
LEARNING_RATE = 0.5

Parameters = dict[str, jax.Array]

SHARDINGS = {
    "up": jax.P(None, "model"),
    "up_bias": jax.P("model"),
    "down": jax.P("model", None),
    "down_bias": jax.P(),
}


def initialize(key: jax.Array, hidden: int) -> Parameters:
    up, down = jax.random.split(key)
    return {
        "up": jax.random.normal(up, (WIDTH, hidden)) / WIDTH**0.5,
        "up_bias": jnp.zeros(hidden),
        "down": jax.random.normal(down, (hidden, WIDTH)) / hidden**0.5,
        "down_bias": jnp.zeros(WIDTH),
    }


def block(parameters: Parameters, x: jax.Array) -> jax.Array:
    up, down = (parameters[name].astype(x.dtype) for name in ("up", "down"))
    hidden = cutlass_gemm(x, up, bias=parameters["up_bias"], activation="gelu")
    return cutlass_gemm(hidden, down, x, bias=parameters["down_bias"], out_dtype=jnp.float32)


@jax.jit
def step(parameters: Parameters, x: jax.Array, y: jax.Array) -> tuple[Parameters, jax.Array]:
    def squared_error(parameters: Parameters) -> jax.Array:
        return jnp.square(block(parameters, x) - y).mean()

    loss, gradients = jax.value_and_grad(squared_error)(parameters)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients), loss


def train(mesh: Mesh, steps: int) -> tuple[Parameters, list[float]]:
    """Fits the sine of random inputs. Returns the parameters, and each step's loss."""
    x = jax.random.normal(jax.random.key(0), (BATCH, WIDTH), jnp.bfloat16)
    parameters = initialize(jax.random.key(1), HIDDEN_PER_DEVICE * mesh.shape["model"])
    losses = []
    with jax.set_mesh(mesh):
        x, y = jax.device_put((x, jnp.sin(x)), jax.P("data"))
        parameters = jax.device_put(parameters, SHARDINGS)
        for _ in range(steps):
            parameters, loss = step(parameters, x, y)
            losses.append(float(loss))
    return parameters, losses


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    data = math.gcd(jax.device_count(), 2)
    shape = (data, jax.device_count() // data)
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Explicit,) * 2)
    parameters, losses = train(mesh, steps=100)
    print(f"{mesh.size} {jax.default_backend()} devices, as {dict(mesh.shape)}")
    for name, value in parameters.items():
        print(f"  {name}: {jax.typeof(value)}")
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
