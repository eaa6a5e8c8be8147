"""Splits K only for the tiles that would make a thin last wave.

With 170 tiles on 132 multiprocessors, the second wave takes as long as the first. So a strip of 40
tiles goes through split-K in three ranges, and one kernel runs the other 130 whole. That takes a
wave and a third. No block waits for another, and the sums keep their order.
"""

import functools
import math
from dataclasses import dataclass, replace

from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.grid import Grid, grid_for
from jax_cutlass._kernels.problem import AnyTensor, Partials, Problem, Tensor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.schedules.split_k import (
    LEAST_STEPS_IN_A_SPLIT,
    SplitK,
    splitting_tiling,
    without_empty_splits,
)
from jax_cutlass._kernels.tiling import Request, Tiling, changed
from jax_cutlass._kernels.work import Work

# With a shorter K, two more kernels cost more than a wave does.
_SHORTEST_K = 2048


class LastWave(Schedule):
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        is_asked = bool(shape.split_last_wave)
        is_open = shape.split_last_wave is shape.split_k is None and not shape.split_in_cluster
        is_open = is_open and problem.k >= _SHORTEST_K
        if not (problem.may_split_k and (is_asked or is_open)):
            return []
        whole = family.tiling_for(problem, shape, device)
        if strip := _strip(problem, whole, device):
            most = problem.k // whole.tile_k // LEAST_STEPS_IN_A_SPLIT
            slots = device.resident_clusters(math.prod(whole.cluster))
            # A strip of over half a wave may still fill two waves when split in three.
            filling = slots // strip.units if 2 * strip.units <= slots else 2 * slots // strip.units
            wanted = shape.split_k or max(1, min(filling, most))
            splits = without_empty_splits(problem.k, whole.tile_k, wanted)
            if splits > 1:
                return [changed(whole, split_k=splits, splits_last_wave=True)]
        return [whole] * is_asked

    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        return tiling.splits_last_wave

    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        strip, split, rest = _parts(problem, tiling, family, device)
        # The model takes its traffic from the problem, so this one leaves out the strip too.
        grid = rest.grid
        smaller = _corner(problem, grid.unit_rows * grid.height, grid.unit_columns * grid.width)
        whole = family.cycles(Work.of(smaller, rest.tiling, grid), device)
        return whole + SplitK().cycles(strip, split, family, device)

    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None:
        strip, split, rest = _parts(problem, tiling, family, device)
        recipe.add_gemm(rest, family.outline(rest, device), device)
        SplitK().add_launches(recipe, strip, split, family, device)


@dataclass(frozen=True)
class _Strip:
    """The first rows of units in each matrix, or else the first columns. The other count is 0."""

    rows: int
    columns: int
    units: int


def _strip(problem: Problem, tiling: Tiling, device: Device) -> _Strip | None:
    """The smallest strip without which the last wave is gone, if that is well under a wave."""
    # The two kinds of tile would write a reduction's partial results in different shapes.
    if any(isinstance(result, Partials) for result in problem.results):
        return None
    grid, slots = grid_for(problem, tiling), device.resident_clusters(math.prod(tiling.cluster))
    if not (excess := grid.units % slots):
        return None
    in_row, in_column = grid.units // grid.unit_rows, grid.units // grid.unit_columns
    rows, columns = divide_up(excess, in_row), divide_up(excess, in_column)
    strips = _Strip(rows, 0, rows * in_row), _Strip(0, columns, columns * in_column)
    strip = min(strips, key=lambda strip: strip.units)
    return strip if strip.units < grid.units and 3 * strip.units <= 2 * slots else None


def _parts(
    problem: Problem, tiling: Tiling, family: Family, device: Device
) -> tuple[Problem, Tiling, Work]:
    """The strip as a problem of its own, its tiling, and the work on the other tiles."""
    whole = changed(tiling, split_k=1, splits_last_wave=False)
    grid, strip = grid_for(problem, whole), _strip(problem, whole, device)
    assert strip
    first_row, first_column = strip.rows * grid.height, strip.columns * grid.width
    corner = _corner(problem, first_row or problem.m, first_column or problem.n)
    split = splitting_tiling(corner, changed(family.shape_of(whole), stages=None), family, device)
    members = {"first_row": first_row, "first_column": first_column}
    rest = replace(
        Work.of(problem, whole, _without(grid, strip)),
        scheduler=("gemm/offset_tiles", "OffsetTiles", members),
    )
    return corner, changed(split, split_k=tiling.split_k), rest


def _without(grid: Grid, strip: _Strip) -> Grid:
    rows, columns = grid.unit_rows - strip.rows, grid.unit_columns - strip.columns
    return replace(grid, unit_rows=rows, unit_columns=columns)


@functools.lru_cache(maxsize=256)
def _corner(problem: Problem, rows: int, columns: int) -> Problem:
    """The product's first rows and columns, in the same buffers and with the same strides."""
    m, n = min(rows, problem.m), min(columns, problem.n)

    def cut(tensor: AnyTensor) -> AnyTensor:
        return replace(tensor, rows=m, columns=n)

    return replace(
        problem,
        m=m,
        n=n,
        a=replace(problem.a, rows=m),
        b=tuple(replace(factor, rows=n) for factor in problem.b),
        operands=tuple(map(cut, problem.operands)),
        results=tuple(cut(result) for result in problem.results if isinstance(result, Tensor)),
    )
