"""The `hopper` family behind the common interface."""

from collections.abc import Iterable
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.hopper import cost, shortlist, tilings, tma, wgmma
from jax_cutlass._kernels.families.hopper.copies import readable_by_tma
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError
from jax_cutlass._kernels.work import Work

_THREADS = 384
_LONGEST_SWAPPED = 4096


class Hopper(Family):
    name = "hopper"
    sums_terms = True

    def accepts(self, request: Request) -> bool:
        return True

    def may_gain_by_swapping(self, problem: Problem) -> bool:
        # The steps of tile_m are coarse only beside a short M.
        return problem.m <= _LONGEST_SWAPPED

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        _check(problem, device)
        return shortlist.shapes(problem, request, device)

    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        return tilings.tiling_for(problem, shape, device)

    def cycles(self, work: Work, device: Device) -> float:
        return cost.cycles(work, device, work.bytes / device.memory_bytes_per_cycle)

    def outline(self, work: Work, device: Device) -> Outline:
        problem, tiling = work.problem, work.tiling
        rows, columns = tiling.cluster
        boxes = [tma.box(problem.a, tiling, tma.loaded_rows(problem, tiling), columns)]
        boxes += [tma.box(b, tiling, tiling.loaded_n, rows) for b in problem.b]
        instruction = wgmma.print_header(problem.a, problem.b[0], problem.products * tiling.tile_n)
        outline = Outline(
            headers=("gemm/hopper_kernel",),
            mainloop=_mainloop_type(problem, tiling),
            kernel="HopperKernel",
            blocks=cost.blocks(work, device),
            threads=_THREADS,
            shared_bytes=tilings.shared_bytes(problem, tiling),
            boxes=tuple(boxes),
            printed_headers=((wgmma.HEADER_NAME, instruction),),
        )
        if not (deferred := tilings.deferred_slices(problem, tiling)):
            return outline
        return replace(
            outline,
            headers=(*outline.headers, "epilogue/deferring_epilogue"),
            epilogue=f"DeferringEpilogue<{{}}, {deferred}, {len(problem.batch)}>",
        )

    def copy_factors(self, problem: Problem, recipe: Recipe) -> Problem:
        (a, *b), *further = (
            tuple(readable_by_tma(factor, problem.batch, recipe) for factor in term)
            for term in (problem.factors, *problem.further)
        )
        return replace(problem, a=a, b=tuple(b), further=tuple(further))

    def copying_cycles(self, problem: Problem, device: Device) -> float:
        sizes = [
            factor.bytes(problem.batch) for factor in problem.factors if tma.needs_copy(factor)
        ]
        launch, rate = device.profile.memory.small_launch, device.memory_bytes_per_cycle
        return sum(launch + 2 * size / rate for size in sizes)


def _check(problem: Problem, device: Device) -> None:
    if not device.has_wgmma:
        raise UnfitError(f"the hopper kernel needs sm_90, and the target is {device.architecture}")
    if problem.a.dtype == FLOAT64 or (problem.a.dtype == FLOAT32 and not problem.allows_tf32):
        raise UnfitError("wgmma has neither float64 nor true float32; the simt kernel has both")
    if problem.widens:
        raise UnfitError("the hopper kernel does not convert operands; the warp kernel does")
    if problem.grouped_axis == "k" and any(
        tensor.rows_contiguous or tma.needs_transposing(tensor) for tensor in problem.factors
    ):
        raise UnfitError("the hopper kernel sums over groups only of the rows of 16-bit matrices")


def _mainloop_type(problem: Problem, tiling: Tiling) -> str:
    a, b = (
        f"Factor<{wgmma.element_name(tensor)}, {ports.layout_name(tensor)}>"
        for tensor in (problem.a, problem.b[0])
    )
    return (
        f"HopperMainloop<{a}, {b}, {problem.products}, "
        f"GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>, {tiling.warps[0] // 4}, "
        f"Shape<{tiling.cluster[0]}, {tiling.cluster[1]}>, {tiling.stages}, "
        f"{tma.loaded_rows(problem, tiling)}, {tiling.loaded_n}>"
    )
