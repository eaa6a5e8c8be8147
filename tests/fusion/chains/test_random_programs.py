"""Random programs over large values keep their values and gradients, whatever is chained."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr

from tests.chains.checks import normal
from tests.fusion.chains.checks import count_kernels, only_chains, with_gradients, with_tangent

pytestmark = pytest.mark.usefixtures("chaining")


def _softmax_with_sink(x, _):
    return jax.nn.softmax(jnp.concatenate([x[..., :1] * 0 + 1, x], -1))[..., 1:]


def _shifted(x, axis, stop=lax.stop_gradient):
    return jnp.exp(x - stop(x.max(axis, keepdims=True)))


def _normalised(x, axis):
    return x / x.sum(axis, keepdims=True)


def _band(x):
    return jnp.tri(*x.shape[-2:], 1, dtype=bool)


# Each takes two large values, or one and an operand that broadcasts against it.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * jnp.tanh(y),
    lambda x, y: x / (2 + jnp.sin(y)),
    lambda x, y: jnp.where(_band(x), x, y),
    lambda x, y: x * lax.stop_gradient(y),
    lambda x, _: jax.nn.softmax(x),
    lambda x, _: jax.nn.softmax(x, -2),
    lambda x, _: jax.nn.softmax(x, where=_band(x)),
    lambda x, _: jax.nn.softmax(jnp.where(_band(x), x, -jnp.inf)),
    lambda x, y: jax.nn.softmax(x) * y,
    lambda x, _: jax.nn.log_softmax(x) / 4,
    lambda x, _: _shifted(x, -1),
    lambda x, _: _shifted(x, -1, lambda maxima: maxima),
    lambda x, _: _normalised(_shifted(x, -1, lambda maxima: maxima), -1),
    lambda x, _: _normalised(_shifted(x, (-1, -2)), -1),
    lambda x, _: _normalised(1 + x * x, -1),
    lambda x, _: _normalised(1 + x * x, -2),
    lambda x, _: x - x.mean(-1, keepdims=True),
    lambda x, _: x - x.mean(0, keepdims=True),
    lambda x, _: x - x.min(-1, keepdims=True),
    lambda x, _: jnp.where(_band(x), x, 0),
    lambda x, _: -jax.nn.gelu(x),
    lambda x, _: jnp.logaddexp(x, 0),
    lambda x, _: jnp.flip(x, -1),
    _softmax_with_sink,
]
ENDS = [
    lambda x, a, b: x @ b,
    lambda x, a, b: x.mT @ a,
    lambda x, a, b: jnp.einsum(
        "bhmn,bhnd->mbd", x, jnp.broadcast_to(b, (*x.shape[:2], *b.shape[2:]))
    ),
    lambda x, a, b: x @ b[0, 0, :, 0],
    lambda x, a, b: x @ b * a,
    lambda x, a, b: x.sum(-1),
    lambda x, a, b: x.sum((0, 2)),
    lambda x, a, b: x.sum(1),
    lambda x, a, b: jax.nn.logsumexp(x, -1),
    lambda x, a, b: x,
]


def random_program(seed):
    generator = random.Random(seed)
    batch, heads, m, n = (generator.choice(own) for own in ([1, 2], [1, 3], [1, 9, 12], [12, 14]))
    a, b = (batch, heads, m, 4), (batch, generator.choice([1, heads]), n, 4)
    operand = [generator.choice([1, size]) for size in (batch, heads, m, n)]
    steps = [(generator.choice(STEPS), generator.random(), generator.random()) for _ in range(3)]
    steps = steps[: generator.randint(1, 3)]
    ends = [(ENDS[0], 0.99), *((generator.choice(ENDS), generator.random()) for _ in range(2))]
    ends = ends[: generator.randint(1, 3)]

    def layer(q, k, v, other, operand):
        values = [q @ k.mT / 2]
        for step, first, second in steps:
            others = [operand, other @ v.mT / 2, *values]
            source = values[-1 if first < 0.8 else 0]
            values.append(step(source, others[int(second * len(others))]))
        return [end(values[int(place * len(values))], q, v) for end, place in ends]

    def looped(q, k, v, other, operand):
        def turn(q, k):
            first, *rest = layer(q, k, v, other, operand)
            return jnp.tanh(q + first), rest

        return lax.scan(turn, q, jnp.stack([k, -k]))

    function = generator.choice([layer, layer, looped, jax.checkpoint(layer)])
    return function, normal(a, b, b, a, tuple(operand), dtype="float32", seed=seed)


def check_program(seed):
    """Returns how many chain kernels its training step has."""
    function, arguments = random_program(seed)
    transform = with_tangent if seed % 5 == 0 else with_gradients
    expected = jax.tree.leaves(jax.jit(transform(function))(*arguments))
    for fused in (only_chains(transform(function)), transform(only_chains(function))):
        traced = jax.jit(fused).trace(*arguments)
        check_jaxpr(traced.jaxpr.jaxpr)
        actual = jax.tree.leaves(traced.lower().compile()(*arguments))
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-4 * (1 + abs(theirs).max()))
    return count_kernels(only_chains(transform(function)), *arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, 24, 4))
def test_random_programs(first):
    assert sum(check_program(seed) for seed in range(first, first + 4)) > 0
