"""Lists the tilings that can run a problem, and picks the one that the cost model likes best."""

import functools
import math
from dataclasses import replace

from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels import cost, hopper, portable, ports
from jax_cutlass._kernels.config import (
    GemmConfig,
    InheritedConfig,
    Tiling,
    UnfitError,
    kernels_allowed,
)
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import Partials, Problem
from jax_cutlass._kernels.split import first_half, split_length

_INDEX_LIMIT = 2**31
_LEAST_STEPS_IN_A_SPLIT = 4


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    return ranked(problem, config, device)[0]


def ranked(problem: Problem, config: GemmConfig, device: Device) -> list[Tiling]:
    """Every tiling that agrees with the config, the most promising first."""
    tilings: list[Tiling] = []
    reasons: dict[str, str] = {}
    for kernel in kernels_allowed(config):
        # Tensor cores win wherever they apply.
        if kernel == "simt" and tilings:
            break
        try:
            tilings += _tilings(problem, replace(config, kernel=kernel), device)
        except UnfitError as error:
            reasons[kernel] = str(error)
    if not tilings and isinstance(config, InheritedConfig):
        return ranked(problem, GemmConfig(), device)
    if not tilings:
        asked = ", ".join(f"{key}={value!r}" for key, value in vars(config).items() if value)
        raise ValueError(
            f"config=GemmConfig({asked}) cannot run this {problem.m}x{problem.n}x{problem.k} "
            f"product of {problem.a.dtype} and {problem.b[0].dtype}: "
            f"{'; '.join(dict.fromkeys(reasons.values()))}."
        )
    roomy = [
        tiling for tiling in tilings if _has_spare_registers(problem, tiling, device)
    ] or tilings
    return sorted(roomy, key=lambda tiling: cost.seconds(problem, tiling, device))


def _tilings(problem: Problem, config: GemmConfig, device: Device) -> list[Tiling]:
    assert config.kernel
    if config.kernel == "hopper":
        hopper.check(problem, device)
        shapes, tiling_for = hopper.shapes(config), hopper.tiling_for
    else:
        portable.check(problem, config.kernel)
        shapes, tiling_for = portable.shapes(config), portable.tiling_for
    if problem.groups and config.split_k not in (None, 1):
        raise UnfitError("a grouped product does not split K")
    # The first half of a split has the same epilogue, however many splits there are.
    halved = first_half(problem, 2)
    tilings, reasons = [], []
    for shape in shapes:
        try:
            splits = {1}
            if config.split_k != 1 and _may_split(problem, shape, device):
                half = tiling_for(halved, shape, device)
                splits = _splits(problem, half, config, device)
                tilings += [
                    _checked(problem, replace(half, split_k=s)) for s in sorted(splits - {1})
                ]
            if 1 in splits:
                tilings.append(_checked(problem, tiling_for(problem, shape, device)))
        except UnfitError as error:
            reasons.append(error)
    if not tilings:
        raise reasons[0]
    return tilings


def _checked(problem: Problem, tiling: Tiling) -> Tiling:
    grid = grid_for(problem, tiling)
    if max(grid.unit_rows * grid.height, grid.unit_columns * grid.width) > _INDEX_LIMIT:
        raise UnfitError("its last tile would reach beyond index 2^31")
    if grid.units * math.prod(tiling.cluster) * tiling.split_k >= _INDEX_LIMIT:
        raise UnfitError("it would have 2^31 tiles or more")
    return tiling


def _may_split(problem: Problem, shape: GemmConfig, device: Device) -> bool:
    """Unless asked, only where the tiles leave multiprocessors idle."""
    assert shape.tile_m and shape.tile_n
    tiles = divide_up(problem.m, shape.tile_m) * divide_up(problem.n, shape.tile_n)
    leaves_room = tiles * math.prod(problem.batch) < 2 * device.multiprocessors
    return not problem.groups and (shape.split_k is not None or leaves_room)


def _splits(problem: Problem, tiling: Tiling, config: GemmConfig, device: Device) -> set[int]:
    """DeviceSplit counts that fill whole waves, each reduced until no split is empty."""
    if config.split_k:
        wanted = {config.split_k}
    else:
        blocks = grid_for(problem, tiling).units * math.prod(tiling.cluster)
        most = problem.k // (_LEAST_STEPS_IN_A_SPLIT * tiling.tile_k)
        wanted = {1, *(min(most, waves * device.multiprocessors // blocks) for waves in (1, 2, 3))}
    lengths = (split_length(problem.k, tiling.tile_k, splits) for splits in wanted - {0})
    return {divide_up(problem.k, length) for length in lengths}


def _has_spare_registers(problem: Problem, tiling: Tiling, device: Device) -> bool:
    """Whether the accumulators leave the epilogue enough registers, and its code stays small."""
    # This leaves out the second set that fp8 needs on Hopper, which is free by then.
    accumulators = problem.accumulator_registers(tiling.share)
    if tiling.kernel != "hopper":
        if accumulators > portable.accumulators_without_spills(problem, tiling.kernel, device):
            return False
        unaligned = any(map(portable.goes_through_registers, (problem.a, problem.b[0])))
        fetched = (tiling.tile_m + problem.products * tiling.tile_n) * tiling.tile_k
        if unaligned and accumulators + 2 * fetched // portable.threads(tiling) > 160:
            return False
    if tiling.split_k > 1:
        return True
    for_ports = 5 * len(problem.operands) + 4 * len(problem.results)
    for tensor in (*problem.operands, *problem.results):
        if isinstance(tensor, Partials):
            for_ports += 14
        elif tensor.is_dense:
            # Each narrow access has an address and a predicate of its own.
            for_ports += 6 if tensor.is_aligned else 30
    if problem.products == 2:
        # Each element of a pair frees two accumulators, which leaves more room for its results.
        for_ports -= 3 * len(problem.results)
    elif ports.stores_by_tma(problem, tiling):
        for_ports -= 2 * sum(map(ports.suits_tma, problem.results))
    needed = 8 + for_ports + min(int(problem.epilogue_weight), 64)
    elements = tiling.share.rows * tiling.share.columns // 32
    return accumulators + needed <= 232 and elements * problem.epilogue_weight <= 6000
