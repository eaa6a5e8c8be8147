"""How a tiling divides a problem into units: one tile for each block of a cluster."""

import functools
import math
from dataclasses import dataclass

from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.tiling import Tiling


@dataclass(frozen=True)
class Grid:
    # The rows and columns of the product that a unit covers.
    height: int
    width: int
    unit_rows: int
    unit_columns: int
    batch: tuple[int, ...]

    @property
    def units(self) -> int:
        return self.unit_rows * self.unit_columns * math.prod(self.batch)


def grid_for(problem: Problem, tiling: Tiling) -> Grid:
    rows, columns = tiling.cluster
    return grid_of_units(problem, tiling.tile_m * rows, tiling.tile_n * columns)


@functools.lru_cache(maxsize=1024)
def grid_of_units(problem: Problem, height: int, width: int) -> Grid:
    rows, batch = divide_up(problem.m, height), problem.batch
    if problem.grouped_axis == "m":
        # Each group can end in a partial unit, and the scheduler looks up a unit's group.
        rows, batch = min(problem.m, rows + batch[-1]), (*batch[:-1], 1)
    return Grid(height, width, rows, divide_up(problem.n, width), batch)
