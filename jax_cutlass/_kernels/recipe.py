"""Everything that one GEMM takes: padded inputs, workspace, and its launches in order."""

import math
from dataclasses import dataclass, field, replace

from jax_cutlass._kernels import groups, split, tma
from jax_cutlass._kernels.config import Tiling
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.launches import gemm_launch, partials_shape, transpose_launch
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Partials, Problem, Tensor


@dataclass
class Recipe:
    """Buffers are numbered as the problem has them, and the workspaces follow."""

    # For an input whose lines the caller must pad: their length, and their padded length.
    paddings: dict[int, tuple[int, int]] = field(default_factory=dict)
    partials_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    workspace_bytes: list[int] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)


def recipe_for(problem: Problem, tiling: Tiling, device: Device) -> Recipe:
    recipe = Recipe()
    first_workspace = 1 + max(result.buffer or 0 for result in problem.results)

    def allocate(size: int) -> int:
        recipe.workspace_bytes.append(size)
        return first_workspace + len(recipe.workspace_bytes) - 1

    def for_tma(tensor: Tensor) -> Tensor:
        assert tensor.buffer is not None
        if not tma.needs_copy(tensor):
            return tensor
        if tma.needs_transposing(tensor):
            copy = _k_major(tensor, problem.batch)
            elements = tensor.matrices(problem.batch) * copy.rows * copy.row_stride
            copy = replace(copy, buffer=allocate(elements * tensor.dtype.itemsize))
            recipe.launches.append(transpose_launch(tensor, copy, problem.batch))
            return copy
        padded = tma.copy_pitch(tensor, tensor.line_length)
        recipe.paddings[tensor.buffer] = (tensor.line_length, padded)
        return _with_line_pitch(tensor, padded)

    if tiling.kernel == "hopper":
        problem = replace(problem, a=for_tma(problem.a), b=tuple(map(for_tma, problem.b)))
    if (splits := tiling.split_k) > 1:
        partial = split.partial_products(problem, splits, 0)[0]
        size = math.prod(problem.batch) * problem.m * partial.row_stride * partial.dtype.itemsize
        first, *_ = [allocate(size) for _ in problem.b]
        recipe.launches.append(
            gemm_launch(split.first_half(problem, splits, first), tiling, device)
        )
        problem, tiling = split.second_half(problem, splits, first)
    table = None
    if problem.groups:
        table = allocate(groups.table_bytes(problem))
        height = grid_for(problem, tiling).height
        recipe.launches.append(groups.table_launch(problem, height, table))
    recipe.launches.append(gemm_launch(problem, tiling, device, table))
    for result in problem.results:
        if isinstance(result, Partials):
            recipe.partials_shapes[result.buffer] = partials_shape(problem, tiling, result)
    return recipe


def _k_major(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    pitch = tma.copy_pitch(tensor, tensor.columns)
    stride, strides = tensor.rows * pitch, []
    for size, step in zip(reversed(batch), reversed(tensor.batch_strides), strict=True):
        strides.append(stride if step else 0)
        stride *= size if step else 1
    return replace(
        tensor,
        row_stride=pitch,
        column_stride=1,
        batch_strides=tuple(strides[::-1]),
        has_ragged_lines=False,
    )


def _with_line_pitch(tensor: Tensor, pitch: int) -> Tensor:
    """In a dense array, every stride but the contiguous one is a whole number of lines."""

    def stretched(stride: int) -> int:
        return stride // tensor.line_length * pitch

    padded = replace(tensor, batch_strides=tuple(map(stretched, tensor.batch_strides)))
    if tensor.rows_contiguous:
        return replace(padded, row_stride=stretched(tensor.row_stride))
    return replace(padded, column_stride=stretched(tensor.column_stride))
