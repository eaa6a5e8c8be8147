"""One kernel's launch: its grid, and the GemmArguments that describe a problem to it."""

import math
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT32, bits
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.parameter import (
    Counter,
    TensorMap,
    gemm_parameter,
    reciprocals,
    scheduler_members,
)
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Factor, Partials, Problem, Tensor
from jax_cutlass._kernels.source import Outline, gemm_source
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._kernels.work import Work

# A wave's width over its height.
_WIDEST_FLAT_WAVE = 3


def partials_shape(problem: Problem, tiling: Tiling, result: Partials) -> tuple[int, ...]:
    """The shape of a reduction's partial results. Every warp writes some, even beyond the edge."""
    along = int(result.per_row)
    grid = grid_for(problem, tiling)
    parts = (grid.unit_rows, grid.unit_columns)[along] * tiling.cluster[along]
    return (*grid.batch, parts * tiling.warps[along], (problem.n, problem.m)[along])


def _partials(problem: Problem, tiling: Tiling, result: Partials) -> Tensor:
    shape = partials_shape(problem, tiling, result)
    *batch_strides, length = (math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1))
    if problem.grouped_axis == "m":
        batch_strides[-1] = 0
    strides = (1, length) if result.per_row else (length, 1)
    dtype = result.stored_dtype
    return Tensor(result.buffer, dtype, problem.m, problem.n, *strides, tuple(batch_strides))


def _mapped(problem: Problem, tensor: Tensor, box: tuple[int, int]) -> tuple[TensorMap, Tensor]:
    if tensor.is_gathered:
        # TMA does not load it. A map of its first line only keeps the other maps in their places.
        line = replace(tensor, rows=1) if tensor.rows_contiguous else replace(tensor, columns=1)
        return mapped(line, problem.batch, box)[0], tensor
    if isinstance(tensor, Factor) and tensor.alternates:
        tensor = replace(tensor, rows=2 * tensor.rows)
    # HopperMainloop starts a group along K at a plane of its own.
    per_line = isinstance(tensor, Factor) and problem.grouped_axis == "k"
    per_line = per_line and not problem.trims_groups
    return mapped(tensor, problem.batch, box, problem.k if per_line else 0)


def mapped(
    tensor: Tensor, batch: tuple[int, ...], box: tuple[int, int], lines: int = 0
) -> tuple[TensorMap, Tensor]:
    """A tensor's TMA map, and the tensor with batch strides counted along the map's third axis.

    Each of the first `lines` lines of a matrix also starts a plane.
    """
    assert tensor.buffer is not None
    plane = math.gcd(*tensor.batch_strides, bool(lines) * tensor.leading_dimension)
    plane = plane or tensor.leading_dimension
    steps = tuple(stride // plane for stride in tensor.batch_strides)
    planes = max(1, lines) + sum(step * (size - 1) for step, size in zip(steps, batch, strict=True))
    rounds_to_tf32 = isinstance(tensor, Factor) and tensor.dtype == FLOAT32
    order = -1 if tensor.rows_contiguous else 1
    inner, outer = (tensor.rows, tensor.columns)[::order]
    box_inner, box_outer = box[::order]
    # TMA moves 4-bit elements as bytes.
    size, packed = tensor.dtype.itemsize, 1 + (bits(tensor.dtype) == 4)
    strides = (tensor.leading_dimension * size // packed, plane * size // packed)
    shape = (inner // packed, outer, planes), strides, (box_inner // packed, box_outer)
    tensor_map = TensorMap(tensor.buffer, size, rounds_to_tf32, *shape, tensor.offset_bytes)
    return tensor_map, replace(tensor, batch_strides=steps)


def _band_rows(problem: Problem, tiling: Tiling, device: Device) -> int:
    """How many rows of units the scheduler goes down before it moves to the next column.

    The tiles in flight load least if they form a square. But a small B stays in L2 only if every
    wave reads all of it, so the band is then made flatter. Where a wave can span all columns and
    stay nearly square, bands of two rows measure fastest, by up to 1.6 times on an H100.
    """
    height = tiling.tile_m * tiling.cluster[0]
    area = device.multiprocessors * tiling.tile_m * tiling.tile_n * problem.products
    rows, columns = math.sqrt(area), problem.n * problem.products
    if not problem.groups and columns**2 <= _WIDEST_FLAT_WAVE * area:
        return 2
    if (
        not problem.groups
        and columns * problem.k * bits(problem.b[0].dtype) / 8 <= device.l2_bytes / 4
    ):
        rows = min(rows, area / columns) if problem.n <= problem.m else rows
    return max(1, round(rows / height))


def gemm_launch(work: Work, outline: Outline, device: Device) -> Launch:
    problem, tiling = work.problem, work.tiling
    results = [
        _partials(problem, tiling, r) if isinstance(r, Partials) else r for r in problem.results
    ]
    tensors: list[Tensor] = [*problem.factors, *problem.operands, *results]
    first_port = len(problem.factors)

    boxes = dict(enumerate(outline.boxes))
    for index, port in enumerate(ports.ports_for(problem, tiling), start=first_port):
        if port.uses_tma:
            boxes[index] = (tiling.warp_tile.strip_rows, tiling.slice_columns)
    maps = []
    for index, box in boxes.items():
        tensor_map, tensors[index] = _mapped(problem, tensors[index], box)
        maps.append(tensor_map)
    for term in problem.later_terms:
        maps += [_mapped(problem, *pair)[0] for pair in zip(term, outline.boxes, strict=True)]

    grid = work.grid
    band_rows = min(_band_rows(problem, tiling, device), grid.unit_rows)
    scheduler = {
        **scheduler_members(
            grid.unit_rows, grid.unit_columns, math.prod(grid.batch), band_rows, work.split_length
        ),
        **(work.scheduler[2] if work.scheduler else {}),
        "reciprocals": reciprocals(grid.unit_rows, grid.unit_columns, band_rows),
    }
    if problem.later_terms:
        scheduler["term_starts"] = problem.term_starts
    if outline.claims_units:
        scheduler["counter"] = Counter()
    parameter = gemm_parameter(
        (problem.m, problem.n, problem.k),
        grid.batch,
        (tensors[0], tensors[1:first_port], tensors[first_port:]),
        scheduler,
        maps,
    )
    return Launch(
        gemm_source(work, outline, parameter),
        outline.blocks,
        outline.threads,
        tiling.split_k if tiling.splits_in_cluster else math.prod(tiling.cluster),
        outline.shared_bytes + work.scheduler_bytes,
        parameter.fields,
    )
