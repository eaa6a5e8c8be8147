"""Trains an ensemble of classifiers on scikit-learn's handwritten digits with cutlass_gemm.

Each layer is one call, and runs under jit, vmap (over the ensemble) and grad.
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jax_cutlass import cutlass_gemm

MEMBERS = 4
PIXELS, HIDDEN, CLASSES = 64, 256, 10
STEPS = 300
LEARNING_RATE = 0.3

Parameters = dict[str, jax.Array]


def initialize(key: jax.Array) -> Parameters:
    first, second = jax.random.split(key)
    return {
        "w1": jax.random.normal(first, (PIXELS, HIDDEN)) / PIXELS**0.5,
        "b1": jnp.zeros(HIDDEN),
        "w2": jax.random.normal(second, (HIDDEN, CLASSES)) / HIDDEN**0.5,
        "b2": jnp.zeros(CLASSES),
    }


def logits(parameters: Parameters, images: jax.Array) -> jax.Array:
    w1, w2 = (parameters[name].astype(jnp.bfloat16) for name in ("w1", "w2"))
    hidden = cutlass_gemm(images, w1, bias=parameters["b1"], activation="gelu")
    return cutlass_gemm(hidden, w2, bias=parameters["b2"], out_dtype=jnp.float32)


def loss(parameters: Parameters, images: jax.Array, labels: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits(parameters, images))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


@jax.jit
def train_step(ensemble: Parameters, images: jax.Array, labels: jax.Array) -> Parameters:
    gradients = jax.vmap(jax.grad(loss), in_axes=(0, None, None))(ensemble, images, labels)
    return jax.tree.map(lambda value, slope: value - LEARNING_RATE * slope, ensemble, gradients)


@jax.jit
def predict(ensemble: Parameters, images: jax.Array) -> jax.Array:
    return jax.vmap(logits, in_axes=(0, None))(ensemble, images).mean(0).argmax(-1)


def train_and_report() -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(jnp.bfloat16)
    split = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, split)

    ensemble = jax.vmap(initialize)(jax.random.split(jax.random.key(0), MEMBERS))
    for _ in range(STEPS):
        ensemble = train_step(ensemble, train_images, train_labels)
    accuracy = (predict(ensemble, test_images) == test_labels).mean()
    print(f"Accuracy on {len(test_labels)} held-out digits: {accuracy:.1%}")

    program = train_step.lower(ensemble, train_images, train_labels).as_text()
    device = jax.devices()[0].device_kind
    if calls := program.count("custom_call @jax_cutlass"):
        print(f"Each step ran {calls} GEMMs as jax_cutlass kernels on {device}.")
    else:
        print(f"XLA's own operations ran the GEMMs on {device}. The kernels need an NVIDIA GPU.")


def microseconds(layer: Callable[..., jax.Array], *arguments: jax.Array, calls: int = 500) -> float:
    layer(*arguments).block_until_ready()
    start = time.perf_counter()
    for _ in range(calls):
        result = layer(*arguments)
    result.block_until_ready()
    return (time.perf_counter() - start) / calls * 1e6


def compare_speed() -> None:
    m, n, k = 16384, 3072, 768
    keys = jax.random.split(jax.random.key(1), 3)
    x = jax.random.normal(keys[0], (m, k), jnp.bfloat16)
    w = jax.random.normal(keys[1], (k, n), jnp.bfloat16) / k**0.5
    b = jax.random.normal(keys[2], (n,), jnp.bfloat16)
    fused = jax.jit(lambda x, w, b: cutlass_gemm(x, w, bias=b, activation="gelu"))
    plain = jax.jit(lambda x, w, b: jax.nn.gelu(x @ w + b))
    rounds = [[microseconds(layer, x, w, b) for layer in (fused, plain)] for _ in range(5)]
    ours, xla = map(statistics.median, zip(*rounds, strict=True))
    print(f"gelu(x @ w + b) at {m}x{n}x{k}: {ours:.0f} us, XLA {xla:.0f} us ({xla / ours:.2f}x).")


if __name__ == "__main__":
    train_and_report()
    if jax.default_backend() == "gpu":
        compare_speed()
