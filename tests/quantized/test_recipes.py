"""The manual's recipes, on checkpoints that are packed an element at a time."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import QuantizedArray, cutlass_gemm
from tests.kernels.harness import E4M3, integers
from tests.processes import ROOT
from tests.quantized.formats import exact

K, N = 64, 24


@pytest.fixture(scope="module")
def recipes():
    page = (ROOT / "docs/quantization.md").read_text()
    names = {"jnp": jnp, "QuantizedArray": QuantizedArray}
    exec(re.search(r"^def unpack.*?(?=^```)", page, re.MULTILINE | re.DOTALL)[0], names)
    return names


def draw(groups):
    """Codes, zero points and scales."""
    generator = np.random.default_rng(0)
    scales = (2.0 ** generator.integers(-2, 2, (groups, N))).astype(np.float16)
    return generator.integers(0, 16, (K, N)), generator.integers(0, 16, (groups, N)), scales


def packed_rows(codes, order=range(8)):
    words = np.zeros((len(codes), codes.shape[1] // 8), np.uint32)
    for row, word in np.ndindex(words.shape):
        words[row, word] = sum(
            int(codes[row, 8 * word + at]) << 4 * i for i, at in enumerate(order)
        )
    return words.view(np.int32)


@pytest.mark.parametrize(
    ("group_size", "scrambled", "version"), [(32, False, 1), (32, True, 2), (-1, False, 1)]
)
def test_gptq(recipes, group_size, scrambled, version):
    groups = np.arange(K) // (K if group_size < 0 else group_size)
    groups = np.random.default_rng(1).permutation(groups) if scrambled else groups
    codes, zeros, scales = draw(groups.max() + 1)
    stored = packed_rows(zeros) - np.int32(0x11111111 * (version == 1))
    w, order = recipes["from_gptq"](
        packed_rows(codes.T).T, stored, scales, groups, group_size, version
    )
    x = integers((3, K), "float32")
    meant = (codes - zeros[groups]) * scales[groups]
    np.testing.assert_array_equal(cutlass_gemm(x[..., order], w), x @ meant)


@pytest.mark.parametrize(
    "zeros", [[0, 8, 8, 8, 8, 8, 8, 8], [0] * 8, [3, 0, 1, 1, 0, 15, 8, 0], [15] * 8], ids=str
)
def test_a_zero_point_of_0_borrows_in_version_1(recipes, zeros):
    zeros = np.array([zeros])
    stored = packed_rows(zeros) - np.int32(0x11111111)
    codes, scales = packed_rows(np.full((8, 32), 9)).T, np.ones((1, 8), np.float16)
    w, _ = recipes["from_gptq"](codes, stored, scales, np.zeros(32, int), 32)
    np.testing.assert_array_equal(cutlass_gemm(jnp.ones((1, 32)), w), 32 * (9 - zeros))


def test_awq(recipes):
    codes, zeros, scales = draw(2)
    packed = [packed_rows(own, (0, 2, 4, 6, 1, 3, 5, 7)) for own in (codes, zeros)]
    meant = (codes - zeros.repeat(32, 0)) * scales.repeat(32, 0)
    np.testing.assert_array_equal(exact(recipes["from_awq"](*packed, scales, 32)), meant)


def test_fp8_with_a_partial_block(recipes):
    weight, scales = integers((576, 256), E4M3), np.arange(1.0, 11).reshape(5, 2)
    meant = exact(weight) * np.kron(scales, np.ones((128, 128)))[:576]
    w = recipes["from_fp8"](weight, scales.astype(jnp.bfloat16))
    np.testing.assert_array_equal(exact(w), meant.T)
