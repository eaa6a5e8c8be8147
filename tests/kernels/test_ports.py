"""The epilogue's operands, results, layouts, pairs and reductions, on every main loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, GemmConfig, cutlass_gemm
from tests.kernels.harness import (
    E4M3,
    E5M2,
    LOOPS,
    Product,
    assert_matches,
    check,
    integers,
    recording,
    run,
)

# Each of these deals the accumulators out to its threads in its own way.
ORDERS = {
    "cooperative": ({}, GemmConfig(schedule="cooperative", tile_m=256, tile_n=48, cluster=(1, 2))),
    "pingpong": ({}, GemmConfig(schedule="pingpong", tile_m=128, tile_n=64, cluster=(2, 1))),
    "warp": ({}, GemmConfig(kernel="warp", tile_m=64, tile_n=128)),
    "warp-runs": (
        {"a": E4M3, "transposes": "tn"},
        GemmConfig(kernel="warp", tile_m=128, tile_n=64),
    ),
    "warp-long-runs": ({"b": "int4"}, GemmConfig(kernel="warp", tile_m=32, tile_n=128)),
    "simt": ({}, GemmConfig(kernel="simt", tile_m=128, tile_n=64)),
}
every_order = pytest.mark.parametrize("order", ORDERS)
every_loop = pytest.mark.parametrize("loop", LOOPS)


def case(order, m=272, n=208, **fields):
    own, config = ORDERS[order]
    return Product(m, n, 16, **own, **fields), config


def weighted_sum(z, *operands):
    """Weighs each operand differently, so that no two can be mixed up."""
    return z + sum(2**index * x.astype(z.dtype) for index, x in enumerate(operands))


@every_order
def test_broadcast_operands(order):
    shapes = [(), (2, 1, 1), (272, 1), (208,), (2, 272, 1), (2, 1, 208)]
    operands = [integers(shape, "float32") for shape in shapes]
    ports = ["ScalarOperand", "PerRowOperand", "PerColumnOperand"]
    check(*case(order, batch_a=(2,), batch_b=(2,)), weighted_sum, operands, uses=ports)


@every_order
@pytest.mark.parametrize(("m", "n"), [(272, 208), (133, 70)])
def test_matrix_operands(order, m, n):
    def epilogue(z, residual, transposed, mask):
        return weighted_sum(z, residual, transposed.T, mask)

    operands = [integers((m, n), "bfloat16"), integers((n, m), "float16"), integers((m, n), "bool")]
    by_tma = ORDERS[order][1].schedule and n == 208
    check(*case(order, m, n), epilogue, operands, uses=["TmaOp" if by_tma else "MatrixOperand"])


@every_loop
@pytest.mark.parametrize(
    "dtypes",
    [("int8", "uint16", "float32"), (E4M3, E5M2, "int32"), ("float64", "int64", "uint8")],
    ids="+".join,
)
def test_operand_dtypes(loop, dtypes):
    shapes = [(80, 48), (80, 1), (48,)]
    operands = [integers(shape, dtype, len(dtype)) for dtype in dtypes for shape in shapes]
    check(Product(80, 48, 16, "float32"), loop, weighted_sum, operands)


@every_loop
def test_operands_with_the_batch_innermost(loop):
    def one(a, b, residual):
        return cutlass_gemm(a, b, residual, config=GemmConfig(kernel=loop))

    product = Product(40, 24, 16, batch_a=(3,), batch_b=(3,))
    residual = integers((40, 24, 3), "bfloat16")
    actual = run(jax.vmap(one, (0, 0, 2)), *product.factors(), residual)
    assert_matches(actual, product.exact()[0] + np.moveaxis(residual, 2, 0).astype(float))


@every_loop
@pytest.mark.sweep
def test_the_most_operands_and_results(loop):
    operands = [integers((72, 40), "bfloat16", seed) for seed in range(24)]

    def epilogue(z, *operands):
        return [weighted_sum(z, *operands[index::8]) for index in range(8)]

    check(Product(72, 40, 16), loop, epilogue, operands)


@every_order
def test_indices(order):
    def epilogue(z):
        arange = z.__array_namespace__().arange
        place = arange(2)[:, None, None] * 10**6 + arange(272)[:, None] * 1000 + arange(208)
        return z.astype(np.int32) + place

    check(*case(order, batch_a=(2,), batch_b=(2,)), epilogue, uses=["IndexOperand"])


@every_loop
@pytest.mark.parametrize("terms", ["alpha", "beta c", "alpha beta c"])
def test_linear_scaling(loop, terms):
    product = Product(136, 200, 16)
    values = {
        "alpha": np.float32(0.5),
        "beta": np.float32(-2),
        "c": integers((136, 200), "bfloat16"),
    }
    given = {name: values[name] for name in terms.split()}
    with recording() as launches:
        actual = run(
            lambda a, b, given: cutlass_gemm(a, b, **given, config=GemmConfig(kernel=loop)),
            *product.factors(),
            given,
        )
    flags = ", ".join(str(name in given).lower() for name in ("alpha", "c"))
    assert f"LinearScaling<float, {flags}>" in launches[-1].source.text
    source = -2 * values["c"].astype(float) if "c" in given else 0
    assert_matches(actual, given.get("alpha", 1) * product.exact()[0] + source)


@every_order
@pytest.mark.parametrize(("m", "n"), [(272, 208), (133, 70)])
def test_several_results(order, m, n):
    def epilogue(z):
        return {"same": z, "wide": (z + 0.25).astype(np.float32), "mask": z > 0}

    check(*case(order, m, n), epilogue)


@every_order
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (ColumnMajor(), "bfloat16"),
        (ColumnMajorInterleaved(32), "bfloat16"),
        (ColumnMajorInterleaved(3), "float32"),
    ],
    ids=str,
)
def test_out_layout(order, layout, dtype):
    product, config = case(order, 144, 96, batch_a=(2,))
    operands = [integers((96,), "bfloat16"), integers((144, 96), "bfloat16")]
    uses = [f"Interleaved<{layout.k}>"] if hasattr(layout, "k") else []
    check(product, config, weighted_sum, operands, out_layout=layout, out_dtype=dtype, uses=uses)


@every_loop
@pytest.mark.parametrize("layout", [ColumnMajor(), ColumnMajorInterleaved(2)], ids=str)
@pytest.mark.parametrize("m", [72, 67])
def test_out_layout_of_a_pair(loop, layout, m):
    """A pair cannot swap its operands, so the ports themselves transpose."""
    check(Product(m, 42, 16, count=2), loop, lambda g, u: g - 2 * u, out_layout=layout)


@pytest.mark.parametrize("transposes", ["nn", "tt"])
@pytest.mark.parametrize(
    ("config", "a", "b"),
    [(GemmConfig(kernel=loop), dtype, None) for loop in LOOPS for dtype in ("bfloat16", "int8")]
    + [(GemmConfig(schedule="pingpong", cluster=(2, 1), tile_n=48), "float16", None)]
    + [(GemmConfig(schedule="cooperative", cluster=(2, 1), tile_n=128), "bfloat16", None)]
    + [(GemmConfig(kernel="hopper"), E4M3, None), (GemmConfig(kernel="warp"), "float16", "int4")],
)
def test_pairs(config, a, b, transposes):
    check(Product(144, 160, 96, a, b, transposes, count=2), config, lambda g, u: (g * u, g - u))


@every_order
@pytest.mark.parametrize("axis", [-1, -2, (0, 1), None], ids=str)
def test_reductions(order, axis):
    """What lies beyond the edge would be the largest, the smallest, and would add to the sum."""

    def epilogue(z, offset):
        return (z + 1).sum(axis), (z - offset).max(axis), (z + offset).min(axis)

    product, config = case(order, 272, 160, batch_a=(2,), batch_b=(2,))
    offset = np.full((2, 272, 160), 500, np.float32)
    check(product, config, epilogue, [offset], uses=["Reduction"])


@pytest.mark.parametrize(
    ("loop", "dtype"),
    [(loop, "int8") for loop in LOOPS] + [(loop, "float64") for loop in LOOPS[1:]],
)
def test_reductions_in_other_accumulators(loop, dtype):
    def epilogue(z):
        return z.sum(0), z.sum(1), (z - 500).max(0), (z + 500).min(1), (z > 0).sum(1)

    check(Product(67, 45, 16, dtype), loop, epilogue)


@every_loop
def test_reductions_see_unrounded_values_and_nan(loop):
    offset = np.full((40, 24), 2.0**-12, np.float32)
    offset[7, 13] = np.nan

    def epilogue(z, offset):
        z = z + offset
        return z.sum(1), z.max(0), z.min(1), z.astype(jnp.bfloat16)

    check(Product(40, 24, 16), loop, epilogue, [offset])
