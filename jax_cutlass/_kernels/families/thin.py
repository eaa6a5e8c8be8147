"""The `thin` family, for an N and a K of a few elements: each thread takes whole rows."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jax_cutlass._base.dtypes import CPP_NAMES, bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import overlap
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.families.multistage import (
    epilogue_shared_bytes,
    factor_types,
    portable_outline,
)
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError, WarpTile
from jax_cutlass._kernels.work import Work

_LONGEST = 16
_WARPS = 4
_MOST_ROWS = 8
# What a thread may hold of A, and of the sums.
_MOST_REGISTERS = 32
# A multiprocessor starts this many instructions a cycle.
_ISSUE_RATE = 4


class Thin(Family):
    name = "thin"

    @property
    def refusal(self) -> str:
        return "The thin kernel takes no tile, stages, schedule or cluster from a GemmConfig."

    def accepts(self, request: Request) -> bool:
        return super().accepts(request) and not (request.tile_m or request.tile_n or request.stages)

    def may_gain_by_swapping(self, problem: Problem) -> bool:
        return problem.m < min(problem.n, _LONGEST + 1)

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        if max(problem.n, problem.k) > _LONGEST:
            raise UnfitError(f"the thin kernel needs N and K of at most {_LONGEST}")
        if problem.groups or any(bits(f.dtype) < 8 or f.scales for f in problem.factors):
            raise UnfitError("the thin kernel takes no groups, 4-bit operands or scales")
        sums = problem.products * problem.n * problem.accumulator.itemsize // 4
        loads = problem.k // (problem.a.alignment if problem.a.rows_contiguous else 1)
        factor = max(loads, problem.k * bits(problem.a.dtype) // 32)
        # A short product gets few rows a thread, so that it still fills the GPU.
        spread = problem.m // (4 * 32 * _WARPS * device.multiprocessors)
        rows = max(1, min(_MOST_ROWS, _MOST_REGISTERS // max(sums, factor), spread))
        return [replace(request, tile_m=32 * _WARPS * rows, tile_n=problem.n)]

    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        assert shape.tile_m
        warp_tile = WarpTile(shape.tile_m // _WARPS, problem.n, has_whole_rows=True)
        return Tiling(self.name, shape.tile_m, problem.n, problem.k, 0, warp_tile, problem.n)

    def shape_of(self, tiling: Tiling) -> Request:
        return Request(kernel=self.name)

    def cycles(self, work: Work, device: Device) -> float:
        problem, costs = work.problem, device.profile.thin
        moves = sum(1 / tensor.alignment for tensor in problem.operands) + len(problem.results)
        sums = costs.product * problem.products * problem.k
        sums += problem.epilogue_weight + costs.move * moves
        row = problem.n * sums + costs.move * problem.k / problem.a.alignment
        warp = costs.warp + costs.move * problem.products * problem.n * problem.k
        warp += row * work.tiling.warp_tile.rows / 32
        warps = divide_up(work.tiles, device.multiprocessors) * math.prod(work.tiling.warps)
        memory = work.bytes / device.memory_bytes_per_cycle
        return costs.launch + overlap(warps * warp / _ISSUE_RATE, memory)

    def outline(self, work: Work, device: Device) -> Outline:
        problem, tiling = work.problem, work.tiling
        mainloop = (
            f"ThinMainloop<{factor_types(problem)}, {CPP_NAMES[problem.accumulator]}, "
            f"{problem.products}, GemmShape<{tiling.tile_m}, {problem.n}, {problem.k}>, {_WARPS}>"
        )
        outline = portable_outline(
            work, self.name, mainloop, epilogue_shared_bytes(problem, tiling)
        )
        headers = (*outline.headers, "epilogue/row_iterator")
        return replace(outline, headers=headers, fragments="RowIterator")
