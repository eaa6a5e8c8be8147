"""What a schedule hands to a family: the work of one kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.grid import Grid, grid_for
from jax_cutlass._kernels.parameter import Field
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.tiling import Tiling


@dataclass(frozen=True)
class Work:
    problem: Problem
    tiling: Tiling
    grid: Grid
    # What the cost model expects: the tiles in all, and the steps of K in each.
    tiles: int
    steps: float
    # If not 0, the outermost batch axis splits K into ranges of this length.
    split_length: int = 0
    # A C++ type that extends SchedulerParams: its header, its name and its further members.
    scheduler: tuple[str, str, Mapping[str, Field]] | None = None
    # The shared memory that it takes, after the kernel's own.
    scheduler_bytes: int = 0

    @classmethod
    def of(cls, problem: Problem, tiling: Tiling, grid: Grid | None = None) -> "Work":
        """One unit for each place in the grid, over its share of K."""
        grid = grid or grid_for(problem, tiling)
        steps = divide_up(divide_up(problem.k, tiling.tile_k), tiling.split_k)
        return cls(problem, tiling, grid, grid.units * math.prod(tiling.cluster), steps)

    @property
    def bytes(self) -> float:
        """Of every tensor, each counted once."""
        return self.problem.factor_bytes + self.problem.epilogue_bytes
