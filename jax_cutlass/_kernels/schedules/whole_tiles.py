"""The usual schedule: one kernel, in which a block sums over all of K for each of its tiles."""

from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.tiling import Request, Tiling
from jax_cutlass._kernels.work import Work


class WholeTiles(Schedule):
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        if problem.groups or shape.split_k not in (None, 1) or shape.splits_otherwise:
            return []
        return [family.tiling_for(problem, shape, device)]

    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        return not problem.groups and tiling.split_k == 1

    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        return family.cycles(Work.of(problem, tiling), device)

    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None:
        work = Work.of(problem, tiling)
        recipe.add_gemm(work, family.outline(work, device), device)
