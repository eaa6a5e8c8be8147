"""Lists the tilings that can run a problem, and picks the one that the cost model likes best."""

import functools
import math

from jax_cutlass._kernels.config import GemmConfig, InheritedConfig
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families import FAMILIES, families_for
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.planning import estimated_seconds
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.schedules import SCHEDULES, schedule_of
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError

_INDEX_LIMIT = 2**31


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    return ranked(problem, config, device)[0]


def ranked(problem: Problem, config: GemmConfig, device: Device) -> list[Tiling]:
    """Every tiling that agrees with the config, the most promising first."""
    tilings: list[Tiling] = []
    reasons: list[str] = []
    for family in families_for(config):
        if family.is_last_resort and tilings:
            break
        try:
            tilings += _tilings(problem, Request(**vars(config)), family, device)
        except UnfitError as error:
            reasons.append(str(error))
    if not tilings and isinstance(config, InheritedConfig):
        return ranked(problem, GemmConfig(), device)
    if not tilings:
        asked = ", ".join(f"{key}={value!r}" for key, value in vars(config).items() if value)
        raise ValueError(
            f"config=GemmConfig({asked}) cannot run this {problem.m}x{problem.n}x{problem.k} "
            f"product of {problem.a.dtype} and {problem.b[0].dtype}: "
            f"{'; '.join(dict.fromkeys(reasons))}."
        )
    roomy = [
        tiling for tiling in tilings if _has_spare_registers(problem, tiling, device)
    ] or tilings
    return sorted(roomy, key=lambda tiling: estimated_seconds(problem, tiling, device))


def _tilings(problem: Problem, request: Request, family: Family, device: Device) -> list[Tiling]:
    """Raises the first UnfitError that it met, if the family has none."""
    tilings, reasons = [], []
    for shape in family.shapes(problem, request, device):
        for schedule in SCHEDULES:
            try:
                found = schedule.tilings(problem, shape, family, device)
                tilings += [_checked(problem, tiling) for tiling in found]
            except UnfitError as error:
                reasons.append(error)
    if not tilings:
        raise reasons[0]
    return tilings


def _has_spare_registers(problem: Problem, tiling: Tiling, device: Device) -> bool:
    if FAMILIES[tiling.kernel].spills(problem, tiling, device):
        return False
    return schedule_of(problem, tiling).leaves_room_for_epilogue(problem, tiling)


def _checked(problem: Problem, tiling: Tiling) -> Tiling:
    grid = grid_for(problem, tiling)
    if max(grid.unit_rows * grid.height, grid.unit_columns * grid.width) > _INDEX_LIMIT:
        raise UnfitError("its last tile would reach beyond index 2^31")
    if grid.units * math.prod(tiling.cluster) * tiling.split_k >= _INDEX_LIMIT:
        raise UnfitError("it would have 2^31 tiles or more")
    return tiling
