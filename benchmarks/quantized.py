"""The rows whose weights are quantised as checkpoints are. XLA's side dequantises in plain JAX."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, Program, Row, drawing, weights
from benchmarks.torch_peer import InTorch
from jax_cutlass import QuantizedArray, cutlass_gemm, fuse, quantize

Array = jax.Array

GROUP = 128
_E4M3 = "float8_e4m3fn"


def dequantized(array: QuantizedArray, dtype: Any) -> Array:
    """As users write it, for whole blocks."""
    (rows, columns), (height, width) = array.shape, array.block
    values = array.values if array.codebook is None else array.codebook[array.values]
    blocks = values.astype(jnp.float32).reshape(rows // height, height, -1, width)
    if array.zero_point is not None:
        blocks -= array.zero_point.astype(jnp.float32)[:, None, :, None]
    blocks *= array.scale.astype(jnp.float32)[:, None, :, None]
    if array.tensor_scale is not None:
        blocks *= array.tensor_scale
    return blocks.reshape(rows, columns).astype(dtype)


def _weight_only(x: Array, w: QuantizedArray) -> Array:
    return x @ dequantized(w, x.dtype)


def _column_scales(x: Array, w: QuantizedArray) -> Array:
    return (x @ w.values.astype(x.dtype)) * w.scale.astype(x.dtype)


def both_dequantized(a: QuantizedArray, b: QuantizedArray, dtype: Any = jnp.bfloat16) -> Array:
    return dequantized(a, dtype) @ dequantized(b, dtype).T


def _int4_in_torch(torch: Any, x: Array, w: QuantizedArray) -> Callable[[], Any]:
    """It takes `(code - 8) * scale + offset`, and repacks the codes beforehand."""
    assert w.zero_point is not None
    codes = w.values.astype(jnp.uint8).T
    packed = torch._convert_weight_to_int4pack(
        torch.from_dlpack(codes[:, ::2] << 4 | codes[:, 1::2]), 8
    )
    offsets = (8 - w.zero_point.astype(jnp.float32)) * w.scale
    scales = torch.from_dlpack(jnp.stack([w.scale, offsets], -1).astype(jnp.bfloat16))
    return functools.partial(torch._weight_int4pack_mm, torch.from_dlpack(x), packed, GROUP, scales)


def _blocks_in_torch(torch: Any, a: QuantizedArray, b: QuantizedArray) -> Callable[[], Any]:
    """It takes B and both arrays of scales in column-major order."""
    left, right = (
        torch.from_dlpack(own.values.view(jnp.uint8)).view(torch.float8_e4m3fn) for own in (a, b)
    )
    scales = torch.from_dlpack(a.scale.T).t(), torch.from_dlpack(b.scale).t()
    return functools.partial(torch._scaled_mm, left, right.t(), *scales, out_dtype=torch.bfloat16)


def forms(row: Row, in_torch: Program | None = None) -> list[Row]:
    """With a QuantizedArray, under `fuse`, and against any kernel of PyTorch's."""
    rows = [row, replace(row, name=f"{row.name}, fuse", ours=fuse(row.xla))]
    if in_torch:
        name, peer = f"{row.name}, against PyTorch", functools.partial(InTorch, in_torch)
        rows.append(replace(row, group="against-torch", name=name, target=0.0, peer=peer))
    return rows


def int4_rows(target: float, m: int, n: int, k: int) -> list[Row]:
    def arguments(key: Array) -> list[Any]:
        x, w = drawing(Normal((m, k)), weights(k, n))(key)
        return [x, quantize(w, "uint4", (GROUP, 1), symmetric=False)]

    name = f"int4 in groups {m}x{n}x{k}"
    row = Row("checkpoints", name, target, arguments, cutlass_gemm, _weight_only)
    return forms(row, _int4_in_torch if m <= 64 else None)


def _float8(target: float, m: int, n: int, k: int) -> list[Row]:
    def arguments(key: Array) -> list[Any]:
        a, b = drawing(Normal((m, k)), weights(k, n, transposed=True))(key)
        return [quantize(a, _E4M3, (1, GROUP)), quantize(b, _E4M3, (GROUP, GROUP))]

    def ours(a: QuantizedArray, b: QuantizedArray) -> Any:
        return cutlass_gemm(a, b.mT)

    name = f"fp8 in blocks {m}x{n}x{k} NT"
    exact = functools.partial(both_dequantized, dtype=jnp.float32)
    return forms(
        Row("checkpoints", name, target, arguments, ours, both_dequantized, exact), _blocks_in_torch
    )


def _int8(target: float, m: int, n: int, k: int) -> list[Row]:
    def arguments(key: Array) -> list[Any]:
        x, w = drawing(Normal((m, k)), weights(k, n))(key)
        return [x, quantize(w, "int8", (k, 1))]

    name = f"int8 with column scales {m}x{n}x{k}"
    return forms(Row("checkpoints", name, target, arguments, cutlass_gemm, _column_scales))


ROWS = sorted(
    [
        *int4_rows(3.5, 64, 14336, 4096),
        *int4_rows(1.0, 4096, 14336, 4096),
        *_float8(1.7, 4096, 7168, 16384),
        *_float8(1.7, 4096, 14336, 4096),
        *_float8(4.5, 64, 14336, 4096),
        *_int8(0.97, 4096, 14336, 4096),
    ],
    key=lambda row: row.peer is not None,
)
