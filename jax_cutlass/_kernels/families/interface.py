"""What the rest of the package needs from a main loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling
from jax_cutlass._kernels.work import Work


class Family(ABC):
    """All the kernels that are built around one main loop."""

    # As `GemmConfig.kernel` spells it.
    name: ClassVar[str]
    # Whether to consider it only if no earlier family can run the problem.
    is_last_resort: ClassVar[bool] = False
    # Whether its blocks can form clusters.
    has_clusters: ClassVar[bool] = False
    # Whether its K can run on through a problem's later terms.
    sums_terms: ClassVar[bool] = False
    # Whether it can load a gathered factor, and alternating ones.
    picks_rows: ClassVar[bool] = False
    # Whether its warps can hold whole blocks of a quantised result.
    quantizes_results: ClassVar[bool] = False

    @property
    def refusal(self) -> str:
        """The error for a config that names it, and that it does not accept."""
        return f"GemmConfig's schedule and cluster are for the hopper kernel, not {self.name!r}."

    def accepts(self, request: Request) -> bool:
        """Whether it has the features that the request asks for, whatever the problem."""
        return request.schedule is None and request.cluster in (None, (1, 1))

    def can_run(self, problem: Problem) -> bool:
        """Whether it has the features that only `fuse` asks for."""
        return (
            (self.sums_terms or not problem.later_terms)
            and (self.picks_rows or not problem.picks_rows)
            and (self.quantizes_results or not problem.quantizes_results)
        )

    def may_gain_by_swapping(self, problem: Problem) -> bool:
        """Whether the transposed product is worth a look too."""
        return False

    @abstractmethod
    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        """The request, with its tile filled in in every way that is worth a look.

        The heuristic looks only at the first few dozen that fit, so the most promising come first.
        Raises UnfitError if no kernel of the family can run the problem.
        """

    @abstractmethod
    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        """Makes the remaining choices for one of `shapes`. Raises UnfitError if it cannot."""

    def shape_of(self, tiling: Tiling) -> Request:
        """The shape for which `tiling_for` gives this tiling."""
        return Request(
            kernel=self.name,
            tile_m=tiling.tile_m,
            tile_n=tiling.tile_n,
            stages=tiling.stages,
            cluster=tiling.cluster,
            schedule=tiling.warp_schedule,
        )

    def spills(self, problem: Problem, tiling: Tiling, device: Device) -> bool:
        """Whether the main loop would run out of registers, which makes it slow."""
        return False

    def least_cycles(self, problem: Problem, device: Device) -> float:
        """A bound that none of its estimates for the problem is below, under any schedule."""
        return 0.0

    @abstractmethod
    def cycles(self, work: Work, device: Device) -> float:
        """The cost model's estimate for one kernel."""

    @abstractmethod
    def outline(self, work: Work, device: Device) -> Outline: ...

    def copy_factors(self, problem: Problem, recipe: Recipe) -> Problem:
        """Adds copies of any factors that it cannot read as they lie, and reads those instead."""
        return problem

    def copying_cycles(self, problem: Problem, device: Device) -> float:
        return 0.0
