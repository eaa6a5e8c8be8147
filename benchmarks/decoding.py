"""The rows that serve a model. The report gives each as a share of the card's bandwidth too."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.programs import inference
from benchmarks.programs.fused_row import NEVER_SLOWER, fused_row
from benchmarks.quantized import both_dequantized, dequantized, forms, int4_rows
from benchmarks.row import Normal, Program, Row, drawing, weights
from jax_cutlass import QuantizedArray, cutlass_gemm, quantize

Array = jax.Array

_LARGEST_FLOAT4, _LARGEST_FLOAT8 = 6, 448


def _in_blocks(w: Array, length: int) -> tuple[Array, Array]:
    """Returns the blocks of each row, and the greatest magnitude of each."""
    blocks = w.astype(jnp.float32).reshape(len(w), -1, length)
    return blocks, abs(blocks).max(-1)


def _float4(blocks: Array, scales: Array) -> Array:
    values = (blocks / scales[..., None]).clip(-_LARGEST_FLOAT4, _LARGEST_FLOAT4)
    return values.astype(jnp.float4_e2m1fn).reshape(len(blocks), -1)


def _mxfp4(w: Array) -> QuantizedArray:
    blocks, greatest = _in_blocks(w, 32)
    scales = jnp.exp2(jnp.ceil(jnp.log2(greatest / _LARGEST_FLOAT4)))
    return QuantizedArray(_float4(blocks, scales), scales.astype(jnp.float8_e8m0fnu), (1, 32))


def _nvfp4(w: Array) -> QuantizedArray:
    blocks, greatest = _in_blocks(w, 16)
    whole = greatest.max() / (_LARGEST_FLOAT4 * _LARGEST_FLOAT8)
    scales = (greatest / (_LARGEST_FLOAT4 * whole)).astype(jnp.float8_e4m3fn)
    values = _float4(blocks, scales.astype(jnp.float32) * whole)
    return QuantizedArray(values, scales, (1, 16), tensor_scale=whole)


def _nf4(w: Array) -> QuantizedArray:
    """The codebook holds quantiles of a normal, as NF4's does. Its entries do not affect speed."""
    blocks, greatest = _in_blocks(w, 64)
    quantiles = jax.scipy.special.ndtri(jnp.linspace(0.03, 0.97, 16, dtype=jnp.float32))
    codebook = quantiles / quantiles[-1]
    codes = abs((blocks / greatest[..., None])[..., None] - codebook).argmin(-1)
    values = codes.astype(jnp.uint4).reshape(w.shape)
    return QuantizedArray(values, greatest, (1, 64), codebook=codebook)


def _within(microseconds: float, rows: list[Row]) -> list[Row]:
    """Moves rows into this group. Those that are timed against another library stay in theirs."""
    changes: dict[str, Any] = {"group": "decoding", "most_microseconds": microseconds}
    return [row if row.peer else replace(row, **changes) for row in rows]


def _four_bits(name: str, store: Callable[[Array], QuantizedArray], m: int, n: int, k: int) -> Row:
    def arguments(key: Array) -> list[Any]:
        x, w = drawing(Normal((m, k)), weights(k, n, transposed=True))(key)
        return [x, store(w)]

    def xla(x: Array, w: QuantizedArray) -> Array:
        return x @ dequantized(w, x.dtype).T

    return Row("decoding", f"{name} {m}x{n}x{k} NT", 1.0, arguments, lambda x, w: x @ w.T, xla)


def _llama(storage: str, target: float, microseconds: float) -> list[Row]:
    unrolled, scanned = (
        replace(inference.decoding(decoder, storage, target), group="decoding")
        for decoder in (inference.UNROLLED, inference.SCANNED)
    )
    return [*_within(microseconds, [unrolled]), replace(scanned, most_times=(1.1, unrolled.name))]


def _top_k(count: int, m: int, n: int, k: int) -> Row:
    def program(x: Array, w: Array) -> Any:
        return jax.lax.top_k(x @ w, count)

    def checked(result: Any, x: Array, w: Array) -> list[Array]:
        """Rounding may swap near ties, so an index is judged by the exact logit that it picks."""
        return [result[0], jnp.take_along_axis(x @ w, result[1], -1)]

    arguments = drawing(Normal((m, k)), weights(k, n))
    return replace(fused_row(f"top {count} of {m}x{n}x{k}", arguments, program), checked=checked)


def _outer_scales(dtype: str, m: int, n: int, k: int) -> Row:
    """The baseline is our own kernel, on the same values and with the scales in an epilogue."""

    def arguments(key: Array) -> list[Any]:
        factors = drawing(Normal((m, k)), weights(k, n, transposed=True))(key)
        return [quantize(factor, dtype, (1, k)) for factor in factors]

    def by_hand(a: QuantizedArray, b: QuantizedArray) -> Any:
        def scaled(z: Array) -> Array:
            return (z * a.scale * b.scale.T).astype(jnp.bfloat16)

        return cutlass_gemm(a.values, b.values, transpose_b=True, epilogue=scaled)

    def peer(flags: dict[str, Any], *arrays: QuantizedArray) -> Program:
        return jax.jit(by_hand).lower(*arrays).compile(flags)

    name = f"{dtype} with row and column scales {m}x{n}x{k} NT, against an epilogue"
    exact = functools.partial(both_dequantized, dtype=jnp.float32)
    programs: list[Any] = [lambda a, b: a @ b.T, both_dequantized, exact]
    return replace(Row("decoding", name, NEVER_SLOWER, arguments, *programs), peer=peer)


ROWS = [
    *_within(15, int4_rows(5.5, 1, 14336, 4096)),
    *_within(15, int4_rows(5.5, 16, 14336, 4096)),
    *_within(17, forms(_four_bits("MXFP4", _mxfp4, 8, 14336, 4096))),
    *_within(18, forms(_four_bits("NVFP4", _nvfp4, 8, 14336, 4096))),
    *_within(21, forms(_four_bits("NF4", _nf4, 8, 14336, 4096))),
    *_llama("bf16", NEVER_SLOWER, 770),
    *_llama("fp8 blocks", 1.8, 500),
    *_llama("int4 groups", 2.0, 380),
    *_within(470, [_top_k(50, 8, 151936, 4096)]),
    _outer_scales("int8", 8192, 8192, 2048),
    _outer_scales("float8_e4m3fn", 8192, 8192, 2048),
]
