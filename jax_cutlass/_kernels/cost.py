"""Predicts a kernel's time from its waves, its traffic and its epilogue's weight.

The constants are cycles, or bytes a cycle, of one multiprocessor of an H100 SXM.
"""

import math
from dataclasses import replace

from jax_cutlass._epilogue.dtypes import FLOAT8S, FLOAT64, bits
from jax_cutlass._kernels import hopper, portable, ports
from jax_cutlass._kernels.arithmetic import divide_up
from jax_cutlass._kernels.config import Tiling
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import Problem, Reduction, Tensor
from jax_cutlass._kernels.split import first_half

_CLOCK = 1.7e9
_LAUNCH = 4000
_L2_RATE = 44
_MEMORY_EFFICIENCY = 0.88


def seconds(problem: Problem, tiling: Tiling, device: Device) -> float:
    memory_rate = _MEMORY_EFFICIENCY * device.memory_bytes_per_second / _CLOCK
    cycles = 0.0
    if tiling.kernel == "hopper":
        copied = [t.bytes(problem.batch) for t in (problem.a, *problem.b) if needs_copy(t)]
        cycles += sum(_LAUNCH + 3 * size / memory_rate for size in copied)
    if tiling.split_k > 1:
        partials = tiling.split_k * problem.products * problem.accumulator.itemsize
        elements = math.prod(problem.batch) * problem.m * problem.n
        cycles += _LAUNCH + (elements * partials + _epilogue_bytes(problem)) / memory_rate
        problem = first_half(problem, tiling.split_k)

    model = _hopper_cycles if tiling.kernel == "hopper" else _portable_cycles
    traffic = sum(t.bytes(problem.batch) for t in (problem.a, *problem.b)) + _epilogue_bytes(
        problem
    )
    cycles += _LAUNCH + _overlap(model(problem, tiling, device), traffic / memory_rate)
    return cycles / _CLOCK


def needs_copy(tensor: Tensor) -> bool:
    """Whether the hopper kernel reads a padded or transposed copy."""
    return not tensor.is_aligned or hopper.needs_transposing(tensor)


def _overlap(*cycles: float) -> float:
    """Work that runs at the same time takes a little longer than its slowest part."""
    return float(sum(part**4 for part in cycles) ** 0.25)


def _epilogue_bytes(problem: Problem) -> float:
    tensors = [t for t in (*problem.operands, *problem.results) if isinstance(t, Tensor)]
    return sum(tensor.bytes(problem.batch) for tensor in tensors)


def _tiles(problem: Problem, tiling: Tiling) -> int:
    grid = grid_for(problem, tiling)
    if problem.grouped_axis == "m":
        # On average, a group's last unit is half full.
        groups = min(problem.m, problem.batch[-1])
        grid = replace(grid, unit_rows=max(groups, round(problem.m / grid.height + groups / 2)))
    return grid.units * math.prod(tiling.cluster)


def _steps(problem: Problem, tiling: Tiling) -> float:
    if problem.grouped_axis == "k":
        return max(1, problem.k / problem.batch[-1] / tiling.tile_k + 0.5)
    return divide_up(divide_up(problem.k, tiling.tile_k), tiling.split_k)


def _epilogue_instructions(problem: Problem, tiling: Tiling) -> float:
    """For each element of a thread."""
    moves = 0.0
    for tensor in (*problem.operands, *problem.results):
        if isinstance(tensor, Reduction):
            moves += 3
        elif tensor.is_dense:
            by_tma = tiling.kernel == "hopper" and ports.suits_tma(tensor)
            moves += tensor.dtype.itemsize * 0.75 + (0 if by_tma else 1 + 6 / tensor.alignment)
    return problem.epilogue_weight + moves + 100 / tiling.slice_columns


def _hopper_cycles(problem: Problem, tiling: Tiling, device: Device) -> float:
    width = tiling.tile_n * problem.products
    rows, columns = tiling.cluster
    tensor_cores = tiling.tile_m * (width + 24) / 32
    if problem.a.dtype in FLOAT8S and tiling.schedule == "pingpong":
        tensor_cores *= 1.5
    loaded_m = min(tiling.tile_m, problem.m) / columns
    loaded_n = min(tiling.tile_n, problem.n) * problem.products / rows
    narrow = (
        not problem.b[0].rows_contiguous
        and hopper.box(problem.b[0], tiling, tiling.tile_n, 1)[0] < 32
    )
    loads = 128 * (loaded_m + loaded_n * (2 if narrow else 1)) / _L2_RATE
    main = _steps(problem, tiling) * _overlap(tensor_cores, 0.8 * loads, 1000 / tiling.stages)

    elements = tiling.share.rows * tiling.share.columns / 32
    instructions = elements * _epilogue_instructions(problem, tiling)
    waves = divide_up(
        _tiles(problem, tiling), device.multiprocessors // (rows * columns) * rows * columns
    )
    start = 500 * (rows * columns > 1)
    if tiling.schedule == "cooperative":
        return start + waves * (main + 2 * instructions + 300)
    epilogue = 1.6 * instructions + 300
    return start + main + epilogue + (waves - 1) * _overlap(main, (main + epilogue) / 2) / 1.015


def _portable_cycles(problem: Problem, tiling: Tiling, device: Device) -> float:
    share = tiling.share
    if tiling.kernel == "simt":
        rate = 128.0 / (2 if problem.accumulator == FLOAT64 else 1)
    else:
        width = bits(portable.inputs(problem, device)[0])
        rate = 128.0 if width == 64 else 1400 * 16 / width
        if width == 64 and device.capability not in (80, 90):
            rate = 16.0
    # A warp's loads from shared memory go with the perimeter of its tile.
    rate /= 1 + 6 / share.rows + 6 / (share.columns * problem.products)
    arithmetic = tiling.tile_m * tiling.tile_n * problem.products * tiling.tile_k / rate
    loads = 0.0
    for tensor, rows in [(problem.a, tiling.tile_m)] + [(b, tiling.tile_n) for b in problem.b]:
        elements = min(rows, tensor.rows) * tiling.tile_k
        loads += elements * max(bits(tensor.dtype) / 8 / _L2_RATE, 1 / 12 / tensor.alignment)

    tiles = divide_up(_tiles(problem, tiling), device.multiprocessors)
    registers = portable.threads(tiling) * (portable.accumulator_registers(problem, share) + 96)
    room = min(65536 // registers, device.shared_bytes // portable.shared_bytes(problem, tiling))
    resident = max(1, min(tiles, room))
    latency = 1000 / (tiling.stages - 1) / resident
    main = _steps(problem, tiling) * _overlap(arithmetic, loads, latency)
    epilogue = tiling.tile_m * tiling.tile_n * _epilogue_instructions(problem, tiling) / 100
    return tiles * (main + epilogue + 2000 / resident)
