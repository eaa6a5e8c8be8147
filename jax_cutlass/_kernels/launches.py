"""One kernel's launch: its grid, and the GemmArguments that describe a problem to it."""

import math
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT32, bits
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._kernels import cost, hopper, portable, ports, tma
from jax_cutlass._kernels.config import Tiling
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.plan import (
    TENSOR_MAP_WORDS,
    Field,
    Launch,
    Pointer,
    TensorMap,
    tensor_fields,
)
from jax_cutlass._kernels.problem import Partials, Problem, Tensor
from jax_cutlass._kernels.source import Footprint, gemm_source, transpose_source
from jax_cutlass._kernels.split import split_length


def partials_shape(problem: Problem, tiling: Tiling, result: Partials) -> tuple[int, ...]:
    """Every warp writes its partials, even one whose tile lies beyond the edge."""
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
    return Tensor(result.buffer, result.dtype, problem.m, problem.n, *strides, tuple(batch_strides))


def _mapped(
    problem: Problem, tensor: Tensor, box: tuple[int, int], is_factor: bool
) -> tuple[TensorMap, Tensor]:
    """A tensor's map, and the tensor with its batch strides counted in the map's planes."""
    assert tensor.buffer is not None
    # HopperMainloop starts a group along K at a plane of its own.
    per_line = is_factor and problem.grouped_axis == "k"
    plane = math.gcd(*tensor.batch_strides, per_line * tensor.leading_dimension)
    plane = plane or tensor.leading_dimension
    steps = tuple(stride // plane for stride in tensor.batch_strides)
    planes = problem.k if per_line else 1
    planes += sum(step * (size - 1) for step, size in zip(steps, problem.batch, strict=True))
    rounds_to_tf32 = is_factor and tensor.dtype == FLOAT32
    order = -1 if tensor.rows_contiguous else 1
    inner, outer = (tensor.rows, tensor.columns)[::order]
    box_inner, box_outer = box[::order]
    size = tensor.dtype.itemsize
    strides = (tensor.leading_dimension * size, plane * size)
    tensor_map = TensorMap(
        tensor.buffer, size, rounds_to_tf32, (inner, outer, planes), strides, (box_inner, box_outer)
    )
    return tensor_map, replace(tensor, batch_strides=steps)


def _band_rows(problem: Problem, tiling: Tiling, device: Device) -> int:
    """Makes the tiles in flight about square, which loads the least.

    A small B stays in L2 if every wave reads all of it, however much the results push through.
    """
    height = tiling.tile_m * tiling.cluster[0]
    area = device.multiprocessors * tiling.tile_m * tiling.tile_n * problem.products
    rows, columns = math.sqrt(area), problem.n * problem.products
    if (
        not problem.groups
        and columns * problem.k * bits(problem.b[0].dtype) / 8 <= device.l2_bytes / 4
    ):
        rows = min(rows, area / columns) if problem.n <= problem.m else rows
    return max(1, min(round(rows / height), divide_up(problem.m, height)))


def gemm_launch(
    problem: Problem, tiling: Tiling, device: Device, group_table: int | None = None
) -> Launch:
    all_ports = ports.ports_for(problem, tiling)
    results = [
        _partials(problem, tiling, r) if isinstance(r, Partials) else r for r in problem.results
    ]
    tensors = [problem.a, *problem.b, *problem.operands, *results]
    rows, columns = tiling.cluster
    grid = grid_for(problem, tiling)

    maps: list[Field] = []
    if tiling.kernel == "hopper":
        boxes: list[tuple[int, int] | None] = [
            tma.box(problem.a, tiling, tma.loaded_rows(problem, tiling), columns)
        ]
        boxes += [tma.box(tensor, tiling, tiling.tile_n, rows) for tensor in problem.b]
        boxes += [(16, tiling.slice_columns) if port.uses_tma else None for port in all_ports]
        for index, box in enumerate(boxes):
            if box is not None:
                is_factor = index <= problem.products
                tensor_map, tensors[index] = _mapped(problem, tensors[index], box, is_factor)
                maps.append(tensor_map)
        threads, shared = hopper.THREADS, hopper.shared_bytes(problem, tiling)
        blocks = cost.hopper_blocks(problem, tiling, device)
    else:
        threads, shared = portable.threads(tiling), portable.shared_bytes(problem, tiling)
        blocks = grid.units

    length = split_length(problem.k, tiling.tile_k, tiling.split_k) if tiling.split_k > 1 else 0
    fields: list[Field] = [problem.m, problem.n, problem.k, *grid.batch]
    fields += [field for tensor in tensors for field in tensor_fields(tensor)]
    band_rows = _band_rows(problem, tiling, device)
    fields += [grid.units, grid.unit_rows, grid.unit_columns, band_rows, length]
    if group_table is not None:
        fields += [Pointer(group_table), problem.batch[-1]]
    if maps:
        # Tensor maps align the whole parameter to 64 bytes.
        fields += [0] * (round_up(len(fields), 8) - len(fields))
    footprint = Footprint(threads, shared, 8 * (len(fields) + TENSOR_MAP_WORDS * len(maps)))
    source = gemm_source(problem, tiling, device, footprint)
    return Launch(source, blocks, threads, rows * columns, shared, (*maps, *fields))


def transpose_launch(source: Tensor, destination: Tensor, batch: tuple[int, ...]) -> Launch:
    """Copies each distinct matrix once."""
    sizes = [size if step else 1 for size, step in zip(batch, source.batch_strides, strict=True)]
    unit_rows = divide_up(source.rows, 1024 // bits(source.dtype))
    unit_columns = divide_up(source.columns, 128)
    units = unit_rows * unit_columns * math.prod(sizes)
    fields: list[Field] = [source.rows, source.columns, 1, *sizes]
    fields += tensor_fields(source) + tensor_fields(destination) + tensor_fields(destination)
    fields += [units, unit_rows, unit_columns, min(8, unit_rows), 0]
    footprint = Footprint(threads=256, shared_bytes=128 * 128, parameter_bytes=8 * len(fields))
    kernel = transpose_source(source, footprint)
    return Launch(kernel, units, footprint.threads, 1, footprint.shared_bytes, tuple(fields))
