"""Split-K, for products with too few tiles to fill the GPU.

One kernel multiplies each range of K and stores its partial sums in a workspace. A second adds
those up, always in the same order, and runs the epilogue.
"""

import functools
import math
from dataclasses import replace

from jax_cutlass._base.dtypes import CPP_NAMES
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._epilogue.program import casts
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.families.multistage import epilogue_shared_bytes, portable_outline
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import Factor, Problem, Tensor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling, WarpTile, changed
from jax_cutlass._kernels.work import Work

LEAST_STEPS_IN_A_SPLIT = 4


class SplitK(Schedule):
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        if not problem.may_split_k or shape.split_k == 1 or shape.splits_otherwise:
            return []
        if shape.split_k is None and not _leaves_multiprocessors_idle(problem, shape, device):
            return []
        first = splitting_tiling(problem, shape, family, device)
        counts = _split_counts(problem, first, shape.split_k, device)
        if shape.split_k and counts == {1}:
            # K is too short for the split that was asked for.
            return [family.tiling_for(problem, shape, device)]
        return [changed(first, split_k=count) for count in sorted(counts - {1})]

    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        return tiling.split_k > 1 and not (tiling.splits_last_wave or tiling.splits_in_cluster)

    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        costs = device.profile.memory
        partials = tiling.split_k * problem.products * problem.accumulator.itemsize
        elements = math.prod(problem.batch) * problem.m * problem.n
        traffic = elements * partials / costs.partials_efficiency + problem.epilogue_bytes
        adding = costs.small_launch + traffic / device.memory_bytes_per_cycle
        return adding + family.cycles(Work.of(_first_half(problem, tiling.split_k), tiling), device)

    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None:
        splits = tiling.split_k
        partial = _partial_products(problem, splits, 0)[0]
        size = math.prod(problem.batch) * problem.m * partial.row_stride * partial.dtype.itemsize
        workspace, *_ = [recipe.allocate(size) for _ in problem.b]
        first = replace(
            Work.of(_first_half(problem, splits, workspace), tiling),
            split_length=split_length(problem.k, tiling.tile_k, splits),
        )
        recipe.add_gemm(first, family.outline(first, device), device)
        recipe.add_gemm(*_second_half(problem, splits, workspace), device)

    def leaves_room_for_epilogue(self, problem: Problem, tiling: Tiling) -> bool:
        return True


def splitting_tiling(problem: Problem, shape: Request, family: Family, device: Device) -> Tiling:
    """The first kernel's tiling, which is the same however many splits there are."""
    return family.tiling_for(_first_half(problem, 2), shape, device)


def without_empty_splits(k: int, tile_k: int, splits: int) -> int:
    return divide_up(k, split_length(k, tile_k, splits))


def _leaves_multiprocessors_idle(problem: Problem, shape: Request, device: Device) -> bool:
    assert shape.tile_m and shape.tile_n
    tiles = divide_up(problem.m, shape.tile_m) * divide_up(problem.n, shape.tile_n)
    return tiles * math.prod(problem.batch) < 2 * device.multiprocessors


def _split_counts(problem: Problem, tiling: Tiling, asked: int | None, device: Device) -> set[int]:
    """The count that was asked for, or those that fill whole waves. No split is left empty."""
    if asked:
        wanted = {asked}
    else:
        units = grid_for(problem, tiling).units
        slots = device.resident_clusters(math.prod(tiling.cluster))
        most = problem.k // (LEAST_STEPS_IN_A_SPLIT * tiling.tile_k)
        wanted = {min(most, waves * slots // units) for waves in (1, 2, 3)}
    return {without_empty_splits(problem.k, tiling.tile_k, splits) for splits in wanted - {0}}


def split_length(k: int, tile_k: int, splits: int) -> int:
    return divide_up(divide_up(k, tile_k), splits) * tile_k


def _partial_products(problem: Problem, splits: int, first_buffer: int) -> tuple[Tensor, ...]:
    """Each product's workspace, which is [batch..., M, splits, N padded to whole vectors]."""
    pitch = splits * round_up(problem.n, 4)
    batch_strides = tuple(
        math.prod(problem.batch[axis + 1 :]) * problem.m * pitch
        for axis in range(len(problem.batch))
    )
    return tuple(
        Tensor(buffer, problem.accumulator, problem.m, problem.n, pitch, 1, batch_strides)
        for buffer in range(first_buffer, first_buffer + problem.products)
    )


@functools.lru_cache(maxsize=256)
def _first_half(problem: Problem, splits: int, first_buffer: int = 0) -> Problem:
    """The splits become the outermost batch axis."""

    def per_split(tensor: Tensor) -> Tensor:
        return replace(tensor, batch_strides=(tensor.row_stride // splits, *tensor.batch_strides))

    shared = Factor.shared_by_outer_batch
    partials = _partial_products(problem, splits, first_buffer)
    return replace(
        problem,
        batch=(splits, *problem.batch),
        a=shared(problem.a),
        b=tuple(map(shared, problem.b)),
        later_terms=tuple(tuple(map(shared, own)) for own in problem.later_terms),
        operands=(),
        results=tuple(map(per_split, partials)),
        program=casts(problem.accumulator, [problem.accumulator] * problem.products),
    )


def _second_half(problem: Problem, splits: int, first_buffer: int) -> tuple[Work, Outline]:
    """Its Bs are the workspaces and its K the splits. Tiles are small, as each has many loads."""
    partials = tuple(map(Factor.of, _partial_products(problem, splits, first_buffer)))
    in_flight = min(splits, 64 // problem.accumulator.itemsize // problem.products)
    warps = 1 if problem.m * problem.n * math.prod(problem.batch) <= 1 << 18 else 4
    tiling = Tiling("sum", 16, 16 * warps, in_flight, 0, WarpTile(16, 16), 16)
    unread = Factor.of(replace(problem.a, dtype=problem.a.nominal_dtype))
    work = Work.of(replace(problem, k=splits, a=unread, b=partials, later_terms=()), tiling)
    mainloop = (
        f"PartialSumMainloop<{CPP_NAMES[problem.accumulator]}, {problem.products}, "
        f"GemmShape<16, {tiling.tile_n}, {in_flight}>, {warps}>"
    )
    return work, portable_outline(
        work, "partial_sum", mainloop, epilogue_shared_bytes(problem, tiling)
    )
