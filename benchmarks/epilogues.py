"""The rows that are a product and an epilogue."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, Row, drawing, weights
from jax_cutlass import cutlass_gemm

Array = jax.Array


def _fused(
    name: str,
    target: float,
    shape: tuple[int, int, int],
    epilogue: Callable[..., Array],
    *operands: Normal,
) -> Row:
    m, n, k = shape
    return Row(
        "fused",
        f"{name} {m}x{n}x{k}",
        target,
        drawing(Normal((m, k)), weights(k, n), *operands),
        lambda x, w, *rest: cutlass_gemm(x, w, epilogue=lambda z: epilogue(z, *rest)),
        lambda x, w, *rest: epilogue(x @ w, *rest),
    )


def _gelu(name: str, target: float, approximate: bool) -> Row:
    gelu = functools.partial(jax.nn.gelu, approximate=approximate)
    return _fused(name, target, (16384, 3072, 768), lambda z, b: gelu(z + b), Normal((3072,)))


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def gated(target: float, m: int, n: int, k: int) -> Row:
    return Row(
        "fused",
        f"SwiGLU {m}x{n}x{k}",
        target,
        drawing(Normal((m, k)), weights(k, n), weights(k, n)),
        lambda x, gate, up: cutlass_gemm(x, (gate, up), epilogue=swiglu),
        lambda x, gate, up: swiglu(x @ gate, x @ up),
    )


def _radial_basis(m: int, n: int, k: int) -> Row:
    def kernel_of(x: Array, y: Array) -> Callable[[Array], Array]:
        xx, yy = (x * x).sum(1, keepdims=True), (y * y).sum(0, keepdims=True)
        return lambda z: jnp.exp(-1 / k * (xx + yy - 2 * z))

    return Row(
        "fused",
        f"RBF kernel {m}x{n}x{k}",
        2.2,
        drawing(Normal((m, k)), weights(k, n)),
        lambda x, y: cutlass_gemm(x, y, epilogue=kernel_of(x, y)),
        lambda x, y: kernel_of(x, y)(x @ y),
    )


def _quantized(dtype: str, m: int, n: int, k: int) -> Row:
    integer = dtype == "int8"

    def finish(z: Array, rows: Array, columns: Array, bias: Array) -> Array:
        return jax.nn.gelu(z * rows * columns + bias).astype(jnp.bfloat16)

    def xla(x: Array, w: Array, *rest: Array) -> Array:
        sums = jnp.int32 if integer else jnp.float32
        return finish(jnp.matmul(x, w.T, preferred_element_type=sums), *rest)

    return Row(
        "quantized",
        f"{dtype}, scales, bias, GELU {m}x{n}x{k} NT",
        1.9,
        drawing(
            Normal((m, k), dtype),
            weights(k, n, dtype, transposed=True),
            Normal((m, 1), "float32", 1 / 32 if integer else 1),
            Normal((n,), "float32", k**-0.5 / 32 if integer else 1),
            Normal((n,), "float32"),
        ),
        lambda x, w, *rest: cutlass_gemm(
            x, w, transpose_b=True, epilogue=lambda z: finish(z, *rest)
        ),
        xla,
    )


def _weight_only(dtype: str, target: float, m: int, n: int, k: int) -> Row:
    return Row(
        "weight-only",
        f"{dtype} weights {m}x{n}x{k}",
        target,
        drawing(Normal((m, k)), weights(k, n, dtype), Normal((n,), scale=k**-0.5)),
        lambda x, w, scales: cutlass_gemm(x, w, epilogue=lambda z: z * scales),
        lambda x, w, scales: (x @ w.astype(x.dtype)) * scales,
    )


ROWS = [
    _gelu("bias, GELU", 1.5, approximate=True),
    _gelu("bias, exact GELU", 1.7, approximate=False),
    _fused("squared ReLU", 1.35, (16384, 4096, 1024), lambda z: jax.nn.relu(z) ** 2),
    _fused(
        "bias, residual",
        0.97,
        (16384, 768, 3072),
        lambda z, bias, residual: z + bias + residual,
        Normal((768,)),
        Normal((16384, 768)),
    ),
    _fused("soft cap", 1.12, (4096, 32768, 2304), lambda z: 30 * jnp.tanh(z / 30)),
    gated(1.22, 16384, 2816, 1024),
    gated(1.04, 8192, 14336, 4096),
    _radial_basis(16384, 16384, 128),
    _quantized("float8_e4m3fn", 8192, 8192, 2048),
    _quantized("int8", 8192, 8192, 2048),
    _weight_only("int8", 1.15, 16, 14336, 4096),
    _weight_only("int4", 1.3, 16, 14336, 4096),
]
