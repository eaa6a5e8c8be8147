"""The ways to deal out tiles. To add one, write a `Schedule` and list it here."""

from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.schedules.cluster_split import ClusterSplit
from jax_cutlass._kernels.schedules.groups import Grouped
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.schedules.last_wave import LastWave
from jax_cutlass._kernels.schedules.split_k import SplitK
from jax_cutlass._kernels.schedules.whole_tiles import WholeTiles
from jax_cutlass._kernels.tiling import Tiling

SCHEDULES: tuple[Schedule, ...] = (SplitK(), WholeTiles(), LastWave(), ClusterSplit(), Grouped())


def schedule_of(problem: Problem, tiling: Tiling) -> Schedule:
    return next(schedule for schedule in SCHEDULES if schedule.owns(problem, tiling))
