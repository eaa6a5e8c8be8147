"""Draws losses with the masks, sentinels and casts that break the algebra of real numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

ROWS, WIDTH, WORDS = 12, 8, 20
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Data:
    labels: np.ndarray
    # Two rows allow nothing. Every other row allows its label.
    allowed: np.ndarray
    # False for those two rows, and for one more.
    counts: np.ndarray
    # For each element, and zero wherever it is not allowed.
    weights: np.ndarray
    sentinel: float

    @property
    def one_hot(self):
        return jax.nn.one_hot(jnp.where(self.counts, self.labels, -100), WORDS)

    @property
    def smoothed(self):
        return optax.smooth_labels(jax.nn.one_hot(self.labels, WORDS), 0.1)


def rounding_its_cotangent(dtype):
    @jax.custom_vjp
    def identity(z):
        return z

    identity.defvjp(lambda z: (z, None), lambda _, g: (g.astype(dtype).astype(g.dtype),))
    return identity


BEFORE = {
    "a mask": lambda z, data: jnp.where(data.allowed, z, data.sentinel),
    "an added mask": lambda z, data: z + np.where(data.allowed, 0, data.sentinel).astype(z.dtype),
    "masked rows": lambda z, data: jnp.where(data.counts[:, None], z, data.sentinel),
    "a temperature": lambda z, data: z * 0.75,
    "large logits": lambda z, data: z * 16,
    "a cap": lambda z, data: 4 * jnp.tanh(z / 4),
    "an offset": lambda z, data: z + 4096,
    "float8": lambda z, data: z.astype(jnp.float8_e5m2).astype(z.dtype),
    "a cotangent in float8": lambda z, data: rounding_its_cotangent(jnp.float8_e5m2)(z),
}


def peak(z):
    return lax.stop_gradient(z.max(-1, keepdims=True))


def total(z):
    return jax.nn.logsumexp(z, -1, keepdims=True)


def focal(z, data):
    logs = jax.nn.log_softmax(z)
    return -(data.one_hot * (1 - jnp.exp(logs)) ** 2 * logs).sum(-1)


def entropy(z, where=None):
    logs = jax.nn.log_softmax(z)
    return -(jnp.exp(logs) * logs).sum(-1, where=where)


def distances_from_the_nearest(z, data):
    distances = jnp.where(data.allowed, z, 1e9)
    nearest = lax.stop_gradient(distances.min(-1, keepdims=True))
    return (data.allowed * (distances - nearest)).sum(-1)


def divergence(z, data):
    teacher = np.where(data.allowed, -data.weights, np.maximum(data.sentinel, -1e9))
    return (teacher.astype(z.dtype) - jax.nn.log_softmax(z)).mean(-1)


def masked_softmax(z, data):
    top = lax.stop_gradient(z.max(-1, where=data.allowed, initial=-np.inf, keepdims=True))
    powers = jnp.exp(jnp.where(data.allowed, z, -np.inf) - top)
    return jnp.log(jnp.where(data.allowed, powers, 0).sum(-1) + 1)


def mean_of_the_allowed(z, data):
    count = data.allowed.sum(-1).astype(z.dtype)
    return jnp.where(count > 0, jax.nn.logsumexp(z, -1) / count, 0)


STATISTICS = {
    "integer labels": lambda z, data: optax.softmax_cross_entropy_with_integer_labels(
        z, data.labels
    ),
    "integer labels, where": lambda z, data: optax.softmax_cross_entropy_with_integer_labels(
        z, data.labels, where=data.allowed
    ),
    "one-hot": lambda z, data: optax.softmax_cross_entropy(z, data.one_hot),
    "smoothed": lambda z, data: optax.softmax_cross_entropy(z, data.smoothed),
    "smoothed, where": lambda z, data: optax.softmax_cross_entropy(
        z, data.smoothed, where=data.allowed
    ),
    "smoothed, where for rows": lambda z, data: optax.softmax_cross_entropy(
        z, data.smoothed, where=data.counts
    ),
    "soft labels": lambda z, data: -(data.weights * jax.nn.log_softmax(z)).sum(-1),
    "soft labels, by hand": lambda z, data: (data.weights * (total(z) - z)).sum(-1),
    "a small share of each word": lambda z, data: -(jax.nn.log_softmax(z) * 2.0**-10).sum(-1),
    "zero rows inside the sum": lambda z, data: (
        -(data.counts[:, None] * jax.nn.log_softmax(z)).sum(-1)
    ),
    "focal": focal,
    "an entropy": lambda z, data: entropy(z),
    "an entropy, where": lambda z, data: entropy(z, data.allowed),
    "an entropy as a metric": lambda z, data: lax.stop_gradient(entropy(z)),
    "an entropy, by softmax": lambda z, data: -(jax.nn.softmax(z) * (z - total(z))).sum(-1),
    "z-loss": lambda z, data: total(z)[:, 0] ** 2,
    "the likeliest word": lambda z, data: 1 / jnp.exp(z - peak(z)).sum(-1),
    "a colder softmax": lambda z, data: jnp.exp((z - peak(z)) / 3).sum(-1),
    "a bias after the shift": lambda z, data: jnp.exp(z - peak(z) + data.weights).sum(-1),
    "a weighted softmax": lambda z, data: (data.weights * jnp.exp(z - total(z))).sum(-1),
    "probabilities in float8": lambda z, data: (
        jnp.exp(z - peak(z)).astype(jnp.float8_e5m2).astype(z.dtype).sum(-1)
    ),
    "distances from the nearest": distances_from_the_nearest,
    "distances from the mean": lambda z, data: (
        data.weights * (z - z.mean(-1, where=data.allowed, keepdims=True))
    ).sum(-1),
    "distances, multiplied out": lambda z, data: (data.allowed * z - data.allowed * peak(z)).sum(
        -1
    ),
    "a divergence": divergence,
    "a masked softmax": masked_softmax,
    "a mean of the allowed": mean_of_the_allowed,
}
USUAL = ["integer labels", "integer labels, where", "one-hot", "focal", "z-loss", "smoothed, where"]
ENTROPIES = [name for name in STATISTICS if "entropy" in name]

AFTER = {
    "all rows": lambda losses, data: losses,
    "a mask": lambda losses, data: jnp.where(data.counts, losses, 0),
    "zero weights": lambda losses, data: losses * data.counts,
}

PRODUCTS = {
    "float32": (np.float32, lambda x, w: x @ w),
    "bfloat16": (jnp.bfloat16, lambda x, w: (x @ w).astype(np.float32)),
    "bfloat16 into float32": (jnp.bfloat16, functools.partial(jnp.dot, preferred_element_type="f")),
    "float16": (np.float16, lambda x, w: (x @ w).astype(np.float32)),
    "float16 into float32": (np.float16, functools.partial(jnp.dot, preferred_element_type="f")),
}


@dataclass(frozen=True)
class Loss:
    description: str
    # From x and w to a scalar, and to the rows' own values.
    function: Callable
    x: np.ndarray
    w: np.ndarray


def draw(seed, *, both_axes=False, beside=()):
    """The products are exact in every dtype, so that plain JAX and a kernel start alike.

    One of the statistics `beside` is always among those drawn.
    """
    generator = np.random.default_rng(seed)

    def choose(options, count=None):
        return generator.choice(list(options), count, replace=False).tolist()

    labels = generator.integers(0, WORDS, ROWS)
    allowed = (generator.random((ROWS, WORDS)) < 0.6) | (np.arange(WORDS) == labels[:, None])
    allowed[[1, 7]] = False
    weights = (allowed * generator.integers(0, 4, allowed.shape) / 4).astype(np.float32)
    counts = ~np.isin(np.arange(ROWS), [1, 4, 7])
    data = Data(labels, allowed, counts, weights, choose([-1e9, -1e9, 1e9, LOWEST, -np.inf]))
    before = choose(BEFORE, generator.integers(0, 3))
    # One of the usual losses makes a head, to which the other statistic may or may not belong.
    statistics = choose(USUAL, generator.integers(2)) + choose(STATISTICS, 1)
    statistics = choose(USUAL, 1) if generator.random() < 0.25 else statistics
    statistics += choose(beside, 1) if beside else []
    has_positions = generator.random() < 0.3
    after = choose(AFTER)
    product = choose(["bfloat16", "float16"] if both_axes else PRODUCTS)
    dtype, multiply = PRODUCTS[product]
    # A mean over a large batch makes cotangents that float16 cannot hold.
    size = choose([1, 2.0**-22]) if "into" in product else 1
    shrink = np.float32(1 if size == 1 else 2**9)

    def function(x, w):
        z = multiply(x, w)
        for name in before:
            z = BEFORE[name](z, data)
        rows = [AFTER[after](STATISTICS[name](z, data), data) for name in statistics]
        scalar = sum((own * (1 + jnp.arange(ROWS) / 8)).sum() for own in rows)
        if both_axes:
            scalar += jax.nn.logsumexp(z, 0).sum()
        return scalar * size, (rows, z.argmin(-1) if has_positions else 0)

    x, w = (generator.integers(-3, 4, shape) / 2 for shape in [(ROWS, WIDTH), (WIDTH, WORDS)])
    description = f"{product}, {before}, {data.sentinel}, {statistics}, {after}, times {size}"
    return Loss(description, function, (x / shrink).astype(dtype), (w * shrink).astype(dtype))
