"""The `mixed` family: wgmma on a 16-bit A, and on a narrow B that is dequantised in registers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jax_cutlass._base.dtypes import E2M1, FLOAT8S, FLOAT16, HALVES, SCALED, bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import epilogue_instructions, overlap
from jax_cutlass._kernels.factors import (
    MOST_SCALE_REGISTERS,
    Step,
    blocked_tensors,
    factor_type,
    scale_step,
    scale_vector,
    table_size,
)
from jax_cutlass._kernels.families.hopper import copies, tma, wgmma
from jax_cutlass._kernels.families.hopper.claims import claims_units
from jax_cutlass._kernels.families.hopper.scales import promotes_scales, with_widening_as_scales
from jax_cutlass._kernels.families.hopper.tilings import CONSUMER_WARPS, THREADS, UNIT_QUEUE_BYTES
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import WARP_SCHEDULES, Request, Tiling, UnfitError, WarpTile
from jax_cutlass._kernels.work import Work

_TILES_M = (16, 32, 48, 64, 96, 128, 192, 256)
_TILES_N = (64, 128, 256)
_CLUSTERS = ((1, 1), (1, 2))
_MOST_ACCUMULATORS = 128
# The depth of one of A's boxes, and the longest line that TMA swizzles.
_PART = 64
_LINE_BYTES = 128
_WANTED_STAGES = 4
_MOST_STAGES = 8


class Mixed(Family):
    name = "mixed"
    has_clusters = True

    @property
    def refusal(self) -> str:
        return f"The mixed kernel's cluster is one of {_CLUSTERS}."

    def accepts(self, request: Request) -> bool:
        return request.cluster in (None, *_CLUSTERS)

    def may_gain_by_swapping(self, problem: Problem) -> bool:
        return problem.a.dtype in SCALED

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        _check(problem, device)
        enough = next((tile for tile in _TILES_M if tile >= problem.m), _TILES_M[-1])
        choices = itertools.product(
            [request.tile_m] if request.tile_m else _TILES_M[_TILES_M.index(enough) :: -1],
            [request.tile_n] if request.tile_n else _TILES_N,
            [request.schedule] if request.schedule else WARP_SCHEDULES,
            [request.cluster] if request.cluster else _CLUSTERS,
        )
        return [
            replace(request, tile_m=tile_m, tile_n=tile_n, schedule=schedule, cluster=cluster)
            for tile_m, tile_n, schedule, cluster in choices
        ]

    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        assert shape.tile_m and shape.tile_n and shape.cluster
        problem, warps = (
            with_widening_as_scales(problem),
            8 if shape.schedule == "cooperative" else 4,
        )
        b = problem.b[0]
        # ldmatrix transposes 16 bits at a time, so narrower elements reach a lane several at once.
        run = 1 if b.rows_contiguous else 16 // bits(b.dtype)
        warp_tile = WarpTile(shape.tile_m, shape.tile_n // warps, column_run=2 * run)
        widths = [width for width in (16, 32) if width >= 8 * run]
        if shape.tile_n % warps or warp_tile.columns not in widths:
            tiles = " or ".join(str(width * warps) for width in widths)
            raise UnfitError(
                f"for this B, the mixed kernel's tile_n is {tiles} when {shape.schedule}"
            )
        if problem.accumulator_registers(warp_tile) > _MOST_ACCUMULATORS:
            raise UnfitError(f"the sums of a {shape.tile_m}x{shape.tile_n} tile do not fit")
        base = Tiling(
            self.name,
            shape.tile_m,
            shape.tile_n,
            _PART,
            0,
            warp_tile,
            warp_tile.columns,
            cluster=shape.cluster,
            warp_schedule=shape.schedule,
            stores_by_tma=problem.grouped_axis != "m",
        )
        if not tma.divides(_a(problem), _loaded_rows(problem, base), shape.cluster[1]):
            raise UnfitError(f"two blocks cannot share a tile_m of {shape.tile_m}")
        tilings = list(_pipelines(problem, base, shape.stages, device))
        if not tilings:
            raise UnfitError(
                "with float16 and zero points or a codebook, the mixed kernel needs K to end "
                "with a block"
                if _may_overflow(problem, base)
                else f"a {shape.tile_m}x{shape.tile_n} tile's stages or scales do not fit"
            )
        return max(tilings, key=lambda tiling: min(tiling.stages, _WANTED_STAGES))

    def cycles(self, work: Work, device: Device) -> float:
        problem, tiling = with_widening_as_scales(work.problem), work.tiling
        costs, hopper = device.profile.mixed, device.profile.hopper
        width, warpgroups = problem.products * tiling.tile_n, tiling.warps[1] // 4
        converting = width * tiling.tile_k / 256 * _pair_cycles(problem, tiling, device)
        converting *= costs.lone_warp if warpgroups == 1 else 1
        products = max(tiling.tile_m, 32) * width * tiling.tile_k / device.profile.rates.wgmma
        lines = _loaded_rows(problem, tiling) * tiling.tile_k / _PART / tiling.cluster[1]
        lines += width * tiling.tile_k * bits(problem.b[0].dtype) / 8 / _LINE_BYTES
        # The tensor cores wait for some of the converting, and a lone warpgroup's for most.
        unhidden = max(0.25, min(1, tiling.tile_m / 128) * (warpgroups == 1))
        step = costs.stage + overlap(
            costs.tensor_cores * products + unhidden * converting,
            converting,
            hopper.cluster_serve * lines,
            hopper.load_latency / (tiling.stages - 0.5),
        )
        elements = tiling.warp_tile.rows * tiling.warp_tile.columns / 32
        instructions = hopper.cooperative_instruction * epilogue_instructions(
            problem, tiling, device
        )
        main, epilogue = work.steps * step, elements * (costs.element + instructions)
        waves = divide_up(work.tiles, _blocks(work, device))
        exposed = waves if warpgroups == 2 else 1
        start = hopper.launch + hopper.cluster_launch * (tiling.cluster[1] > 1)
        memory = work.bytes / device.memory_bytes_per_cycle
        return start + overlap(waves * main, memory) + exposed * epilogue

    def outline(self, work: Work, device: Device) -> Outline:
        problem, tiling = with_widening_as_scales(work.problem), work.tiling
        a, b, rows = problem.a, problem.b[0], _loaded_rows(problem, tiling)
        of_b = factor_type(b, _step(b, tiling), vector=_vector(b, tiling))
        mainloop = (
            f"MixedMainloop<{factor_type(a)}, {of_b}, "
            f"{problem.products}, GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>, "
            f"{tiling.warps[1] // 4}, Shape<1, {tiling.cluster[1]}>, {tiling.stages}, {rows}>"
        )
        instruction = wgmma.instruction_for(a, a, tiling.tile_m, a_in_registers=True)
        blocks = _blocks(work, device)
        return Outline(
            headers=("gemm/hopper_kernel", "gemm/mixed_mainloop"),
            mainloop=mainloop,
            kernel="HopperKernel",
            blocks=blocks,
            threads=THREADS,
            shared_bytes=_shared_bytes(problem, tiling),
            boxes=(
                tma.box(a, replace(tiling, tile_k=_PART), rows, tiling.cluster[1]),
                *[(4 * tiling.warp_tile.columns, tiling.tile_k)] * problem.products,
            ),
            printed_headers=((wgmma.HEADER_NAME, wgmma.print_header(instruction)),),
            claims_units=claims_units(work, blocks, device),
        )

    def copy_factors(self, problem: Problem, recipe: Recipe) -> Problem:
        a = with_widening_as_scales(problem).a
        return replace(problem, a=copies.dequantized(a, problem.batch, recipe))

    def copying_cycles(self, problem: Problem, device: Device) -> float:
        return copies.copying_cycles([with_widening_as_scales(problem).a], problem.batch, device)


def _check(problem: Problem, device: Device) -> None:
    if not device.has_wgmma:
        raise UnfitError(f"the mixed kernel needs sm_90, and the target is {device.architecture}")
    is_narrow = problem.b[0].dtype in SCALED and not promotes_scales(problem)
    if not is_narrow or not any(dtype in HALVES for dtype in problem.nominal_dtypes):
        raise UnfitError("the mixed kernel multiplies a 16-bit A by a B of 4 or 8 bits")
    if problem.grouped_axis == "k":
        raise UnfitError("the mixed kernel does not sum over groups")
    if not problem.b[0].is_aligned:
        raise UnfitError("the mixed kernel needs B's rows to be a multiple of 16 bytes")


def _a(problem: Problem) -> Factor:
    return copies.as_written_out(problem.a, problem.batch) if problem.a.scales else problem.a


def _loaded_rows(problem: Problem, tiling: Tiling) -> int:
    return tma.loaded_rows(replace(problem, a=_a(problem)), tiling.tile_m, tiling.cluster[1])


def _step(b: Factor, tiling: Tiling) -> Step:
    """A warp's columns have a scale each or share one, and so does an instruction's range of K."""
    return scale_step(b, (tiling.tile_n, tiling.tile_k), least=(32, 16))


def _vector(b: Factor, tiling: Tiling) -> int:
    """How many scales are loaded at once. Each entry of the table must be a block of its own."""
    step = _step(b, tiling)
    is_block = b.scales is not None and b.scales.block == step
    return math.gcd(scale_vector(b), tiling.tile_k // step[1]) if is_block else 1


def _table(problem: Problem, tiling: Tiling) -> tuple[int, int]:
    b = problem.b[0]
    tile = tiling.tile_n, tiling.tile_k
    size, registers = table_size(b, tile, _step(b, tiling), _vector(b, tiling))
    return problem.products * size, problem.products * registers


def _stage_bytes(problem: Problem, tiling: Tiling) -> int:
    """With its table and its two barriers."""
    row_bits = 16 * tiling.tile_m + problem.products * tiling.tile_n * bits(problem.b[0].dtype)
    return row_bits * tiling.tile_k // 8 + _table(problem, tiling)[0] + 16


def _shared_bytes(problem: Problem, tiling: Tiling) -> int:
    epilogue = ports.shared_bytes(ports.ports_for(problem, tiling), CONSUMER_WARPS)
    return tiling.stages * _stage_bytes(problem, tiling) + epilogue + UNIT_QUEUE_BYTES


def _pipelines(
    problem: Problem, base: Tiling, stages: int | None, device: Device
) -> Iterator[Tiling]:
    """Those that fit, the deepest stages first. A thin tile needs few waits and long lines."""
    b = problem.b[0]
    deepest = 8 * _LINE_BYTES // bits(b.dtype) if b.rows_contiguous else 2 * _PART
    slices = base.tile_m // 16
    # A matrix that is read once streams more slowly with more in flight.
    most = _WANTED_STAGES if problem.m <= base.tile_m else _MOST_STAGES
    for depth in (depth for depth in (256, 128, _PART) if depth <= deepest):
        tiling = replace(base, tile_k=depth, lookahead=min(slices, 2))
        room = (device.shared_bytes - _shared_bytes(problem, tiling)) // _stage_bytes(
            problem, tiling
        )
        fits = room >= (stages or 2) and _table(problem, tiling)[1] <= MOST_SCALE_REGISTERS
        if fits and not _may_overflow(problem, tiling):
            yield replace(tiling, stages=stages or min(room, most))


def _may_overflow(problem: Problem, tiling: Tiling) -> bool:
    """Whether the zeros beyond K stand for other numbers, which a scale may make infinite."""
    b = problem.b[0]
    has_tail = problem.k % _step(b, tiling)[1] > 0
    is_shifted = b.scales is not None and b.scales.extra in ("zero_point", "codebook")
    return has_tail and b.nominal_dtype == FLOAT16 and is_shifted


def _pair_cycles(problem: Problem, tiling: Tiling, device: Device) -> float:
    """For a warp to dequantise two values in each lane."""
    b, costs = problem.b[0], device.profile.mixed
    operations = sum(1 + (tensor.dtype.itemsize > 2) for tensor in blocked_tensors(b))
    operations += 2 * b.rows_contiguous + (bits(b.dtype) > 4) + 2 * (b.dtype in FLOAT8S)
    # The instructions that a look-up takes beyond those that widen an integer.
    operations += 4 * bool(b.scales and b.scales.extra == "codebook") + (b.dtype == E2M1)
    if b.scale_tensors and _step(b, tiling)[1] == 1:
        # A transformer then serves only a warp's few groups of columns.
        operations += 80 // tiling.warp_tile.columns
    return costs.pair + costs.operation * operations


def _blocks(work: Work, device: Device) -> int:
    size = math.prod(work.tiling.cluster)
    return min(work.grid.units, device.resident_clusters(size)) * size
