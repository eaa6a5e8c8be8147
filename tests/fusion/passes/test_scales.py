"""Quantised weights with a scale for each column, however that is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import explain, fuse
from tests.fusion.checks import check_fused, error, halves

BF16, F32 = jnp.bfloat16, jnp.float32

# Each takes x [M, K], values [K, N] and scales [N].
SPELLINGS = {
    "plain": lambda x, w, s: x @ (w.astype(BF16) * s),
    "scale first": lambda x, w, s: x @ (s[None, :] * w.astype(BF16)),
    "promoted": lambda x, w, s: x @ (w.astype(F32) * s.astype(F32)).astype(BF16),
    "divided": lambda x, w, s: x @ (w.astype(BF16) / s),
    "transposed": lambda x, w, s: x @ (w.T.astype(BF16) * s[:, None]).T,
    "one scale": lambda x, w, s: x @ (w.astype(BF16) * s[0]),
    "a number": lambda x, w, s: x @ (w.astype(BF16) * 0.25),
    "einsum": lambda x, w, s: jnp.einsum("mk,kn->nm", x, w.astype(BF16) * s),
    "on the left": lambda x, w, s: (w.astype(BF16) * s).T @ x.T,
}


def take_all(function):
    return fuse(function, take=lambda _: True)


def arrays(dtype, m=8, n=2048, k=2048):
    generator = np.random.default_rng(0)
    x, scales = generator.normal(size=(m, k)), generator.uniform(0.25, 4, n)
    values = generator.integers(-8, 8, (k, n))
    return jnp.asarray(x, BF16), jnp.asarray(values).astype(dtype), jnp.asarray(scales, BF16)


@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_kernel_reads_the_stored_values(name, dtype):
    function = SPELLINGS[name]
    x, scales = halves((8, 4096), (14336,))
    values = jax.ShapeDtypeStruct((4096, 14336), dtype)
    (gemm,) = explain(take_all(function), x, values, scales)
    assert dtype in gemm.operand_dtypes


@pytest.mark.parametrize("name", SPELLINGS)
def test_values(name):
    """With N equal to K, a scale on the wrong axis would still fit."""
    function, arguments = SPELLINGS[name], arrays("int8")
    assert "int8" in explain(take_all(function), *arguments)[0].operand_dtypes
    actual, expected = jax.jit(take_all(function))(*arguments), function(*arguments)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert error(actual, expected) < 2**-7


def test_the_scales_keep_their_gradient():
    x, values, scales = arrays("int8")

    def gradients(wrap):
        layer = wrap(SPELLINGS["plain"])
        return jax.grad(lambda x, s: (layer(x, values, s).astype(F32) ** 2).sum(), (0, 1))(
            x, scales
        )

    for actual, expected in zip(gradients(take_all), gradients(jax.jit), strict=True):
        assert error(actual, expected) < 2**-6


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, s: x @ (w.astype(BF16) * s[:, None]),
        lambda x, w, s: x @ (s / (w.astype(BF16) + 9)),
        lambda x, w, s: x @ ((w.astype(BF16) - 3) * s),
        lambda x, w, s: (x @ (scaled := w.astype(BF16) * s), scaled),
    ],
    ids=["along K", "divisor", "zero point", "also a result"],
)
def test_what_is_no_column_scale_stays_before_the_sum(function, always):
    arguments = arrays("int8")
    assert "mul" not in explain(take_all(function), *arguments)[0].operations
    check_fused(function, *arguments)


@pytest.mark.parametrize(
    ("dtype", "value", "scaled"),
    [
        ("int8", 3, lambda w: jax.lax.div(w, jnp.int8(2))),
        ("int8", 15, lambda w: w * 16),
        ("float8_e5m2", 1.25, lambda w: w * 1.25),
    ],
    ids=["truncates", "wraps", "rounds"],
)
def test_arithmetic_in_the_stored_dtype_stays(dtype, value, scaled):
    x, w = jnp.ones((8, 2048), BF16), jnp.full((2048, 2048), value, dtype)
    check_fused(lambda x, w: x @ scaled(w).astype(BF16), x, w)


def test_a_small_float16_gradient_does_not_underflow():
    def gradient(wrap):
        layer = wrap(lambda x, w, s: x @ (w.astype(x.dtype) * s))
        w, scales = jnp.full((2048, 2048), 100, "int8"), jnp.full(2048, 5e-4, "float16")
        x = jnp.ones((8, 2048), "float16")
        return jax.grad(lambda x: layer(x, w, scales).astype(F32).sum() * 5e-5)(x)

    assert error(gradient(fuse), gradient(jax.jit)) < 2**-9


def test_a_decoding_layer_takes_it_unasked():
    x, scales = halves((8, 4096), (14336,))
    values = jax.ShapeDtypeStruct((4096, 14336), "int8")
    (gemm,) = explain(fuse(SPELLINGS["plain"]), x, values, scales)
    assert gemm.operand_dtypes == ("bfloat16", "int8")
