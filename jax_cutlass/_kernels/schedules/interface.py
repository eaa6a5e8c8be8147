"""What the rest of the package needs from a schedule."""

from abc import ABC, abstractmethod

from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import epilogue_fits
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.tiling import Request, Tiling


class Schedule(ABC):
    """A way to deal a problem's tiles out to kernels. Each works with every family."""

    @abstractmethod
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        """Its candidates for one of the family's shapes, if it has any. May raise UnfitError."""

    @abstractmethod
    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        """Whether it is the one that runs this tiling."""

    @abstractmethod
    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        """The cost model's estimate for all of its kernels."""

    @abstractmethod
    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None: ...

    def leaves_room_for_epilogue(self, problem: Problem, tiling: Tiling) -> bool:
        """Whether the kernel that runs the epilogue has the registers for it."""
        return epilogue_fits(problem, tiling)
