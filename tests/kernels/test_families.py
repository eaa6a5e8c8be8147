"""Every main loop, stream and port in a few small kernels, for compute-sanitizer."""

import pytest

from jax_cutlass import ColumnMajorInterleaved, cutlass_gemm
from tests.float8.checks import check_parts
from tests.kernels import families
from tests.kernels.harness import E4M3, LOOPS, Product, check, integers


@pytest.mark.parametrize("name", families.MAIN_LOOPS)
def test_main_loop(name):
    families.check_main_loop(name)


@pytest.mark.parametrize("kernel", ["mixed", "warp", "hopper"])
def test_weights_in_groups(kernel):
    families.check_weights_in_groups(kernel)


@pytest.mark.parametrize(("k", "cluster"), [(672, (1, 1)), (1024, (1, 2))])
def test_float8_in_blocks(k, cluster):
    families.check_float8_in_blocks(k, cluster)


def test_quantizers():
    families.check_quantizers()


def test_a_wide_pair_with_a_quantized_result():
    def layer(x, gate, up):
        return cutlass_gemm(x, (gate, up), epilogue=lambda g, u: (g * u).astype("bfloat16"))

    shapes = (70, 144), (144, 128), (144, 128)
    check_parts(layer, *(integers(shape, E4M3, seed) for seed, shape in enumerate(shapes)))


@pytest.mark.parametrize("loop", LOOPS)
def test_ports(loop):
    families.check_ports(loop)


def test_pair_into_interleaved_layout():
    product = Product(70, 40, 48, count=2)
    check(product, "hopper", lambda g, u: g - 2 * u, out_layout=ColumnMajorInterleaved(8))


@pytest.mark.parametrize("loop", LOOPS)
def test_groups(loop):
    families.check_groups(loop)
