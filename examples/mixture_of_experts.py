"""Trains a mixture-of-experts SwiGLU layer on scikit-learn's handwritten digits.

Each image goes to two of eight experts. The routing changes at every step, and nothing recompiles.
"""

import argparse

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

from jax_cutlass import explain, ragged_dot

Array = jax.Array
Parameters = dict[str, Array]

EXPERTS, CHOSEN, WIDTH, HIDDEN, CLASSES = 8, 2, 64, 128, 10
TRAINING_IMAGES = 1400


def initial_parameters(key: Array) -> Parameters:
    shapes = {
        "router": (WIDTH, EXPERTS),
        "gate": (EXPERTS, WIDTH, HIDDEN),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "head": (WIDTH, CLASSES),
    }
    keys = jax.random.split(key, len(shapes))
    weights = {
        name: jax.random.normal(own, shape) * shape[-2] ** -0.5
        for (name, shape), own in zip(shapes.items(), keys, strict=True)
    }
    return weights | {"bias": jnp.zeros((EXPERTS, WIDTH))}


def experts(p: Parameters, x: Array) -> Array:
    scores, chosen = jax.lax.top_k(x @ p["router"], CHOSEN)
    # Sorting the copies of the tokens puts each expert's rows next to each other.
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
    weights = jax.nn.softmax(scores).ravel()[order, None]

    hidden = ragged_dot(
        x[order // CHOSEN], (p["gate"], p["up"]), sizes, epilogue=lambda g, u: jax.nn.silu(g) * u
    )
    y = ragged_dot(hidden, p["down"], sizes, bias=p["bias"], epilogue=lambda z: z * weights)
    return y[jnp.argsort(order)].reshape(len(x), CHOSEN, WIDTH).sum(1)


def logits(parameters: Parameters, images: Array) -> Array:
    p, x = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (parameters, images))
    return ((x + experts(p, x)) @ p["head"]).astype(jnp.float32)


def loss(parameters: Parameters, images: Array, labels: Array) -> Array:
    scores = jax.nn.log_softmax(logits(parameters, images))
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def step(parameters: Parameters, images: Array, labels: Array) -> tuple[Parameters, Array]:
    value, gradients = jax.value_and_grad(loss)(parameters, images, labels)
    return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, gradients), value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    digits = load_digits()
    images, labels = jnp.asarray(digits.data / 8 - 0.6), jnp.asarray(digits.target)
    training = images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]
    parameters = initial_parameters(jax.random.key(0))
    print(explain(step, parameters, *training), end="\n\n")
    for number in range(1, steps + 1):
        parameters, value = step(parameters, *training)
        if number % 20 == 0:
            print(f"Step {number}: loss {value:.3f}")
    guesses = jax.jit(logits)(parameters, images[TRAINING_IMAGES:]).argmax(1)
    print(f"Accuracy on unseen digits: {(guesses == labels[TRAINING_IMAGES:]).mean():.1%}")


if __name__ == "__main__":
    main()
