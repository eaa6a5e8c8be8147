"""Every pair of operand dtypes, every result dtype, precision, and the encodings of each format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.emulator import emulating
from tests.kernels.dtypes import HALVES, NARROW, PAIRS, RESULTS
from tests.kernels.harness import (
    E4M3,
    E5M2,
    LOOPS,
    TRANSPOSES,
    Product,
    assert_matches,
    check,
    integers,
    run,
    widen,
)


def default_result(a, b):
    halves = [dtype for dtype in (a, b) if dtype in HALVES]
    return halves[0] if halves else {"int8": "int32", E4M3: "bfloat16", E5M2: "bfloat16"}.get(a, a)


@pytest.mark.parametrize(
    ("loop", "a", "b"), [(loop, *pair) for loop, pairs in PAIRS.items() for pair in pairs]
)
def test_operand_dtypes(loop, a, b):
    # Tensor cores read K-major operands and the others in different ways.
    for transposes in ["nn"] if loop == "simt" else ["nt", "tn"]:
        result = check(Product(96, 160, 160, a, b, transposes), loop)
        assert result.dtype == default_result(a, b)


@pytest.mark.parametrize("transposes", ["nt", "tn"])
@pytest.mark.parametrize(
    ("loop", "a", "b"),
    [(loop, dtype, dtype) for loop in LOOPS for dtype in ("float32", "int8")]
    + [(loop, *pair) for loop in LOOPS[1:] for pair in [("float64",) * 2, ("float16", "int4")]]
    + [("hopper", E4M3, E4M3), ("warp", E5M2, "bfloat16"), ("warp", "int4", "bfloat16")],
)
def test_odd_pitches(loop, a, b, transposes):
    check(Product(67, 77, 83, a, b, transposes, batch_a=(2,), batch_b=(2,)), loop)


@pytest.mark.parametrize("transposes", ["nt", "tn"])
@pytest.mark.parametrize(
    ("dtype", "alignment"), [("int8", 2), ("int8", 4), ("int4", 2), ("int4", 8)]
)
def test_partly_aligned_weights(dtype, alignment, transposes):
    check(Product(40, 64 + alignment, 96 + alignment, "bfloat16", dtype, transposes), "warp")


@pytest.mark.parametrize("transposes", TRANSPOSES)
def test_narrow_floats_without_their_instructions(transposes):
    """sm_80 converts fp8 to float16, and has no stmatrix."""
    with emulating("sm_80"):
        check(Product(96, 80, 144, E4M3, E5M2, transposes), None, uses=["Float16, Float16"])


@pytest.mark.every_jax
def test_the_handler_takes_packed_weights_from_any_jax():
    check(Product(16, 32, 64, "bfloat16", "int4"), "warp")


def every_value(dtype):
    count = 16 if dtype == "int4" else 256
    return np.arange(count, dtype=np.uint8).view(jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("loop", "a", "b"),
    [("warp", a, b) for a in HALVES for b in NARROW]
    + [("simt", "bfloat16", b) for b in NARROW]
    + [(loop, b, b) for loop in LOOPS[:2] for b in ("int8", E4M3, E5M2)],
)
def test_every_narrow_value_converts_exactly(loop, a, b):
    """Each value is alone in its column, as NaN and infinity would hide the others."""
    values = np.resize(every_value(b), 256)
    weights = np.zeros((32, 256), values.dtype)
    weights[np.arange(256) % 31, np.arange(256)] = values
    config = GemmConfig(kernel=loop)
    actual = run(
        lambda a, b: cutlass_gemm(a, b, out_dtype="float32", config=config),
        np.ones((16, 32), jnp.dtype(a)),
        weights,
    )
    assert_matches(actual, np.tile(values.astype(np.float64), (16, 1)))


@pytest.mark.parametrize("loop", LOOPS)
def test_int8_sums_are_exact_beyond_float32(loop):
    generator = np.random.default_rng(0)
    a = generator.integers(100, 128, (16, 2048), np.int8)
    b = generator.integers(-128, -100, (2048, 16), np.int8)
    actual = run(lambda a, b: cutlass_gemm(a, b, config=GemmConfig(kernel=loop)), a, b)
    assert actual.dtype == np.int32 and actual.max() < -(2**24)
    assert_matches(actual, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("operand", ["bfloat16", "int8", "float64"])
@pytest.mark.parametrize("dtypes", [RESULTS[0::3], RESULTS[1::3], RESULTS[2::3]], ids="+".join)
def test_result_dtypes(loop, operand, dtypes):
    if (loop, operand) == ("hopper", "float64"):
        operand = "float32"
    with jax.enable_x64():
        results = check(
            Product(40, 48, 16, operand),
            loop,
            lambda z: [abs(z).astype(jnp.dtype(dtype)) for dtype in dtypes],
        )
    assert [result.dtype for result in results] == dtypes


@pytest.mark.parametrize("dtype", [*HALVES, E4M3, E5M2])
def test_results_round_to_nearest_even_once(dtype):
    """Every value of the format, every midpoint, and the float32 on either side of that."""
    dtype = jnp.dtype(dtype)
    with np.errstate(all="ignore"):
        values = widen(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype))
        finite = np.unique(values[np.isfinite(values)])
        beyond = 2 * finite[-1] - finite[-2]
        grid = np.concatenate([[-beyond], finite, [beyond]])
        ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
        sides = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        inputs = np.concatenate([values, ties, *sides, [1e30, -1e30, np.inf]]).astype(np.float32)
    inputs = np.resize(inputs, (inputs.size // 256 + 1, 256))

    def through_epilogue(a, b, inputs):
        return cutlass_gemm(a, b, epilogue=lambda z: (z * inputs).astype(dtype))

    a, b = np.full((len(inputs), 8), 0.125, np.float16), np.ones((8, 256), np.float16)
    assert_matches(run(through_epilogue, a, b, inputs), inputs)


@pytest.mark.parametrize(
    ("loop", "dtype", "precision", "operand_bits"),
    [(loop, dtype, None, 24) for loop in LOOPS for dtype in HALVES]
    + [(loop, "float32", "high", 11) for loop in LOOPS[:2]]
    + [(None, "float32", "highest", 24)]
    + [(loop, "float64", None, 53) for loop in LOOPS[1:]],
)
def test_error_on_real_values(loop, dtype, precision, operand_bits):
    """Within the bound for K additions that each truncate, after one rounding of each operand."""
    generator = np.random.default_rng(0)
    a, b = (generator.normal(size=shape).astype(jnp.dtype(dtype)) for shape in [(72, 64), (64, 88)])
    wide = "float64" if dtype == "float64" else "float32"
    options = {"precision": precision, "out_dtype": wide, "config": GemmConfig(kernel=loop)}
    with jax.enable_x64(wide == "float64"):
        actual = run(lambda a, b: cutlass_gemm(a, b, **options), a, b)
    relative = 2 * 2.0**-operand_bits + 64 * np.finfo(wide).eps
    assert_matches(actual, widen(a) @ widen(b), relative * (abs(widen(a)) @ abs(widen(b))))


@pytest.mark.parametrize("loop", LOOPS[:2])
@pytest.mark.parametrize("transposes", ["nt", "tn"])
def test_tf32_rounds_to_nearest(loop, transposes):
    """Truncation would give 1 for both, and bias every sum towards zero."""
    values = np.resize(np.float32([1 + 0.75 * 2**-10, 1 + 0.25 * 2**-10]), (32, 32))
    rounded = np.resize([1 + 2**-10, 1], (32, 32))
    product, identity = Product(transposes=transposes), np.eye(32, dtype=np.float32)
    for a, b, flag in [(values, identity, transposes[0]), (identity, values, transposes[1])]:
        actual = run(lambda a, b: product.gemm(a, b, config=GemmConfig(kernel=loop)), a, b)
        assert_matches(actual, rounded.T if flag == "t" else rounded)


@pytest.mark.parametrize("loop", LOOPS[1:])
def test_float64_gradients_keep_every_bit(loop):
    a, b, weights = (integers(shape, "float64") for shape in [(24, 40), (40, 56), (24, 56)])
    weights = weights + 2.0**-40

    def loss(a, b):
        return (cutlass_gemm(a, b, config=GemmConfig(kernel=loop)) * weights).sum()

    with jax.enable_x64():
        assert_matches(run(jax.grad(loss, (0, 1)), a, b), (weights @ b.T, a.T @ weights))
