"""Trains a Llama under FSDP, with and without `fuse`, on the bytes of Python's language reference.

Each device holds a slice of every matrix and of the optimizer's state, and takes its own part of
the batch. The model knows nothing of either: the mesh's axis is Auto, so XLA gathers the weights
and scatters their gradients. With no accelerator, eight CPU devices train a tiny model.
It needs optax.
"""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from llama_model import Config, loss, random_parameters

from jax_cutlass import explain, fuse

OPTIMIZER = optax.adamw(1e-3)


def sharding_for(mesh: Mesh, array: Any) -> NamedSharding:
    """Divides the last axis of each matrix. Every device holds all of anything else."""
    is_divided = array.ndim > 1 and array.shape[-1] % mesh.size == 0
    return NamedSharding(mesh, jax.P(*[None] * (array.ndim - 1), "data") if is_divided else jax.P())


def train(
    config: Config, wrap: Callable[..., Any], mesh: Mesh, batches: np.ndarray
) -> tuple[Any, list[float]]:
    """`batches` is steps x sequences x bytes. Returns the parameters, and each step's loss."""

    def initialize() -> Any:
        parameters = random_parameters(config, jax.random.key(0))
        return parameters, OPTIMIZER.init(parameters)

    def step(state: Any, text: jax.Array) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(functools.partial(loss, config))(parameters, text)
        updates, moments = OPTIMIZER.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    shardings = jax.tree.map(functools.partial(sharding_for, mesh), jax.eval_shape(initialize))
    losses = []
    with jax.set_mesh(mesh):
        state = jax.jit(initialize, out_shardings=shardings)()
        texts = [jax.device_put(batch, jax.P("data")) for batch in batches]
        jitted = jax.jit(wrap(step), out_shardings=(shardings, None), donate_argnums=0)
        gemms = explain(jitted, state, texts[0])
        taken = sum(gemm.kernel != "xla" for gemm in gemms)
        print(f"  {taken} of the step's {len(gemms)} products run on jax_cutlass.")
        for text in texts:
            state, value = jitted(state, text)
            losses.append(float(value))
    return state[0], losses


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    if jax.default_backend() == "gpu":
        config, sequences, length, fused = Config(256, 8, 1024, 4096, 16, 4), 32, 256, fuse
    else:
        # The cost model would leave such small products to XLA.
        config, sequences, length = Config(256, 2, 64, 128, 2, 2), 2, 32
        fused = functools.partial(fuse, take=lambda gemm: True)

    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(
        0, len(text) - length, (40, sequences * mesh.size, 1)
    )
    batches = text[starts + np.arange(length + 1)]
    print(f"{mesh.size} {jax.default_backend()} devices")
    for name, wrap in {"XLA": lambda step: step, "fuse": fused}.items():
        print(name)
        _, losses = train(config, wrap, mesh, batches)
        print(f"  The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
