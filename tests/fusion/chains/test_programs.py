"""Chains that are no attention, and inputs at the edges of a dtype's range."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.chains.checks import normal
from tests.fusion.chains.checks import (
    check,
    check_training,
    count_kernels,
    largest_value,
    only_chains,
    reasons,
    with_gradients,
)
from tests.fusion.chains.spellings import (
    KEYS,
    QUERIES,
    SHAPES,
    SPELLINGS,
    by_hand,
    with_joined_sink,
)
from tests.fusion.checks import gelu_mlp, swiglu_mlp
from tests.kernels.harness import run

pytestmark = pytest.mark.usefixtures("chaining")


def gaussian(x, y, vectors):
    xx, yy = ((own * own).sum(-1) for own in (x, y))
    return jnp.exp((2 * x @ y.T - xx[:, None] - yy) / 8) @ vectors


def linear_attention(q, k, v):
    weights = jnp.tril(jnp.square(q @ k.mT) + 1)
    return weights / weights.sum(-1, keepdims=True) @ v


def both_ways(a, b):
    scores = a @ b.T / 3
    return jax.nn.softmax(scores) @ b, jax.nn.softmax(scores.T) @ a


def relu_mlp(x, up, down):
    return jax.nn.relu(x @ up) @ down


X, UP, DOWN = (3, 20, 8), (8, 48), (48, 8)
PROGRAMS = {
    "gelu": (gelu_mlp, [X, UP, (48,), DOWN, (8,)]),
    "swiglu": (swiglu_mlp, [X, UP, UP, DOWN]),
    "relu": (relu_mlp, [X, UP, DOWN]),
    "gaussian": (gaussian, [(60, 8), (48, 8), (48, 4)]),
    "one vector": (gaussian, [(60, 8), (48, 8), (48,)]),
    "linear attention": (linear_attention, [(2, 30, 8), (2, 48, 8), (2, 48, 8)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_large_value_is_stored(name):
    function, shapes = PROGRAMS[name]
    arguments = normal(*shapes, dtype="float32")
    check_training(function, *arguments, kernels=None)
    assert largest_value(only_chains(with_gradients(function)), *arguments) < 60 * 48


@pytest.mark.parametrize("name", ["gelu", "gaussian"])
def test_on_the_kernels(chains, name):
    step = with_gradients(PROGRAMS[name][0])
    check(only_chains(step), step, *normal(*PROGRAMS[name][1]), on_kernels=True)


def test_scores_may_have_a_softmax_along_each_axis():
    arguments = normal((24, 8), (40, 8), dtype="float32")
    assert count_kernels(only_chains(both_ways), *arguments)
    check_training(both_ways, *arguments, kernels=None)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: jax.nn.softmax(s + s.mT),
        lambda s: jax.nn.softmax(jnp.where(s >= jnp.sort(s)[..., -3, None], s, -jnp.inf)),
        lambda s: jax.nn.softmax(s - s.mean(-2, keepdims=True)),
        lambda s: jax.nn.softmax(s, axis=(-1, -3)),
        lambda s: jax.nn.softmax(s) * s.argmax(-1, keepdims=True),
        lambda s: s == s.max(-1, keepdims=True),
        lambda s: jnp.square(jax.nn.softmax(s)),
    ],
    ids=["symmetric", "sorted", "columns", "two axes", "argmax", "hard", "squared"],
)
def test_unusual_weights_keep_their_values(weigh):
    check_training(by_hand(weigh), *normal(*[SHAPES[0]] * 3, dtype="float32"), kernels=None)


def test_the_result_may_feed_a_factor_of_its_own_region():
    def twice(q, k, v):
        weights = jax.nn.softmax(q @ k.T / 3)
        first = weights @ v
        return weights.T @ first, jax.nn.softmax(first @ k.T + q @ k.T / 3) @ v

    check_training(twice, *normal((24, 8), (40, 8), (40, 8), dtype="float32"), kernels=None)


def test_a_dot_that_could_belong_to_two_chains_goes_to_one():
    def widening(x, first, second, third):
        return jnp.tanh(jnp.tanh(x @ first) @ second) @ third

    arguments = normal((60, 4), (4, 16), (16, 48), (48, 8), dtype="float32")
    check(only_chains(widening), widening, *arguments, kernels=1)
    check_training(widening, *arguments, kernels=None)


def test_of_two_chains_that_would_wait_for_each_other_one_is_refused():
    def crossed(a, b, v):
        one, other = jnp.tanh(a @ b.T), jnp.tanh(b @ a.T)
        first, second = one @ v, other @ v
        return one @ second, other @ first

    arguments = normal(*[(40, 8)] * 3, dtype="float32")
    check(only_chains(crossed), crossed, *arguments, kernels=1)
    (reason,) = reasons(only_chains(crossed), *arguments)
    assert "wait for each other" in reason


@pytest.mark.parametrize("name", ["jax, causal", "where=", "merged heads", "a sink"])
def test_the_softmax_may_be_jaxs_call_with_a_rule(name):
    sinking = by_hand(lambda scores: with_joined_sink(scores, jnp.ones(4, scores.dtype)))
    with jax.softmax_custom_jvp(True):
        check_training(SPELLINGS.get(name, sinking), *normal(*SHAPES))


@pytest.mark.parametrize("name", ["jax", "flax"])
def test_a_row_without_keys_gives_the_mean_of_the_values(chains, name):
    library = {"jax": jax.nn, "flax": nn}[name]

    def attention(q, k, v):
        return library.dot_product_attention(q, k, v, mask=mask)

    mask = jnp.tri(QUERIES, KEYS, -3, dtype=bool)[None, None]
    step, arguments = with_gradients(attention), normal(*SHAPES)
    result, _ = check(only_chains(step), step, *arguments, kernels=3, on_kernels=True)
    means = arguments[2].astype("float32").mean(1)
    np.testing.assert_allclose(result[:, 0].astype("float32"), means, atol=2**-8)


@pytest.mark.parametrize("name", ["flax", "where=", "a maximum with a gradient", "divided last"])
def test_huge_scores_do_not_overflow(name):
    """In bfloat16, the maximum of such scores is off by more than `exp` can take."""
    q, k, v = normal(*SHAPES)
    step = only_chains(with_gradients(SPELLINGS[name]))
    results = jax.jit(step)(q * q.dtype.type(1e3), k * k.dtype.type(1e3), v)
    assert all(np.isfinite(x.astype("float32")).all() for x in jax.tree.leaves(results))


def test_a_maximum_that_passes_through_xla_is_that_of_the_rounded_scores():
    def weigh(scores):
        maxima = jax.lax.optimization_barrier(scores.max(-1, keepdims=True))
        terms = jnp.exp(scores - maxima)
        return terms / terms.sum(-1, keepdims=True)

    q, k, v = normal(*SHAPES)
    arguments = q * q.dtype.type(1e3), k * k.dtype.type(1e3), v
    assert count_kernels(only_chains(by_hand(weigh)), *arguments) == 1
    assert np.isfinite(jax.jit(only_chains(by_hand(weigh)))(*arguments).astype("float32")).all()


def test_a_mask_value_stays_below_real_scores_in_float16(chains):
    def attention(q, k, v):
        return nn.dot_product_attention(q, k, v, mask=jnp.arange(3) < 2)

    q, k = np.full((1, 2, 2, 1), 240, "float16"), np.full((1, 3, 2, 1), -250, "float16")
    v = np.array([1, 3, 101], "float16").reshape(1, 3, 1, 1).repeat(2, 2)
    q, k, v = (np.pad(x, [(0, 0)] * 3 + [(0, 1)]) for x in (q * np.float16(2**0.5), k, v))
    np.testing.assert_array_equal(run(only_chains(attention), q, k, v)[..., 0], 2)


def test_a_small_float32_cotangent_is_not_rounded_to_float16():
    attention = by_hand(jax.nn.softmax, preferred_element_type="float32")
    q, k, v = normal(*SHAPES, dtype="float16")
    # The scores' gradient is then below float16's range, and the keys make up for it.
    arguments = q * np.float16(2**-13), k * np.float16(2**13), v * np.float16(2**-10)

    def gradient(function):
        return jax.grad(lambda *own: function(*own).astype("float32").sum() * 2**-10)

    expected = jax.jit(gradient(attention))(*arguments).astype("float32")
    fused = only_chains(attention)
    for step in (only_chains(gradient(attention)), gradient(fused), gradient(jax.jit(fused))):
        error = np.linalg.norm(jax.jit(step)(*arguments) - expected)
        assert error < 0.05 * np.linalg.norm(expected)
