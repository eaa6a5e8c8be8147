"""The padded or transposed copies of factors that TMA and wgmma cannot read as they lie."""

import math
from dataclasses import replace

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.families.hopper import tma
from jax_cutlass._kernels.parameter import gemm_parameter, scheduler_members
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Factor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Source, kernel_text

_TRANSPOSE_THREADS = 256
# The transposing kernel's tile: this many bytes along its rows, by this many columns.
_TRANSPOSE_TILE = 128


def readable_by_tma(factor: Factor, batch: tuple[int, ...], recipe: Recipe) -> Factor:
    """The factor itself, or a copy that the recipe now makes."""
    assert factor.buffer is not None
    if not tma.needs_copy(factor):
        return factor
    if tma.needs_transposing(factor):
        copy = _k_major(factor, batch)
        elements = factor.matrices(batch) * copy.rows * copy.row_stride
        copy = replace(copy, buffer=recipe.allocate(elements * factor.dtype.itemsize))
        recipe.launches.append(_transpose_launch(factor, copy, batch))
        return copy
    padded = tma.copy_pitch(factor, factor.line_length)
    recipe.paddings[factor.buffer] = (factor.line_length, padded)
    return _with_line_pitch(factor, padded)


def _k_major(factor: Factor, batch: tuple[int, ...]) -> Factor:
    pitch = tma.copy_pitch(factor, factor.columns)
    stride, strides = factor.rows * pitch, []
    for size, step in zip(reversed(batch), reversed(factor.batch_strides), strict=True):
        strides.append(stride if step else 0)
        stride *= size if step else 1
    return replace(
        factor,
        row_stride=pitch,
        column_stride=1,
        batch_strides=tuple(strides[::-1]),
        has_ragged_lines=False,
        offset_bytes=0,
    )


def _with_line_pitch(factor: Factor, pitch: int) -> Factor:
    """In a dense array, every stride but the contiguous one is a whole number of lines."""

    def stretched(stride: int) -> int:
        return stride // factor.line_length * pitch

    padded = replace(factor, batch_strides=tuple(map(stretched, factor.batch_strides)))
    if factor.rows_contiguous:
        return replace(padded, row_stride=stretched(factor.row_stride))
    return replace(padded, column_stride=stretched(factor.column_stride))


def _transpose_launch(source: Factor, destination: Factor, batch: tuple[int, ...]) -> Launch:
    """Copies each distinct matrix once."""
    sizes = [size if step else 1 for size, step in zip(batch, source.batch_strides, strict=True)]
    unit_rows = divide_up(source.rows, _TRANSPOSE_TILE // source.dtype.itemsize)
    unit_columns = divide_up(source.columns, _TRANSPOSE_TILE)
    parameter = gemm_parameter(
        (source.rows, source.columns, 1),
        sizes,
        (source, [destination], [destination]),
        scheduler_members(unit_rows, unit_columns, math.prod(sizes), min(8, unit_rows)),
    )
    factor = f"Factor<uint{bits(source.dtype)}, ColumnMajor, {source.alignment}>"
    body = f"""using Kernel = TransposeKernel<{factor}>;
using Arguments = GemmArguments<GemmDesc<{len(batch)}, 1, 1>>;
"""
    name, shared_bytes = "jax_cutlass_transpose", _TRANSPOSE_TILE**2
    text = kernel_text(
        name, ["gemm/transpose_kernel"], body, _TRANSPOSE_THREADS, shared_bytes, parameter
    )
    blocks = unit_rows * unit_columns * math.prod(sizes)
    return Launch(Source(name, text), blocks, _TRANSPOSE_THREADS, 1, shared_bytes, parameter.fields)
