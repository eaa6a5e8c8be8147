"""Split-K in one kernel, for the few small tiles of decoding.

Each block of a cluster takes one range of K of the same tile. They add their sums through each
other's shared memory, always in the same order.
"""

import functools
import math
from dataclasses import replace

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import LINE_BYTES
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.grid import grid_of_units
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.schedules.split_k import split_length, without_empty_splits
from jax_cutlass._kernels.tiling import CLUSTER_SIZES, Request, Tiling, UnfitError, changed
from jax_cutlass._kernels.work import Work

_SHORTEST_RANGE = 256
# What SummingEpilogue keeps after each inbox for its barrier.
_BARRIER_BYTES = 128


class ClusterSplit(Schedule):
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        is_asked = bool(shape.split_in_cluster)
        is_open = shape.split_in_cluster is shape.split_k is None and not shape.split_last_wave
        if not (is_asked or is_open):
            return []
        if not (problem.may_split_k and family.has_clusters and shape.cluster == (1, 1)):
            if not is_asked:
                return []
            raise UnfitError(
                "split_in_cluster needs the hopper or the mixed kernel, a cluster of (1, 1), and "
                "a product without groups"
            )
        if shape.split_k and shape.split_k > CLUSTER_SIZES[-1]:
            raise UnfitError(f"a cluster splits K in at most {CLUSTER_SIZES[-1]} ranges")
        for splits in [shape.split_k] if shape.split_k else _filling(problem, shape, device):
            if tiling := _split(problem, shape, splits, family, device):
                return [tiling]
        return [family.tiling_for(problem, shape, device)] if is_asked else []

    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        return tiling.splits_in_cluster

    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        work, splits = Work.of(problem, tiling), tiling.split_k
        grid = replace(work.grid, batch=(splits, *work.grid.batch))
        waves = divide_up(work.tiles, device.resident_clusters(splits))
        tiles = max(grid.units, (waves - 1) * device.multiprocessors + 1)
        costs = device.profile.hopper
        product = family.cycles(replace(work, grid=grid, tiles=tiles), device)
        line_bits = min(tiling.tile_m, problem.m) * bits(problem.a.dtype)
        line_bits += problem.products * tiling.tile_n * bits(problem.b[0].dtype)
        loading = costs.unshared_line * waves * problem.k / splits * line_bits / (8 * LINE_BYTES)
        received = (splits - 1) * _warp_bytes(problem, family.shape_of(tiling))
        adding = costs.cluster_launch + costs.cluster_sum + costs.cluster_sum_byte * received
        return max(product, costs.launch + loading) + adding

    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None:
        splits, warps = tiling.split_k, math.prod(tiling.warps)
        work = replace(
            Work.of(problem, tiling),
            split_length=split_length(problem.k, tiling.tile_k, splits),
            scheduler=("gemm/tile_scheduler", f"SplitInCluster<{splits}>", {}),
        )
        outline = family.outline(work, device)
        inboxes = _inbox_bytes(problem, family.shape_of(tiling), splits)
        outline = replace(
            outline,
            headers=(*outline.headers, "epilogue/summing_epilogue"),
            epilogue=f"SummingEpilogue<{{}}, Mainloop::Accumulators, {warps}, {splits}>",
            blocks=work.grid.units * splits,
            shared_bytes=outline.shared_bytes + inboxes,
            claims_units=False,
        )
        recipe.add_gemm(work, outline, device)


def _filling(problem: Problem, shape: Request, device: Device) -> list[int]:
    """The counts of splits with which all tiles still run at once, the greatest first."""
    assert shape.tile_m and shape.tile_n
    units = grid_of_units(problem, shape.tile_m, shape.tile_n).units
    most = problem.k // _SHORTEST_RANGE
    return [
        size
        for size in CLUSTER_SIZES[::-1]
        if size <= most and units <= device.resident_clusters(size)
    ]


def _split(
    problem: Problem, shape: Request, splits: int, family: Family, device: Device
) -> Tiling | None:
    """A short K makes fewer splits, and None stands for just one."""
    if splits == 1:
        return None
    room = _without_shared(device, _inbox_bytes(problem, shape, splits))
    tiling = family.tiling_for(problem, shape, room)
    if (fewer := without_empty_splits(problem.k, tiling.tile_k, splits)) < splits:
        return _split(problem, shape, fewer, family, device)
    return changed(tiling, split_k=splits, splits_in_cluster=True)


def _warps(shape: Request) -> int:
    return 8 if shape.schedule == "cooperative" else 4


def _warp_bytes(problem: Problem, shape: Request) -> int:
    assert shape.tile_m and shape.tile_n
    return 4 * shape.tile_m * shape.tile_n * problem.products // _warps(shape)


def _inbox_bytes(problem: Problem, shape: Request, splits: int) -> int:
    one = (splits - 1) * _warp_bytes(problem, shape) + _BARRIER_BYTES
    return divide_up(_warps(shape), splits) * one


@functools.lru_cache(maxsize=256)
def _without_shared(device: Device, size: int) -> Device:
    return replace(device, shared_bytes=device.shared_bytes - size)
