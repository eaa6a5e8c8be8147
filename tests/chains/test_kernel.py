"""The kernel is right for every width, length, dtype, layout and tiling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm, explain
from tests import emulator
from tests.chains.checks import (
    attention,
    check,
    masked_attention,
    normal,
    with_gradients,
    with_tangent,
)
from tests.kernels.harness import run

pytestmark = pytest.mark.usefixtures("chains")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("k", "d"), [(1, 1), (5, 3), (16, 40), (72, 72), (128, 8), (200, 136), (256, 256)]
)
def test_widths(k, d, dtype):
    check(with_gradients(masked_attention()), *normal((70, k), (90, k), (90, d), dtype=dtype))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("m", "n"), [(1, 1), (1, 300), (300, 1), (7, 9), (64, 256), (197, 197), (390, 45)]
)
def test_lengths(m, n):
    arrays = normal((2, m, 16), (2, n, 16), (2, n, 8))
    check(with_gradients(attention()), *arrays)
    check(with_tangent(masked_attention()), *arrays)


@pytest.mark.sweep
@pytest.mark.parametrize("tile_m", [64, 128, 192])
@pytest.mark.parametrize("tile_n", [16, 48, 128])
@pytest.mark.parametrize("split_k", [1, 3])
def test_tilings(tile_m, tile_n, split_k):
    function = masked_attention(config=GemmConfig(tile_m=tile_m, tile_n=tile_n, split_k=split_k))
    arrays = normal((2, 270, 16), (2, 270, 16), (2, 270, 16))
    check(with_gradients(function), *arrays)
    config = explain(functools.partial(function, cutlass_gemm), *arrays)[0].config
    assert (config.tile_m, config.tile_n, config.split_k) == (tile_m, tile_n, split_k)


def test_more_tiles_than_a_warp_has_lanes():
    function = masked_attention(lambda z: jnp.arange(1100) % 400 < 30, config=GemmConfig(tile_n=16))
    check(function, *normal((20, 8), (1100, 8), (1100, 8)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "batches",
    [((2, 3), (2, 1), (2, 1)), ((1, 3), (2, 3), (1, 1)), ((), (), (2, 3)), ((2, 3), (), (3,))],
    ids=["grouped", "shared queries", "only values", "shared keys"],
)
@pytest.mark.parametrize("m", [3, 70])
def test_batch_axes_broadcast(batches, m):
    shapes = [(*own, *rest) for own, rest in zip(batches, [(m, 8), (80, 8), (80, 16)], strict=True)]
    check(with_gradients(masked_attention(lambda z: jnp.tri(m, 80, 30, bool))), *normal(*shapes))


def test_a_pair_of_first_products():
    def gated(gemm, x, gate, up, down):
        return gemm(x, (gate, up), epilogue=lambda g, u: (jax.nn.silu(g) * u) @ down)

    arrays = normal((100, 24), (24, 72), (24, 72), (72, 24))
    check(with_gradients(gated), *arrays, kernels=3)
    check(with_tangent(gated), *arrays, kernels=2)


@pytest.mark.parametrize(("m", "length"), [(1, 700), (1, 5), (1, 0), (3, 333)])
def test_decoding_splits_the_keys_and_reads_them_once_for_a_group(m, length):
    function = masked_attention(
        lambda z, length: jnp.arange(700) < length + jnp.arange(m)[:, None],
        -1e30,
        config=GemmConfig(split_k=4, tile_n=64),
    )
    check(function, *normal((2, 4, m, 16), (2, 1, 700, 16), (2, 1, 700, 16)), np.int32(length))


def test_few_rows_and_many_keys_are_split_without_being_asked():
    shapes = [(4, 8, 4, 1, 128), (4, 8, 1, 8192, 128), (4, 8, 1, 8192, 128)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    first, _ = explain(functools.partial(attention(), cutlass_gemm), *arrays)
    # Only 32 units remain if each group's heads are the rows of one.
    assert first.config.split_k >= 4


def test_the_bits_do_not_depend_on_who_takes_which_unit(emulator_only):
    step = functools.partial(
        with_gradients(masked_attention(config=GemmConfig(tile_m=64))), cutlass_gemm
    )
    arrays = normal((2, 3, 150, 8), (2, 1, 150, 8), (2, 1, 150, 8))
    alone = run(step, *arrays)
    with emulator.crowded(2, seed=1):
        jax.tree.map(np.testing.assert_array_equal, run(step, *arrays), alone)
        assert 0 in emulator.claimed_units()


@pytest.fixture
def emulator_only(request):
    request.getfixturevalue("emulator")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "bool"])
@pytest.mark.parametrize("shape", [(2, 1, 176), (144, 176), (176, 144)], ids=str)
def test_operands_that_tma_loads(shape, dtype):
    """A vector and an aligned matrix travel with the factors, along either axis of each kernel."""
    function = attention(lambda z, bias: z + (bias.T if shape[-1] == 144 else bias).astype(z.dtype))
    (bias,) = normal(shape, seed=1)
    arrays = normal((2, 144, 8), (2, 176, 8), (2, 176, 8))
    check(with_gradients(function), *arrays, bias > 0 if dtype == "bool" else bias.astype(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("slope", [0.02, 0.2, 3, -0.2])
def test_scores_that_keep_rising(slope, dtype):
    """A row's shift lags behind its maximum, and catches up in some tiles or in all."""

    def function(gemm, q, k, v):
        def epilogue(z):
            z = z.astype("float32") + slope * jnp.arange(200, dtype="float32")
            return jax.nn.softmax(z).astype(v.dtype) @ v, z.max(-1), jax.nn.logsumexp(z, -1)

        options = {"config": GemmConfig(tile_n=16, split_k=1)} if gemm is cutlass_gemm else {}
        return gemm(q, k, transpose_b=True, epilogue=epilogue, **options)

    check(function, *normal((70, 8), (200, 8), (200, 8), dtype=dtype))


def test_a_large_gain_does_not_overflow_float16():
    def weigh(z):
        return jax.nn.softmax(z + jnp.arange(64) // 16) * (2e4 + jnp.arange(64))

    function = attention(weigh=weigh, config=GemmConfig(tile_n=16, split_k=1))
    q, k, v = normal((20, 8), (64, 8), (64, 8), dtype="float16")
    assert jnp.isfinite(check(function, q, k, v / 8)).all()
