"""Every main loop on every format, exactly."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, QuantizedArray, cutlass_gemm, quantize
from tests.kernels.harness import E4M3, E5M2, assert_matches, integers, run
from tests.quantized.formats import Format, check_product, exact

pytestmark = pytest.mark.usefixtures("kernels")

GROUPS = Format("uint4", (128, 1), "float32", "uint4")
WEIGHTS = [
    GROUPS,
    Format("int4", (32, 1), "bfloat16"),
    Format("uint4", (64, 1), "float16", "int8", transposed=True),
    Format("int8", (1000, 1), "float32", "int32"),
    Format("int8", (96, 3), "bfloat16", "bfloat16", transposed=True),
    Format(E4M3, (128, 128), transposed=True),
    Format(E5M2, (128, 64), "float16"),
    # As the input's gradient sees groups.
    Format("uint4", (1, 128), "float32", "float32", transposed=True),
    Format("int4", (1, 32), "float16", "int4"),
]


@pytest.mark.parametrize("b", WEIGHTS, ids=str)
@pytest.mark.parametrize("a", ["bfloat16", "float16"])
def test_weights_are_dequantised_in_registers(a, b):
    k = 384 if a == "float16" and b.zero_point else 416
    assert check_product(a, b, (20, 288, k), kernel="mixed", split_k=1) == ["mixed"]


@pytest.mark.parametrize(
    "b",
    [
        Format("int8", (1000, 1), "float32"),
        Format("int8", (1000, 64), "bfloat16", transposed=True),
        Format("int4", (1000, 1), "bfloat16", transposed=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_scale_for_all_of_k_multiplies_the_sums(b, split_k):
    assert (
        check_product("bfloat16", b, (20, 288, 416), kernel="mixed", split_k=split_k)[0] == "mixed"
    )


@pytest.mark.parametrize(
    ("x", "scale"), [(2.0**120, 2.0**-20), (2.0**-80, 2.0**100), (1, 2.0**-120)]
)
def test_such_sums_keep_the_range_of_scaled_weights(x, scale):
    w = QuantizedArray(np.full((256, 64), -128, "int8"), np.full((1, 64), scale, "f"), (256, 1))
    config = GemmConfig(kernel="mixed")
    y = run(lambda x, w: cutlass_gemm(x, w, config=config), np.full((8, 256), x, jnp.bfloat16), w)
    assert_matches(y, np.full((8, 64), -(2.0**15) * x * scale))


def test_the_zeros_beyond_k_do_not_overflow_float16():
    w = QuantizedArray(np.full((96, 64), 124, "int8"), 600.0, (128, 1), 123)
    assert_matches(run(cutlass_gemm, np.ones((8, 96), "float16"), w), np.full((8, 64), 57600))


@pytest.mark.parametrize("b", WEIGHTS, ids=str)
@pytest.mark.parametrize(
    ("a", "kernel"), [("bfloat16", "warp"), ("float32", "warp"), ("float16", "simt")]
)
@pytest.mark.sweep
def test_the_portable_kernels_read_weights_as_stored(a, kernel, b):
    assert check_product(a, b, (20, 160, 288), kernel=kernel, split_k=1) == [kernel]


@pytest.mark.parametrize("b", [*WEIGHTS, "int8", "uint4"], ids=str)
@pytest.mark.sweep
def test_hopper_multiplies_a_dequantised_copy(b):
    assert check_product("bfloat16", b, (20, 288, 160), kernel="hopper", split_k=1) == [
        "dequantize",
        "hopper",
    ]


@pytest.mark.parametrize(
    ("a", "kernel", "names"),
    [
        ("float32", "hopper", ["transpose", "hopper"]),
        ("float64", "warp", ["warp"]),
        ("float64", "simt", ["simt"]),
        ("int8", "warp", ["warp"]),
        ("int8", "mixed", ["dequantize", "mixed"]),
        (Format("int8", (1, 32), zero_point="int8"), "mixed", ["dequantize", "mixed"]),
        (Format("int8", (1, 32), zero_point="int8"), "warp", ["warp"]),
    ],
    ids=str,
)
def test_the_other_factor(a, kernel, names):
    assert check_product(a, GROUPS, (24, 96, 200), kernel=kernel, split_k=1) == names


@pytest.mark.parametrize("kernel", ["warp", "simt", "hopper", None])
@pytest.mark.parametrize(
    "b",
    [
        Format("int4", (7, 5), zero_point="int4"),
        Format("uint4", (3, 1), "float16", "uint8", transposed=True),
        Format(E4M3, (1, 1)),
    ],
    ids=str,
)
def test_any_block_and_any_size(kernel, b):
    check_product("bfloat16", b, (19, 37, 75), kernel=kernel)


@pytest.mark.parametrize("b", ["int8", "int4", "uint4", E4M3])
@pytest.mark.sweep
def test_narrow_weights_without_scales(b):
    assert check_product("bfloat16", b, (40, 288, 200), kernel="mixed", split_k=1) == ["mixed"]


@pytest.mark.parametrize(
    ("b", "config"),
    [
        (GROUPS, {"tile_m": 16, "tile_n": 128, "schedule": "pingpong"}),
        (GROUPS, {"tile_m": 48, "tile_n": 256, "schedule": "cooperative", "cluster": (1, 2)}),
        (GROUPS, {"tile_m": 64, "split_k": 3}),
        (GROUPS, {"tile_m": 16, "split_k": 3, "split_in_cluster": True}),
        (GROUPS, {"schedule": "pingpong", "split_k": 2, "split_in_cluster": True}),
        (WEIGHTS[2], {"tile_m": 96, "tile_n": 64, "schedule": "pingpong", "stages": 2}),
        (WEIGHTS[3], {"tile_m": 256, "tile_n": 128, "schedule": "cooperative"}),
        (WEIGHTS[7], {"tile_m": 128, "tile_n": 256, "schedule": "cooperative"}),
    ],
    ids=str,
)
def test_tilings_of_the_mixed_kernel(b, config):
    check_product("bfloat16", b, (100, 544, 544), kernel="mixed", **config)


@pytest.mark.parametrize("kernel", ["mixed", "warp", "hopper"])
@pytest.mark.parametrize("b", [GROUPS, WEIGHTS[5]], ids=str)
def test_a_pair(kernel, b):
    check_product("bfloat16", b, (24, 160, 288), pair=True, kernel=kernel)


def test_weights_on_the_left_are_read_as_stored_too():
    a = Format("int4", (1, 64), zero_point="int4")
    assert check_product(a, "bfloat16", (160, 24, 192), kernel="mixed", split_k=1) == ["mixed"]


ROWS, BLOCKS = Format(E4M3, (1, 128)), Format(E4M3, (128, 128), transposed=True)


@pytest.mark.parametrize(
    ("a", "b", "config"),
    [
        (ROWS, BLOCKS, {"tile_m": 128, "tile_n": 128, "schedule": "cooperative"}),
        (
            ROWS,
            BLOCKS,
            {"tile_m": 128, "tile_n": 192, "schedule": "cooperative", "cluster": (2, 1)},
        ),
        (ROWS, BLOCKS, {"tile_m": 128, "tile_n": 56, "schedule": "pingpong"}),
        (ROWS, BLOCKS, {"tile_m": 64, "tile_n": 120, "swap_operands": True}),
        (ROWS, Format(E5M2, (128, 1), "bfloat16", transposed=True), {"split_k": 2}),
        (Format(E4M3, (1, 32)), Format(E4M3, (64, 24), transposed=True), {"tile_n": 48}),
        (E5M2, BLOCKS, {}),
        (Format(E4M3, (64, 1000)), E4M3, {}),
        (Format(E4M3, (1, 128), transposed=True), Format(E4M3, (128, 128)), {}),
    ],
    ids=str,
)
def test_float8_takes_its_scales_at_each_promotion(a, b, config):
    assert "dequantize" not in check_product(a, b, (144, 272, 336), kernel="hopper", **config)


@pytest.mark.parametrize(
    ("a", "b", "k", "config"),
    [
        (ROWS, BLOCKS, 1024, {"tile_m": 256, "tile_n": 128, "schedule": "cooperative"}),
        # The last block is partial.
        (Format(E4M3, (1, 128), "float16"), replace(BLOCKS, scale="bfloat16"), 976, {"tile_m": 64}),
        # The first range of K ends inside a vector, and the second starts there.
        (ROWS, BLOCKS, 1536, {"split_k": 2}),
        # Only every other row starts at a vector.
        (ROWS, E4M3, 768, {}),
        # All rows share a vector and a rest.
        (Format(E4M3, (1000, 128)), E4M3, 640, {}),
    ],
    ids=str,
)
def test_a_rows_scales_load_four_at_a_time_where_they_are_aligned(a, b, k, config):
    check_product(a, b, (136, 144, k), **{"kernel": "hopper", "split_k": 1, **config})


def test_scales_whose_alignment_changes_along_the_batch():
    a, b = Format(E4M3, (1000, 128)).draw((2, 24, 640)), integers((640, 32), E4M3)
    config = GemmConfig(kernel="hopper", split_k=1)
    found = run(lambda a, b: cutlass_gemm(a, b, out_dtype="float32", config=config), a, b)
    assert_matches(found, exact(a) @ exact(b))


@pytest.mark.parametrize(
    ("b", "tile_n"),
    [(BLOCKS, 64), (BLOCKS, 128), (Format(E4M3, (64, 1), transposed=True), 104)],
    ids=str,
)
def test_a_pair_in_float8(b, tile_n):
    """In a wide tile, its two products take turns."""
    config = {"kernel": "hopper", "tile_n": tile_n, "split_k": 1}
    assert check_product(ROWS, b, (72, 144, 272), pair=True, **config) == ["hopper"]


@pytest.mark.parametrize(
    ("b", "kernel"),
    [(BLOCKS, "warp"), (Format(E4M3, (48, 8)), "hopper"), (Format(E4M3, zero_point="int8"), None)],
    ids=str,
)
def test_float8_that_cannot_be_promoted(b, kernel):
    check_product(ROWS, b, (40, 144, 272), kernel=kernel)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("values", "zero_point", "size"),
    [("uint4", None, 1.0), ("uint4", 7.3, 1e-3), ("int8", 300, 2e-3), (E4M3, None, 1e-3)],
)
def test_each_weight_is_about_as_close_as_one_rounding(dtype, values, zero_point, size):
    """The scales are too small for float16. A wide zero point adds a second rounding."""
    weights = size * np.random.default_rng(0).normal(size=(128, 128))
    w = quantize(weights, values, (32, 1), symmetric=values != "uint4")
    if zero_point:
        w = QuantizedArray(w.values, w.scale, w.block, zero_point)
    config = GemmConfig(kernel="mixed")
    found = run(lambda x, w: cutlass_gemm(x, w, config=config), np.eye(128, dtype=dtype), w)
    error, least = (np.linalg.norm(exact(own) - exact(w)) for own in (found, w.dequantize(dtype)))
    assert error <= (2 if zero_point else 1.01) * least


@pytest.mark.parametrize("kernel", ["mixed", "warp"])
def test_an_epilogue_with_every_kind_of_port(kernel):
    x, w = integers((40, 160), "bfloat16"), GROUPS.draw((160, 288))
    bias, residual = integers((288,), "bfloat16", 1), integers((40, 288), "float32", 2)

    def finish(z, bias, residual):
        z = (z + bias) * residual[:, :1] + residual
        return z, z.sum(0), z.max(1), z.argmax(1)

    def function(x, w, *operands):
        config = GemmConfig(kernel=kernel, split_k=1)
        return cutlass_gemm(x, w, epilogue=lambda z: finish(z, *operands), config=config)

    expected = finish(exact(x) @ exact(w), exact(bias), exact(residual))
    assert_matches(run(function, x, w, bias, residual), expected)


@pytest.mark.parametrize("kernel", ["mixed", "warp", "hopper"])
def test_batches_and_a_transposed_input(kernel):
    x, w = integers((2, 1, 96, 24), "bfloat16"), GROUPS.draw((3, 96, 64))
    config = GemmConfig(kernel=kernel)
    found = run(
        lambda x, w: cutlass_gemm(x, w, transpose_a=True, out_dtype="float32", config=config), x, w
    )
    assert_matches(found, exact(x).mT @ exact(w))


def test_blocks_of_rows_that_a_batch_breaks_up():
    a, w = Format("int8", (16, 32)).draw((3, 20, 64)), integers((64, 24), "bfloat16")
    assert_matches(
        run(lambda a, w: cutlass_gemm(a, w, out_dtype="float32"), a, w), exact(a) @ exact(w)
    )


def ones(*shape, dtype="bfloat16"):
    return np.ones(shape, jnp.dtype(dtype))


@pytest.mark.parametrize("kernel", [None, "mixed", "warp", "hopper"])
def test_a_partial_group_and_small_groups(kernel):
    def product(x, w):
        return run(lambda x, w: cutlass_gemm(x, w, config=GemmConfig(kernel=kernel)), x, w)

    fives, column = np.full((192, 32), 5, jnp.uint4), ones(1, 32, dtype="float32")
    zero_point = (np.array([[0], [15]]) * column).astype(jnp.uint4)
    partial = QuantizedArray(fives, np.array([[1], [0.5]]) * column, (128, 1), zero_point)
    assert_matches(product(ones(1, 192), partial), np.float64(320))
    small = QuantizedArray(ones(256, 32, dtype="uint4"), np.arange(1, 9)[:, None] * column, (32, 1))
    assert_matches(product(ones(1, 256), small), np.float64(1152))


@pytest.mark.parametrize("m", [4, 1088])
def test_partial_blocks(m):
    a = QuantizedArray(ones(m, 200, dtype=E4M3), 1.0, (1, 128))
    b = QuantizedArray(ones(200, 200, dtype=E4M3), np.array([[1.0, 2], [4, 8]]), (128, 128))
    expected = np.broadcast_to(np.where(np.arange(200) < 128, 416, 832), (m, 200))
    assert_matches(run(cutlass_gemm, a, b), expected)
