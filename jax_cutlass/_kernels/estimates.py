"""The parts of the cost model that every family shares: overlap, and the epilogue's demands."""

import functools
from typing import TypeVar

import numpy as np

from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import BlockValues, Partials, Problem, Tensor
from jax_cutlass._kernels.profiles.profile import HopperCosts
from jax_cutlass._kernels.tiling import Tiling

# What a consumer thread of the hopper kernel has. The portable kernels have a few more.
_REGISTERS = 232
# What it gives up for the warps that load scales.
_SCALE_LOADING_REGISTERS = 8
# The epilogue is unrolled over a thread's elements. With more instructions it is slow to compile.
_MOST_UNROLLED_INSTRUCTIONS = 6000
# For each element: to find the greatest, round, widen, scale, encode and pass it to another lane.
_QUANTIZING_INSTRUCTIONS = 5.5
# Of L2.
LINE_BYTES = 128
SECTOR_BYTES = 32

Number = TypeVar("Number", float, np.ndarray)


def overlap(*cycles: Number) -> Number:
    """Work that runs at the same time takes a little longer than its slowest part."""
    first, *others = [part**6 for part in cycles]
    return sum(others, first) ** (1 / 6)


def straddling(alignment: Number, costs: HopperCosts) -> Number:
    """How much rows that start on multiples of `alignment` bytes cross the lines of L2."""
    return 1 - alignment / LINE_BYTES + costs.split_sector * (alignment < SECTOR_BYTES)


def epilogue_instructions(problem: Problem, tiling: Tiling, device: Device) -> float:
    """For each element of a thread."""
    flat, narrow = instruction_terms(problem, device, tiling.stores_by_tma)
    return flat + narrow / tiling.slice_columns


@functools.lru_cache(maxsize=256)
def instruction_terms(problem: Problem, device: Device, stores_by_tma: bool) -> tuple[float, float]:
    """The instructions for each element, and those for each row of a slice."""
    costs = device.profile.epilogue
    flat, narrow = problem.epilogue_weight, costs.slice
    for tensor in (*problem.operands, *problem.results):
        if isinstance(tensor, Partials):
            # A typical slice needs no masks, and each lane reduces a long run of its row.
            is_cheap = tensor.per_row and problem.typical is not None
            flat += (1 if is_cheap else costs.reduction) * tensor.reducer.cost
        elif isinstance(tensor, BlockValues):
            flat += _QUANTIZING_INSTRUCTIONS
        elif tensor.is_dense:
            flat += costs.byte * tensor.dtype.itemsize
            if not (stores_by_tma and ports.suits_tma(tensor)):
                flat += costs.narrow_access / tensor.alignment
                narrow += 8 * costs.narrow_access
    return flat, narrow


def epilogue_fits(problem: Problem, tiling: Tiling) -> bool:
    """Whether the accumulators leave the epilogue enough registers, and its code stays small."""
    # This leaves out the second set that fp8 needs on Hopper, which is free by then.
    accumulators = problem.accumulator_registers(tiling.warp_tile)
    needed = _epilogue_registers(problem, tiling.stores_by_tma)
    elements = tiling.warp_tile.rows * tiling.warp_tile.columns // 32
    return (
        accumulators + needed <= _REGISTERS - _SCALE_LOADING_REGISTERS * problem.has_scales
        and elements * problem.epilogue_size <= _MOST_UNROLLED_INSTRUCTIONS
    )


@functools.lru_cache(maxsize=256)
def _epilogue_registers(problem: Problem, stores_by_tma: bool) -> int:
    # An index has no memory.
    for_ports = sum(1 if operand.buffer is None else 5 for operand in problem.operands)
    for_ports += 4 * len(problem.results) + 14 * sum(x.is_gathered for x in problem.operands)
    # The reductions along one axis share their addresses and masks.
    axes = [result.per_row for result in problem.results if isinstance(result, Partials)]
    for_ports += 9 * len(set(axes)) + 5 * len(axes)
    for tensor in (*problem.operands, *problem.results):
        if isinstance(tensor, Tensor) and tensor.is_dense:
            # Each narrow access has an address and a predicate of its own.
            for_ports += 6 if tensor.is_aligned else 30
    if problem.products == 2:
        # Each element of a pair frees two accumulators, which leaves more room for its results.
        for_ports -= 3 * len(problem.results)
    elif stores_by_tma:
        for_ports -= 2 * sum(map(ports.suits_tma, problem.results))
    return 8 + for_ports + min(int(problem.epilogue_size), 64)
