"""Tiles are also skipped where a mask is multiplied or subtracted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.chains.checks import attention, check, normal, with_gradients
from tests.kernels.harness import run

pytestmark = pytest.mark.usefixtures("chains")

CONFIG = GemmConfig(tile_m=64, tile_n=16, split_k=1)
# Each is a score, and the function that turns it into weights.
SPELLINGS = {
    "factor": (lambda z, keep: z * keep, lambda z: z),
    "subtracted": (lambda z, keep: z - jnp.where(keep, 0, 1e30), jax.nn.softmax),
    "complement": (lambda z, keep: z + (1 - keep.astype(z.dtype)) * -1e30, jax.nn.softmax),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_closed_tile_is_never_read(spelling):
    function = with_gradients(attention(*SPELLINGS[spelling], config=CONFIG))
    q, k, v = normal((64, 8), (96, 8), (96, 8))
    keep = np.tri(64, 96, dtype=bool)
    result, (dq, _, _) = check(function, q, k, v, keep)
    v[-1] = np.nan
    again, (dq_again, _, _) = run(functools.partial(function, cutlass_gemm), q, k, v, keep)
    np.testing.assert_array_equal(again, result)
    np.testing.assert_array_equal(dq_again, dq)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rows_with_no_key(spelling):
    function = with_gradients(attention(*SPELLINGS[spelling], config=CONFIG))
    check(function, *normal((64, 8), (96, 8), (96, 8)), np.tri(64, 96, -9, dtype=bool))


def test_a_factor_of_the_scores_closes_nothing():
    function = attention(lambda z, keep: z * keep, config=CONFIG)
    check(with_gradients(function), *normal((64, 8), (96, 8), (96, 8)), np.tri(64, 96, dtype=bool))
