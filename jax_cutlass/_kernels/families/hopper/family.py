"""The `hopper` family behind the common interface."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.factors import factor_type
from jax_cutlass._kernels.families.hopper import (
    copies,
    cost,
    scales,
    shortlist,
    tilings,
    tma,
    wgmma,
)
from jax_cutlass._kernels.families.hopper.claims import claims_units
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError
from jax_cutlass._kernels.work import Work

_LONGEST_SWAPPED = 4096


class Hopper(Family):
    name = "hopper"
    has_clusters = True
    sums_terms = True
    picks_rows = True
    quantizes_results = True

    def accepts(self, request: Request) -> bool:
        return True

    def may_gain_by_swapping(self, problem: Problem) -> bool:
        # The steps of tile_m are coarse only beside a short M. Scales cost less along it.
        return problem.m <= _LONGEST_SWAPPED or problem.b[0].scales is not None

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        _check(_as_multiplied(problem), device)
        return shortlist.shapes(_as_multiplied(problem), request, device)

    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        return tilings.tiling_for(_as_multiplied(problem), shape, device)

    def cycles(self, work: Work, device: Device) -> float:
        if (problem := _as_multiplied(work.problem)) is not work.problem:
            work = replace(work, problem=problem)
        return cost.cycles(work, device, work.bytes / device.memory_bytes_per_cycle)

    def outline(self, work: Work, device: Device) -> Outline:
        problem, tiling = work.problem, work.tiling
        rows, columns = tiling.cluster
        boxes = [
            tma.box(problem.a, tiling, tma.loaded_rows(problem, tiling.tile_m, columns), columns)
        ]
        boxes += [tma.box(b, tiling, (1 + b.alternates) * tiling.loaded_n, rows) for b in problem.b]
        instruction = wgmma.instruction_for(
            problem.a, problem.b[0], wgmma.width(problem, tiling.tile_n)
        )
        blocks = cost.blocks(work, device)
        outline = Outline(
            headers=("gemm/hopper_kernel", "gemm/hopper_mainloop"),
            mainloop=_mainloop_type(problem, tiling),
            kernel="HopperKernel",
            blocks=blocks,
            threads=tilings.THREADS,
            shared_bytes=tilings.shared_bytes(problem, tiling),
            boxes=tuple(boxes),
            printed_headers=((wgmma.HEADER_NAME, wgmma.print_header(instruction)),),
            claims_units=claims_units(work, blocks, device),
        )
        if not (deferred := tilings.deferred_slices(problem, tiling)):
            return outline
        return replace(
            outline,
            headers=(*outline.headers, "epilogue/deferring_epilogue"),
            epilogue=f"DeferringEpilogue<{{}}, {deferred}, {len(problem.batch)}>",
        )

    def copy_factors(self, problem: Problem, recipe: Recipe) -> Problem:
        problem, copy = scales.with_groups_trimmed(problem), copies.readable_by_tma
        if scales.needs_dequantizing(problem):
            problem, copy = scales.with_widening_as_scales(problem), copies.dequantized
        (a, *b), *later_terms = (
            tuple(copy(factor, problem.batch, recipe) for factor in term)
            for term in (problem.factors, *problem.later_terms)
        )
        return replace(problem, a=a, b=tuple(b), later_terms=tuple(later_terms))

    def copying_cycles(self, problem: Problem, device: Device) -> float:
        problem = scales.with_groups_trimmed(problem)
        factors = scales.with_widening_as_scales(problem).factors
        if not scales.needs_dequantizing(problem):
            factors = tuple(map(Factor.of, problem.factors)) if problem.has_scales else factors
        return copies.copying_cycles(factors, problem.batch, device)


def _as_multiplied(problem: Problem) -> Problem:
    """With dequantised copies in the place of factors that wgmma cannot take as they are stored."""
    problem = scales.with_groups_trimmed(problem) if problem.groups else problem
    return _with_copies(problem) if scales.needs_dequantizing(problem) else problem


@functools.lru_cache(maxsize=256)
def _with_copies(problem: Problem) -> Problem:
    a, *b = (
        copies.as_written_out(factor, problem.batch) if factor.scales else factor
        for factor in scales.with_widening_as_scales(problem).factors
    )
    return replace(problem, a=a, b=tuple(b))


def _check(problem: Problem, device: Device) -> None:
    if not device.has_wgmma:
        raise UnfitError(f"the hopper kernel needs sm_90, and the target is {device.architecture}")
    if problem.a.dtype == FLOAT64 or (problem.a.dtype == FLOAT32 and not problem.allows_tf32):
        raise UnfitError("wgmma has neither float64 nor true float32; the simt kernel has both")
    has_planes = not any(x.rows_contiguous or tma.needs_transposing(x) for x in problem.factors)
    if problem.grouped_axis == "k" and not (has_planes or problem.trims_groups):
        raise UnfitError(
            "the hopper kernel sums over groups only of the rows of 16-bit matrices, or of the "
            "columns of fp8 ones"
        )


def _mainloop_type(problem: Problem, tiling: Tiling) -> str:
    a, b = (
        factor_type(factor, step, wgmma.element_name(factor.dtype))
        for factor, step in zip(problem.factors, scales.steps(problem, tiling), strict=False)
    )
    a = f"Trimmed<{a}>" if problem.trims_groups else a
    return (
        f"HopperMainloop<{a}, {b}, {problem.products}, "
        f"GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>, {tiling.warps[0] // 4}, "
        f"Shape<{tiling.cluster[0]}, {tiling.cluster[1]}>, {tiling.stages}, "
        f"{tma.loaded_rows(problem, tiling.tile_m, tiling.cluster[1])}, {tiling.loaded_n}>"
    )
