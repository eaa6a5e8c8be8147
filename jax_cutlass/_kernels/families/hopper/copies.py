"""Padded, transposed or dequantised copies of factors that wgmma cannot read as they lie."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.factors import factor_type, scale_step
from jax_cutlass._kernels.families.hopper import tma
from jax_cutlass._kernels.parameter import gemm_parameter, scheduler_members
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Factor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Source, desc_type, kernel_text

_THREADS = 256
# Of the dequantising kernel's tile, in which a warp takes whole lines.
_LINES = 128
# The transposing kernel's tile: this many bytes along its rows, by this many columns.
_TRANSPOSE_TILE = 128


def readable_by_tma(factor: Factor, batch: tuple[int, ...], recipe: Recipe) -> Factor:
    """The factor itself, or a copy of its values that the recipe now makes."""
    assert factor.buffer is not None
    if not tma.needs_copy(factor):
        return factor
    if tma.needs_transposing(factor):
        return replace(_written_out(Factor.of(factor), batch, recipe), scales=factor.scales)
    padded = tma.copy_pitch(factor, factor.line_length)
    recipe.paddings[factor.buffer] = (factor.line_length, padded)
    return _with_line_pitch(factor, padded)


def dequantized(factor: Factor, batch: tuple[int, ...], recipe: Recipe) -> Factor:
    """As `readable_by_tma`, with any scales applied."""
    return (_written_out if factor.scales else readable_by_tma)(factor, batch, recipe)


def as_written_out(factor: Factor, batch: tuple[int, ...]) -> Factor:
    """How a copy lies that one of our kernels makes. It has each distinct matrix once."""
    copy = replace(Factor.of(factor), dtype=factor.nominal_dtype, offset_bytes=0)
    is_k_major = factor.rows_contiguous or tma.needs_transposing(copy)
    length, lines = (factor.rows, factor.columns)[:: -1 if is_k_major else 1]
    pitch = tma.copy_pitch(copy, length)
    stride, strides = lines * pitch, []
    for size in reversed(_distinct(factor, batch)):
        strides.append(stride if size > 1 else 0)
        stride *= size
    row_stride, column_stride = (1, pitch)[:: -1 if is_k_major else 1]
    return replace(
        copy,
        row_stride=row_stride,
        column_stride=column_stride,
        batch_strides=tuple(strides[::-1]),
        has_ragged_lines=False,
    )


def _distinct(factor: Factor, batch: tuple[int, ...]) -> list[int]:
    """The batch's sizes, with 1 where the factor stays the same."""
    strides = zip(*(tensor.batch_strides for tensor in factor.tensors), strict=True)
    return [size if any(steps) else 1 for size, steps in zip(batch, strides, strict=True)]


def _written_out(factor: Factor, batch: tuple[int, ...], recipe: Recipe) -> Factor:
    copy, sizes = as_written_out(factor, batch), _distinct(factor, batch)
    lines = copy.rows if copy.rows_contiguous else copy.columns
    size = math.prod(sizes) * lines * copy.leading_dimension * copy.dtype.itemsize
    copy = replace(copy, buffer=recipe.allocate(size))
    recipe.launches.append(_copying_launch(factor, copy, sizes))
    return copy


def _with_line_pitch(factor: Factor, pitch: int) -> Factor:
    """In a dense array, every stride but the contiguous one is a whole number of lines."""

    def stretched(stride: int) -> int:
        return stride // factor.line_length * pitch

    padded = replace(factor, batch_strides=tuple(map(stretched, factor.batch_strides)))
    if factor.rows_contiguous:
        return replace(padded, row_stride=stretched(factor.row_stride))
    return replace(padded, column_stride=stretched(factor.column_stride))


def _copying_launch(source: Factor, destination: Factor, sizes: list[int]) -> Launch:
    if source.rows_contiguous == destination.rows_contiguous:
        vector = min(source.alignment, destination.vector_length)
        # With a scale for every few values, a thread has the registers for fewer lines.
        lines = _LINES if max(scale_step(source, (32, 32))) == 32 else _LINES // 4
        tile = (lines, 32 * vector) if source.rows_contiguous else (32 * vector, lines)
        name, shared_bytes = "dequantize", 0
        kernel = f"DequantizeKernel<{{}}, Shape<{tile[0]}, {tile[1]}>>"
    else:
        tile = (_TRANSPOSE_TILE // destination.dtype.itemsize, _TRANSPOSE_TILE)
        name, shared_bytes, kernel = "transpose", _TRANSPOSE_TILE**2, "TransposeKernel<{}>"
    unit_rows, unit_columns = divide_up(source.rows, tile[0]), divide_up(source.columns, tile[1])
    # Neighbouring blocks take neighbours in memory.
    band_rows = min(8 if shared_bytes else 1 if source.rows_contiguous else unit_rows, unit_rows)
    parameter = gemm_parameter(
        (source.rows, source.columns, 1),
        sizes,
        (source, [destination], [destination]),
        scheduler_members(unit_rows, unit_columns, math.prod(sizes), band_rows),
    )
    element = None if source.scales else f"uint{bits(source.dtype)}"
    kernel = kernel.format(factor_type(source, scale_step(source, tile), element))
    body = f"""using Kernel = {kernel};
using Arguments = GemmArguments<{desc_type([source, destination], 1)}>;
"""
    headers, name = [f"gemm/{name}_kernel"], f"jax_cutlass_{name}"
    text = kernel_text(name, headers, body, _THREADS, shared_bytes, parameter)
    blocks = unit_rows * unit_columns * math.prod(sizes)
    return Launch(Source(name, text), blocks, _THREADS, 1, shared_bytes, parameter.fields)


def copying_cycles(factors: Iterable[Factor], batch: tuple[int, ...], device: Device) -> float:
    """For the copies that `dequantized` makes."""
    moved = [
        factor.bytes(batch) * (1 + bits(factor.nominal_dtype) / bits(factor.dtype))
        for factor in factors
        if factor.scales or tma.needs_copy(factor)
    ]
    launch, rate = device.profile.memory.small_launch, device.memory_bytes_per_cycle
    return sum(launch + size / rate for size in moved)
