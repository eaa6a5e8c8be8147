"""4-bit floats, codebooks, tensor scales and uint8 on every main loop, and at their edges."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, QuantizedArray, cutlass_gemm
from tests.kernels.harness import E4M3, assert_matches, integers, recording, run
from tests.quantized.formats import E2M1, E8M0, MXFP4, NF4, NVFP4, Format, check_product, exact

pytestmark = pytest.mark.usefixtures("kernels")

PUBLISHED = [MXFP4, NVFP4, NF4]
OTHERS = [
    *(replace(own, transposed=False) for own in PUBLISHED),
    Format("uint8", (128, 1), "bfloat16", "uint8"),
    Format("uint8", (1000, 1), transposed=True),
    Format("int4", (48, 1), E4M3, has_tensor_scale=True),
    Format(E2M1, (1000, 1), "float32", transposed=True),
    Format("uint4", (1000, 1), "bfloat16", has_codebook=True, has_tensor_scale=True),
    Format(E2M1, (32, 1), E4M3, "uint4", transposed=True),
    Format(E4M3, (32, 1), E8M0, transposed=True),
    # As the input's gradient sees them.
    replace(MXFP4, block=(1, 32), transposed=False),
    replace(NF4, block=(1, 64), transposed=False),
]
LOOPS = ["mixed", "warp", "simt", "hopper"]


@pytest.mark.parametrize("b", PUBLISHED, ids=str)
@pytest.mark.parametrize("a", ["bfloat16", "float16"])
def test_published_formats_are_dequantised_in_registers(a, b):
    assert check_product(a, b, (20, 288, 512), kernel="mixed", split_k=1) == ["mixed"]


@pytest.mark.parametrize("b", OTHERS, ids=str)
@pytest.mark.parametrize("a", ["bfloat16", "float16"])
@pytest.mark.sweep
def test_other_layouts_are_too(a, b):
    assert check_product(a, b, (20, 288, 384), kernel="mixed", split_k=1) == ["mixed"]


@pytest.mark.parametrize("b", [*PUBLISHED, *OTHERS[:4]], ids=str)
@pytest.mark.parametrize(
    ("a", "kernel"),
    [("bfloat16", "warp"), ("float32", "warp"), ("float16", "simt"), ("bfloat16", "hopper")],
)
@pytest.mark.sweep
def test_the_other_main_loops(a, kernel, b):
    assert check_product(a, b, (20, 160, 288), kernel=kernel, split_k=1)[-1] == kernel


@pytest.mark.parametrize("b", PUBLISHED, ids=str)
def test_any_size_and_a_partial_block(b):
    check_product("bfloat16", b, (19, 37, 75))


@pytest.mark.parametrize(
    ("b", "k", "vector"),
    [(NVFP4, 768, 16), (NVFP4, 352, 2), (MXFP4, 320, 2), (MXFP4, 288, 1), (NF4, 480, 4)],
    ids=str,
)
def test_a_rows_scales_load_as_vectors_where_they_are_aligned(b, k, vector):
    with recording() as launches:
        check_product("bfloat16", b, (8, 80, k), kernel="mixed", tile_n=64, split_k=2)
    assert (f", {vector}>>, 1, GemmShape" in launches[0].source.text) == (vector > 1)


@pytest.mark.parametrize("b", [NVFP4, NF4], ids=str)
@pytest.mark.parametrize("kernel", ["mixed", "warp"])
def test_each_half_of_a_pair_has_its_own_codebook_or_tensor_scale(kernel, b):
    assert check_product("bfloat16", b, (24, 160, 256), pair=True, kernel=kernel)[0] == kernel


@pytest.mark.parametrize("b", [NVFP4, NF4], ids=str)
@pytest.mark.parametrize("kernel", [None, "mixed", "hopper"])
def test_and_so_has_each_matrix_of_a_batch(kernel, b):
    x, w = integers((8, 64), "bfloat16"), b.draw((40, 64, 16))
    config = GemmConfig(kernel=kernel)
    found = run(lambda x, w: cutlass_gemm(x, w, out_dtype="float32", config=config), x, w)
    assert_matches(found, exact(x) @ exact(w))


@pytest.mark.parametrize("a", [NVFP4, NF4], ids=str)
def test_weights_on_the_left(a):
    a = replace(a, block=a.block[::-1], transposed=False)
    assert check_product(a, "bfloat16", (160, 24, 256), kernel="mixed", split_k=1) == ["mixed"]


def product(x, w, kernel):
    """On one main loop, or else with the weights that XLA dequantises."""
    if kernel == "dequantize":
        return exact(x) @ exact(jax.jit(lambda w: w.dequantize("float32"))(w))
    return run(
        lambda x, w: cutlass_gemm(x, w, out_dtype="float32", config=GemmConfig(kernel=kernel)), x, w
    )


def as_codes(codes, dtype):
    return np.asarray(codes, np.uint8).view(jnp.dtype(dtype))


@pytest.mark.parametrize("kernel", [*LOOPS, "dequantize"])
def test_every_scale_code_of_mxfp4(kernel):
    """Code 0 is 2^-127 and not zero, and code 255 is NaN."""
    codes = np.arange(256)
    values = np.zeros((256, 32), jnp.float4_e2m1fn)
    values[:, 0] = np.where(codes < 253, 6, 1)
    w = QuantizedArray(values, as_codes(codes[:, None], E8M0), (1, 32)).T
    x = np.zeros((2, 32), jnp.bfloat16)
    x[:, 0] = 2.0**100, 1
    found = product(x, w, kernel)
    assert found[0, 0] == 6 * 2.0**-27 and np.isnan(found[:, 255]).all()
    assert_matches(found[1, :255], exact(values[:255, 0]) * 2.0 ** (codes[:255] - 127))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernel", [*LOOPS, "dequantize"])
def test_every_scale_code_of_nvfp4(kernel, dtype):
    """Byte 1 is 2^-9, so with a tensor scale of 512 a value stays as it is."""
    scale = as_codes(np.arange(256)[:, None].repeat(2, 1), E4M3)
    values = np.full((256, 32), 6, jnp.float4_e2m1fn)
    tensor_scale = 512 if dtype == "bfloat16" else 16
    w = QuantizedArray(values, scale, (1, 16), tensor_scale=tensor_scale).T
    found = product(np.eye(1, 32, dtype=jnp.dtype(dtype)), w, kernel)
    assert found[0, 1] == 6 * tensor_scale / 512
    assert_matches(found[0], 6 * tensor_scale * exact(scale[:, 0]))


@pytest.mark.parametrize(("x", "tensor_scale"), [(2.0**120, 2.0**-30), (2.0**-60, 2.0**100)])
def test_a_tensor_scale_keeps_the_range_of_scaled_weights(x, tensor_scale):
    values, scale = np.full((64, 256), -6, jnp.float4_e2m1fn), np.array(448, jnp.float8_e4m3fn)
    w = QuantizedArray(values, scale, (1, 16), tensor_scale=tensor_scale).T
    found = product(np.full((8, 256), x, jnp.bfloat16), w, "mixed")
    assert_matches(found, np.float64(-6 * 448 * 256 * x * tensor_scale))


@pytest.mark.parametrize("kernel", LOOPS)
def test_a_codebook_beyond_float16s_range(kernel):
    w = NF4.draw((128, 64))
    large = QuantizedArray(w.values, w.scale * 2.0**-20, w.block, codebook=w.codebook * 2.0**20)
    x = integers((8, 128), "float16")
    assert_matches(product(x, large, kernel), exact(x) @ exact(w))


@pytest.mark.parametrize("kernel", [None, "warp", "simt", "hopper", "dequantize"])
def test_nf4_of_65_values_in_blocks_of_64(kernel):
    codebook = np.linspace(-1, 1, 16, dtype=np.float32)
    w = QuantizedArray(np.full((1, 65), 15, jnp.uint4), [[0.5, 0.5]], (1, 64), codebook=codebook)
    assert_matches(product(np.eye(65, dtype=jnp.bfloat16), w.T, kernel), np.full((65, 1), 0.5))


@pytest.mark.parametrize(("dtype", "roundings"), [("bfloat16", 2), ("float16", 1.01)])
def test_a_codebooks_entries_add_at_most_one_rounding(dtype, roundings):
    generator = np.random.default_rng(0)
    values = generator.integers(0, 16, (128, 128)).astype(jnp.uint4)
    scale, codebook = (generator.normal(size=own).astype("float32") for own in [(128, 2), 16])
    w = QuantizedArray(values, scale, (1, 64), codebook=codebook).T
    found = product(np.eye(128, dtype=jnp.dtype(dtype)), w, "mixed")
    error, least = (np.linalg.norm(exact(own) - exact(w)) for own in (found, w.dequantize(dtype)))
    assert error <= roundings * least
