"""Layouts, ragged edges, odd pitches, vectors and batches, on every main loop."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.kernels.harness import (
    LOOPS,
    TRANSPOSES,
    Product,
    assert_matches,
    check,
    integers,
    run,
)

pytestmark = pytest.mark.parametrize("loop", LOOPS)


def small_tile(loop):
    return GemmConfig(kernel=loop, tile_m=64, tile_n=64, split_k=1)


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("alignment", [8, 2, 1])
@pytest.mark.sweep
def test_edges(loop, transposes, alignment):
    """Sizes are run-time parameters, so those of one alignment share a kernel."""
    beyond, short = 64 + alignment, 128 - alignment
    sizes = [(beyond, short, 192 + alignment), (short, beyond, 3 * alignment)]
    sizes += [(3 * alignment, 256 + alignment, short)] + [(128, 128, 128)] * (alignment == 8)
    for m, n, k in sizes:
        check(Product(m, n, k, transposes=transposes), small_tile(loop))


def test_eight_byte_alignment(loop):
    check(Product(68, 76, 84, transposes="tn"), small_tile(loop))


@pytest.mark.parametrize("sizes", [(1, 72, 40), (72, 1, 40), (72, 40, 1), (1, 1, 67), (1, 1, 1)])
def test_sizes_of_one(loop, sizes):
    check(Product(*sizes), loop)
    check(Product(*sizes, transposes="tt"), loop)


def test_vector_operands(loop):
    matrix, vector = integers((3, 40, 40), "float16"), integers((40,), "float16")
    for a, b in [(matrix, vector), (vector, matrix), (vector, vector)]:
        actual = run(lambda a, b: cutlass_gemm(a, b, config=small_tile(loop)), a, b)
        assert_matches(actual, np.asarray(a.astype(float) @ b.astype(float)))


BATCHES = [
    ((3,), (3,)),
    ((3,), ()),
    ((), (3,)),
    ((2, 3), (2, 3)),
    ((2, 1), (3,)),
    ((2, 3), (2, 1)),
    ((2, 1, 3, 2), (3, 3, 1)),
]


@pytest.mark.parametrize("batches", BATCHES, ids=str)
def test_batches(loop, batches):
    check(Product(72, 40, 88, batch_a=batches[0], batch_b=batches[1]), small_tile(loop))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_batches_that_are_padded_or_transposed_first(loop, dtype):
    product = Product(35, 21, 45, dtype, batch_a=(2, 1), batch_b=(2, 3))
    check(product, small_tile(loop))
    check(replace(product, transposes="tt"), small_tile(loop))


@pytest.mark.parametrize("axes", [(1, 1, 1), (0, 1, 2), (2, 2, 0)], ids=str)
@pytest.mark.parametrize("k", [24, 21])
def test_batch_axes_inside_the_matrices(loop, axes, k):
    """As the heads of attention are."""
    product = Product(40, 16, k, batch_a=(3,), batch_b=(3,))
    a, b = (np.moveaxis(x, 0, axis) for x, axis in zip(product.factors(), axes, strict=False))
    mapped = jax.vmap(lambda a, b: cutlass_gemm(a, b, config=small_tile(loop)), axes[:2], axes[2])
    assert_matches(run(mapped, a, b), np.moveaxis(product.exact()[0], 0, axes[2]))


def test_many_bands_of_tiles(loop):
    """The last band is short, and every second one runs backwards."""
    check(Product(64 * 6 + 8, 136, 16, batch_a=(2,), batch_b=(2,)), small_tile(loop))
