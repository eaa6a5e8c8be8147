"""Lists the tilings that can run a problem, and picks the one that the cost model likes best."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass._kernels import cost, hopper, portable
from jax_cutlass._kernels.arithmetic import divide_up
from jax_cutlass._kernels.config import GemmConfig, Tiling, UnfitError, kernels_allowed
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor
from jax_cutlass._kernels.split import first_half, split_length

_INDEX_LIMIT = 2**31
_LEAST_STEPS_IN_A_SPLIT = 4


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    return ranked(problem, config, device)[0]


def ranked(problem: Problem, config: GemmConfig, device: Device) -> list[Tiling]:
    """Every tiling that agrees with the config, the most promising first."""
    if device.capability < 80:
        raise ValueError(
            f"jax_cutlass needs sm_80 or later, and {device.name} is {device.architecture}."
        )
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
    if not tilings:
        asked = ", ".join(f"{key}={value!r}" for key, value in vars(config).items() if value)
        raise ValueError(
            f"config=GemmConfig({asked}) cannot run this {problem.m}x{problem.n}x{problem.k} "
            f"product of {problem.a.dtype} and {problem.b[0].dtype}: "
            f"{'; '.join(dict.fromkeys(reasons.values()))}."
        )
    roomy = [tiling for tiling in tilings if _has_spare_registers(problem, tiling)] or tilings
    return sorted(roomy, key=lambda tiling: cost.seconds(problem, tiling, device))


def _tilings(problem: Problem, config: GemmConfig, device: Device) -> list[Tiling]:
    assert config.kernel
    if config.kernel == "hopper":
        hopper.check(problem, device)
        shapes, tiling_for = hopper.shapes(problem, config), hopper.tiling_for
    else:
        portable.check(problem, config.kernel)
        shapes, tiling_for = portable.shapes(config), portable.tiling_for
    # The first half of a split has the same epilogue, however many splits there are.
    halved = first_half(problem, 2)
    tilings, reasons = [], []
    for shape in shapes:
        try:
            _check_indices(problem, shape)
            if config.split_k in (None, 1):
                tilings.append(tiling_for(problem, shape, device))
            if config.split_k or _leaves_room(problem, shape, device):
                tiling = tiling_for(halved, shape, device)
                for splits in _splits(problem, tiling, config, device):
                    if splits > 1:
                        tilings.append(replace(tiling, split_k=splits))
                    elif config.split_k not in (None, 1):
                        tilings.append(tiling_for(problem, shape, device))
        except UnfitError as error:
            reasons.append(error)
    if not tilings:
        raise reasons[0]
    return tilings


def _tile_count(problem: Problem, tile_m: int, tile_n: int) -> int:
    return divide_up(problem.m, tile_m) * divide_up(problem.n, tile_n) * math.prod(problem.batch)


def _check_indices(problem: Problem, shape: GemmConfig) -> None:
    assert shape.tile_m and shape.tile_n
    rows, columns = shape.cluster or (1, 1)
    for size, tile in [(problem.m, shape.tile_m * rows), (problem.n, shape.tile_n * columns)]:
        if divide_up(size, tile) * tile > _INDEX_LIMIT:
            raise UnfitError("its last tile would reach beyond index 2^31")
    if _tile_count(problem, shape.tile_m, shape.tile_n) * (shape.split_k or 1) >= _INDEX_LIMIT:
        raise UnfitError("it would have 2^31 tiles or more")


def _leaves_room(problem: Problem, shape: GemmConfig, device: Device) -> bool:
    assert shape.tile_m and shape.tile_n
    return _tile_count(problem, shape.tile_m, shape.tile_n) < 2 * device.multiprocessors


def _splits(problem: Problem, tiling: Tiling, config: GemmConfig, device: Device) -> Iterator[int]:
    """Split counts that fill whole waves, each reduced until no split is empty."""
    if config.split_k:
        wanted = {config.split_k}
    else:
        tiles = _tile_count(problem, tiling.tile_m, tiling.tile_n)
        most = problem.k // (_LEAST_STEPS_IN_A_SPLIT * tiling.tile_k)
        wanted = {min(most, waves * device.multiprocessors // tiles) for waves in (1, 2, 3, 4)}
    for splits in sorted(wanted - {0}):
        yield divide_up(problem.k, split_length(problem.k, tiling.tile_k, splits))


def _has_spare_registers(problem: Problem, tiling: Tiling) -> bool:
    """Whether the accumulators leave the epilogue enough registers, and its code stays small."""
    family = hopper if tiling.kernel == "hopper" else portable
    accumulators = family.accumulator_registers(problem, tiling.share)
    if tiling.kernel != "hopper":
        unaligned = any(map(portable.goes_through_registers, (problem.a, problem.b[0])))
        fetched = (tiling.tile_m + problem.products * tiling.tile_n) * tiling.tile_k
        if unaligned and accumulators + 2 * fetched // portable.threads(tiling) > 160:
            return False
    if tiling.split_k > 1:
        return True
    matrices = sum(
        not isinstance(t, Tensor) or t.is_dense for t in (*problem.operands, *problem.results)
    )
    needed = 12 + 6 * matrices + 5 * len(problem.operands) + min(problem.epilogue_weight, 64)
    elements = tiling.share.rows * tiling.share.columns // 32
    return accumulators + needed <= 232 and elements * problem.epilogue_weight <= 6000
