"""Tiles that a mask closes are skipped, and that changes no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.chains.checks import (
    attention,
    causal,
    check,
    masked_attention,
    normal,
    with_gradients,
    with_tangent,
)
from tests.kernels.harness import run

pytestmark = pytest.mark.usefixtures("chains")

LENGTH = 200
QKV = normal(*[(2, LENGTH, 8)] * 3)
SMALL = GemmConfig(tile_m=64, tile_n=32, split_k=1)
ROWS, COLUMNS = np.arange(LENGTH)[:, None], np.arange(LENGTH)
LENGTHS = np.array([90, 13], np.int32)[:, None, None]
DOCUMENTS = np.array([COLUMNS // 64, COLUMNS // 100], np.int32)


def window(z):
    distance = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
    return (distance >= 0) & (distance < 40)


# In none do the first 64 rows see the last key.
MASKS = {
    "causal": (causal,),
    "window": (window,),
    "chunks": (lambda z: jnp.arange(LENGTH)[:, None] // 48 == jnp.arange(LENGTH) // 48,),
    "lengths": (lambda z, lengths: jnp.arange(LENGTH) < lengths, LENGTHS),
    "documents": (lambda z, ids: (ids[:, :, None] == ids[:, None]) & causal(z), DOCUMENTS),
    "array": (lambda z, mask: mask, ROWS >= COLUMNS),
}
SPELLINGS = {
    "minus infinity": lambda z, mask: jnp.where(mask, z, -jnp.inf),
    "least float": lambda z, mask: jnp.where(mask, z, jnp.finfo(z.dtype).min),
    "negated": lambda z, mask: jnp.where(~mask, -1e4, z) * 1.5,
    "added": lambda z, mask: z + jnp.where(mask, 0, -1e30),
    "nested": lambda z, mask: jnp.where(
        jnp.arange(LENGTH) != 7, jnp.where(mask, z, -1e30), -jnp.inf
    ),
}


def spelled(mask, spelling, **options):
    return attention(lambda z, *operands: spelling(z, mask(z, *operands)), **options)


@pytest.mark.sweep
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_closed_tile_is_never_read(mask, spelling):
    """A tile that was multiplied would turn the NaN of its values into the results'."""
    mask, *operands = MASKS[mask]
    function = with_gradients(spelled(mask, SPELLINGS[spelling], config=SMALL))
    result, (dq, _, _) = check(function, *QKV, *operands)
    q, k, v = QKV
    spoilt = v.copy()
    spoilt[:, -1] = np.nan
    again, (dq_again, _, _) = run(
        functools.partial(function, cutlass_gemm), q, k, spoilt, *operands
    )
    np.testing.assert_array_equal(again[:, :64], result[:, :64])
    np.testing.assert_array_equal(dq_again[:, :64], dq[:, :64])


def test_closed_tiles_are_skipped_without_a_softmax():
    function = attention(weigh=lambda z: jnp.where(causal(z), jax.nn.sigmoid(z), 0), config=SMALL)
    check(with_gradients(function), *QKV)
    q, k, v = QKV
    spoilt = np.where(COLUMNS[:, None] < 150, v, np.nan).astype(v.dtype)
    result = run(functools.partial(function, cutlass_gemm), q, k, spoilt)
    assert np.isfinite(result[:, :128].astype("float32")).all()


def padded(z, lengths):
    return (jnp.arange(LENGTH) < lengths) & (jnp.arange(LENGTH)[:, None] < lengths)


@pytest.mark.sweep
@pytest.mark.parametrize("spelling", ["least float", "negated", "nested"])
@pytest.mark.parametrize("derivative", [with_gradients, with_tangent])
@pytest.mark.parametrize("split_k", [1, 3])
def test_a_row_with_no_key_is_the_mean_of_the_values(spelling, derivative, split_k):
    config = GemmConfig(tile_m=64, tile_n=32, split_k=split_k)
    check(derivative(spelled(padded, SPELLINGS[spelling], config=config)), *QKV, LENGTHS)


@pytest.mark.parametrize("split_k", [1, 3])
def test_a_row_with_no_finite_score_is_nan(split_k):
    result = check(masked_attention(padded, config=GemmConfig(split_k=split_k)), *QKV, LENGTHS)
    assert np.isnan(result[1, 13:].astype("float32")).all()


def test_masked_keys_win_if_the_real_scores_are_lower():
    def score(z, bias):
        return jnp.where(causal(z), z + jax.lax.stop_gradient(bias), -2048.0)

    bias = np.where(ROWS % 50 == 3, -8192, 0).astype("float32")
    check(with_gradients(attention(score, config=SMALL)), *QKV, bias)


@pytest.mark.parametrize("scale", [2.0**20, 2.0**40, 2.0**100])
def test_huge_scores_pick_one_key(scale):
    q, k, v = normal((40, 8), (100, 8), (100, 8))
    function = attention(lambda z: z * scale)
    result, (_, _, dv) = run(functools.partial(with_gradients(function), cutlass_gemm), q, k, v)
    picked = (q.astype("float64") @ k.astype("float64").T).argmax(1)
    np.testing.assert_array_equal(result, v[picked])
    assert np.flatnonzero(dv.astype("float32").any(1)).tolist() == sorted(set(picked))
