"""The code for slices that hold no edge and no label agrees with the code for the others."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm, ragged_dot
from tests.kernels.harness import Product, assert_matches, check, integers, recording, run
from tests.oracle import assert_close, in_float64, plain_ragged_dot

pytestmark = pytest.mark.usefixtures("kernels")

CONFIGS = {
    "pingpong": GemmConfig(kernel="hopper", schedule="pingpong", tile_m=128, tile_n=64),
    "cooperative": GemmConfig(kernel="hopper", schedule="cooperative", tile_m=128, tile_n=128),
    "warp": GemmConfig(kernel="warp", swap_operands=False),
    "simt": GemmConfig(kernel="simt", swap_operands=False),
    "split": GemmConfig(kernel="hopper", split_k=2, swap_operands=False),
}
WIDE = Product(75, 1100, 128)
COLUMNS = np.arange(WIDE.n)
TYPICAL = ["apply_typical"]


def iota(z):
    return jnp.arange(z.shape[-1]) if isinstance(z, jax.Array) else np.arange(z.shape[-1])


@pytest.mark.parametrize("name", list(CONFIGS))
@pytest.mark.sweep
def test_labels_at_every_place_in_a_slice(name):
    """Each matrix has one label, so no other can send its slice the general way."""
    product = Product(17, 1028, 128, batch_b=(70,))
    labels = np.full((70, 17, 1), -1, np.int32)
    labels[np.arange(70), np.arange(70) % 17, 0] = np.arange(70) + 958

    def picks(z, labels):
        return (z * (iota(z) == labels)).sum(-1), (z * (labels != iota(z))).max(-1)

    check(product, CONFIGS[name], picks, [labels], uses=TYPICAL)


@pytest.mark.parametrize("name", ["pingpong", "cooperative"])
def test_every_ordering_with_a_constant(name):
    orderings = [operator.lt, operator.le, operator.gt, operator.ge]

    def masks(z):
        holds = [
            compare(*pair)
            for compare, edge in zip(
                orderings * 2, [64, 191, 319, 448, 640, 767, 895, 1024], strict=True
            )
            for pair in [(iota(z), edge), (edge, iota(z))]
        ]
        return z + sum(each * 2 ** (i + 7) for i, each in enumerate(holds))

    check(WIDE, CONFIGS[name], masks, uses=TYPICAL, out_dtype=jnp.float32)


@pytest.mark.parametrize("name", list(CONFIGS))
@pytest.mark.sweep
def test_positions_take_the_first_of_equals(name):
    def positions(z):
        return [(z // 16).argmax(-1), (z // 16).argmin(-1), z.argmax(-2), z.min(-1), z.max(-2)]

    check(WIDE, CONFIGS[name], positions, uses=TYPICAL)


@pytest.mark.parametrize("name", ["pingpong", "warp"])
def test_ties_infinities_and_nan(name):
    values = np.zeros((64, WIDE.n), np.float32)
    values[1] = COLUMNS - WIDE.n
    values[2, [9, 17, 900]] = np.nan
    values[2, 1] = np.inf
    values[3, [600, 601, 608, 900]] = 5
    values[4] = -np.inf
    values[5, [300, 800]] = np.inf
    values[6, :700] = -np.inf
    values[7] = 2.0**24
    values[8, :500] = -0.0
    values[9, 63] = np.nan

    def statistics(z):
        return z.argmax(1), (-z).argmin(1), jax.nn.logsumexp(z, 1), jax.nn.logsumexp(z, 0)

    def function(a, b, values):
        return cutlass_gemm(a, b, epilogue=lambda z: statistics(values - z), config=CONFIGS[name])

    zeros = [np.zeros(shape, jnp.bfloat16) for shape in [(64, 128), (128, WIDE.n)]]
    highest, lowest, *totals = run(function, *zeros, values)
    assert list(highest[:10]) == list(lowest[:10]) == [0, 1099, 9, 600, 0, 300, 700, 0, 0, 63]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches(totals, list(map(np.asarray, statistics(jnp.asarray(values))[2:])), 1e-5)


def both_axes(z):
    z = z * np.float32(0.125)
    return jax.nn.logsumexp(z, -1), jax.nn.logsumexp(z, -2), (z * jnp.eye(*z.shape)).sum(-1)


@pytest.mark.parametrize("name", list(CONFIGS))
def test_logsumexp_along_both_axes(name):
    with recording() as launches:
        actual = run(
            lambda *own: WIDE.gemm(*own, epilogue=both_axes, config=CONFIGS[name]),
            *WIDE.stored(),
        )
    assert TYPICAL[0] in launches[-1].source.text
    assert_close(actual, in_float64(both_axes, *WIDE.exact()), 1e-6)


def test_a_group_ends_inside_a_tile():
    x, w = integers((100, 32), "float32"), integers((3, 32, 1024), "float32")
    sizes = np.array([37, 0, 55])
    actual = run(lambda *own: ragged_dot(*own, epilogue=both_axes), x, w, sizes)
    expected = in_float64(lambda *own: plain_ragged_dot(*own, epilogue=both_axes), x, w, sizes)
    assert_close(actual, expected, 1e-6)
