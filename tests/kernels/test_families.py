"""Every main loop, stream and port in a few small kernels, for compute-sanitizer."""

import jax.numpy as jnp
import pytest

from jax_cutlass import ColumnMajorInterleaved, GemmConfig, cutlass_gemm
from tests.chains import checks as chain_checks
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


@pytest.mark.parametrize(
    ("dtype", "width", "config"),
    [
        ("bfloat16", 128, GemmConfig(tile_m=128, tile_n=64, split_k=1)),
        ("float16", 24, GemmConfig(tile_m=192, tile_n=32, split_k=2)),
        ("float32", 16, GemmConfig(tile_m=64, tile_n=48)),
    ],
)
def test_chains(chains, dtype, width, config):
    """The first rows have no key, so their units run twice."""

    def score(z, bias):
        return jnp.where(jnp.tri(200, 216, -3, bool), z + bias, -1e4)

    function = chain_checks.with_gradients(chain_checks.attention(score, config=config))
    shapes = (2, 2, 200, width), (2, 1, 216, width), (2, 1, 216, width), (200, 216)
    chain_checks.check(function, *chain_checks.normal(*shapes, dtype=dtype))
