"""The algebra of a softmax holds for masked rows, large scores and float16's range too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

from tests.chains.checks import normal
from tests.fusion.chains.checks import check, count_kernels, only_chains, with_gradients

pytestmark = pytest.mark.usefixtures("chaining")


def scores(q, k):
    return jnp.matmul(q, k.mT, preferred_element_type=jnp.float32)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 20), ("float16", 3)])
def test_the_maximum_of_unmasked_scores_is_not_the_softmaxs_shift(dtype, scale):
    def function(q, k, v):
        z, keep = scores(q, k), jnp.tri(32, dtype=bool)
        weights = jnp.where(keep, jnp.exp(z - z.max(-1, None, True, -jnp.inf, keep)), 0)
        return (weights / weights.sum(-1, keepdims=True)).astype(v.dtype) @ v, z.max()

    q, k, v = normal(*[(2, 32, 8)] * 3, dtype=dtype)
    check(only_chains(function), function, q * scale, k, v)


def test_a_gain_beyond_float16_meets_only_normalised_weights():
    def function(q, k, v):
        return (jax.nn.softmax(scores(q, k) / 100) * 1e5).astype(v.dtype) @ v

    q, k, v = normal(*[(2, 32, 8)] * 3, dtype="float16")
    assert np.isfinite(check(only_chains(function), function, q, k, v / 128)).all()


def test_masked_tiles_at_the_start_of_a_row_leave_no_overflow(chains):
    def function(q, k, v, padding):
        z = scores(q, k) + padding
        terms = jax.nn.softmax(z) * z
        return terms.astype(v.dtype) @ v, terms.sum(-1)

    padding = np.where(np.arange(640) < 520, -1e38, 0).astype("float32")
    arrays = normal((4, 64, 8), (4, 640, 8), (4, 640, 8))
    results = check(only_chains(function), function, *arrays, padding, kernels=1, on_kernels=True)
    assert all(np.isfinite(own.astype("float32")).all() for own in results)


def test_a_where_still_hides_the_scale_of_a_row_with_no_key():
    def function(q, k, v, other):
        keep = (jnp.arange(32) < 20)[:, None] & (jnp.arange(32) < 25)
        weights = jnp.where(keep, jnp.exp(scores(q, k)), 0)
        terms = weights / weights.sum(-1, keepdims=True) * scores(other, v)
        return weights @ v, jnp.where(keep, terms, 0).sum(-1)

    _, sums = check(only_chains(function), function, *normal(*[(2, 32, 8)] * 4, dtype="float32"))
    assert (sums[:, 20:] == 0).all()


def test_a_saturated_softmax_has_no_gradient():
    def function(q, k, v):
        z = q @ k.mT
        weights = jnp.exp(z - z.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    x, v = normal(*[(2, 32, 16)] * 2)
    x = 4 * jnp.sign(x)
    _, (of_queries, *_) = jax.jit(only_chains(with_gradients(function)))(x, x, v)
    assert abs(of_queries).max() < 1e-4


@pytest.mark.parametrize("on_kernels", [False, True])
def test_only_the_greatest_score_equals_the_maximum_beside_a_large_bias(chains, on_kernels):
    def function(q, k, v):
        z = scores(q, k) + 2.0**20
        return (z == z.max(-1, keepdims=True)).astype(v.dtype) @ v

    # Every order of summing these gives the same scores.
    q, k, v = (np.round(2 * x).astype("bfloat16") / 2 for x in normal(*[(2, 32, 8)] * 3))
    check(
        only_chains(function),
        function,
        q,
        k,
        v,
        kernels=2,
        on_kernels=on_kernels,
        exact=function(q, k, v),
    )


def test_a_score_that_is_computed_again_keeps_its_bits_in_xla():
    """An FMA would leave the rounding error of a product near 1e9 in the exponent."""

    def function(q, k, v, gains):
        z = jnp.where(jnp.tri(32, k=-4, dtype=bool), scores(q, k), -1e9) * gains
        return jax.nn.softmax(z) @ v

    q, k, v, gains = normal(*[(2, 32, 8)] * 3, (2, 1, 32), dtype="float32")
    _, gradients = jax.jit(with_gradients(only_chains(function)))(q, k, v, gains)
    _, expected = with_gradients(function)(q, k, v, gains)
    for actual, wanted in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


def test_a_maximum_down_the_columns_has_a_gradient_in_xla():
    """XLA may compute stored scores once for their maximum, and again to count its ties."""

    def function(q, k, v, bias):
        z = scores(q, k) * 0.37 + bias
        return jax.nn.softmax(z).astype(v.dtype) @ v, z.max(-2)

    arrays = *normal(*[(2, 32, 8)] * 3), *normal((32, 32), dtype="float32")
    check(with_gradients(only_chains(function)), with_gradients(function), *arrays)


def test_a_16_bit_score_still_equals_the_maximum_that_a_checkpoint_saves():
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("top"))
    def function(q, k, v):
        z = q @ k.mT * 0.375
        is_top = z == checkpoint_name(z.max(-1, keepdims=True), "top")
        return (jax.nn.softmax(z) + is_top.astype(jnp.float32)).astype(v.dtype) @ v

    step, arrays = with_gradients(function), normal(*[(2, 32, 8)] * 3)
    assert count_kernels(only_chains(step), *arrays)
    actual, expected = (np.float32(jax.jit(f)(*arrays)[0]) for f in (only_chains(step), step))
    np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize(("dtype", "low"), [("float16", -65504), ("bfloat16", -1e4)])
@pytest.mark.parametrize("is_given", [False, True], ids=["computed", "an argument"])
def test_a_mask_that_is_added_in_16_bits_absorbs_the_scores_of_a_padding_row(dtype, low, is_given):
    def function(q, k, v, keep, mask):
        mask = mask if is_given else jnp.where(keep, 0, low).astype(dtype)
        return jax.nn.softmax(q @ k.mT * 0.35 + mask) @ v

    q, k, v = normal(*[(2, 32, 8)] * 3, dtype=dtype)
    keep = np.tri(32, k=-4, dtype=bool)
    arguments = q, k, v, keep, np.where(keep, 0, low).astype(dtype)
    assert count_kernels(only_chains(function), *arguments) == 1
    result = jax.jit(only_chains(function))(*arguments).astype("float32")
    means = v.astype("float32").mean(1, keepdims=True)
    np.testing.assert_allclose(result[:, :4], means.repeat(4, 1), atol=0.01)


def test_a_16_bit_maximum_equals_a_score_that_a_branch_computes_again():
    def function(q, k, v):
        def matches(maxima):
            return (q @ k.mT * 0.37 == maxima).any(-1)

        z = q @ k.mT * 0.37
        maxima = z.max(-1, keepdims=True)
        found = jax.lax.cond(q[0, 0, 0] > -99, matches, lambda m: m[..., 0] != 0, maxima)
        return jax.nn.softmax(z) @ v, found

    arrays = normal(*[(2, 32, 8)] * 3)
    assert count_kernels(only_chains(function), *arrays) == 1
    assert jax.jit(only_chains(function))(*arrays)[1].all()
