"""What the `warp` and `simt` families share: every warp loads, multiplies and stores in turn."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import LINE_BYTES, epilogue_instructions, overlap
from jax_cutlass._kernels.factors import Step, blocked_tensors, factor_type, ragged_axes, scale_step
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError, WarpTile, changed
from jax_cutlass._kernels.work import Work

_TILES = (16, 32, 64, 128, 256)
_MOST_WARPS = 8
_FEW_WAVES = 4
_REGISTER_FILE = 65536
_MOST_ACCUMULATORS = 128


class Multistage(Family):
    @abstractmethod
    def runs(self, problem: Problem) -> tuple[int, int]:
        """How many neighbouring rows, and neighbouring columns, of the product a lane holds."""

    @abstractmethod
    def pipelines(
        self, problem: Problem, shape: Request, device: Device
    ) -> Iterator[tuple[int, int]]:
        """Depths of K and numbers of stages, from the fastest to the smallest."""

    @abstractmethod
    def tile_bytes(self, problem: Problem, factor: Factor, rows: int, depth: int) -> int:
        """What a tile of a factor takes in shared memory."""

    @abstractmethod
    def needs_spare_registers(self, problem: Problem, device: Device) -> bool:
        """Whether only half the usual accumulators avoid spills, going by NVRTC 13's reports."""

    @abstractmethod
    def products_per_cycle(self, problem: Problem, device: Device) -> float: ...

    @abstractmethod
    def mainloop_type(self, problem: Problem, tiling: Tiling, device: Device) -> str: ...

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        tiles = itertools.product(
            [request.tile_m] if request.tile_m else _TILES,
            [request.tile_n] if request.tile_n else _TILES,
        )
        return [changed(request, tile_m=tile_m, tile_n=tile_n) for tile_m, tile_n in tiles]

    def tiling_for(self, problem: Problem, shape: Request, device: Device) -> Tiling:
        assert shape.tile_m and shape.tile_n
        if shape.tile_m not in _TILES or shape.tile_n not in _TILES:
            raise UnfitError(f"the {self.name} kernel's tile_m and tile_n are powers of two")
        pipelines = list(self.pipelines(problem, shape, device))
        warp_tile = self._warp_tile(problem, shape.tile_m, shape.tile_n, device)
        few_ports = len(problem.operands) + len(problem.results) <= 2 and warp_tile.row_run == 1
        columns = max(4 * warp_tile.column_run, min(warp_tile.columns, 32 if few_ports else 16))

        for depth, stages in pipelines:
            tiling = Tiling(
                self.name, shape.tile_m, shape.tile_n, depth, stages, warp_tile, columns
            )
            if self._shared_bytes(problem, tiling) <= device.shared_bytes:
                return tiling
        raise UnfitError(
            f"{shape.stages or 2} stages of a {shape.tile_m}x{shape.tile_n} tile and this epilogue "
            f"do not fit into {device.shared_bytes} bytes of shared memory"
        )

    def spills(self, problem: Problem, tiling: Tiling, device: Device) -> bool:
        accumulators = problem.accumulator_registers(tiling.warp_tile)
        if accumulators > _MOST_ACCUMULATORS // (1 + self.needs_spare_registers(problem, device)):
            return True
        if problem.has_scales and accumulators + _fetching_registers(problem, tiling) > 128:
            return True
        fetched = (tiling.tile_m + problem.products * tiling.tile_n) * tiling.tile_k
        return is_unaligned(problem) and accumulators + 2 * fetched // _threads(tiling) > 160

    def least_cycles(self, problem: Problem, device: Device) -> float:
        if problem.groups:
            return 0.0
        products = math.prod(problem.batch) * problem.m * problem.n * problem.k * problem.products
        return products / device.multiprocessors / self.products_per_cycle(problem, device)

    def cycles(self, work: Work, device: Device) -> float:
        problem, tiling, costs = work.problem, work.tiling, device.profile.portable
        warp_tile, area = tiling.warp_tile, tiling.tile_m * tiling.tile_n
        # A warp's loads from shared memory go with the perimeter of its tile.
        slowdown = 1 + 6 / warp_tile.rows + 6 / (warp_tile.columns * problem.products)
        rate = self.products_per_cycle(problem, device) / slowdown
        arithmetic = area * problem.products * tiling.tile_k / rate
        loads = wasted = 0.0
        for factor, rows in [(problem.a, tiling.tile_m)] + [(b, tiling.tile_n) for b in problem.b]:
            each = max(bits(factor.dtype) / 8 / costs.copy_rate, 1 / 12 / factor.alignment)
            loads += min(rows, factor.rows) * tiling.tile_k * each
            if factor.scales:
                arithmetic += costs.dequantizing * rows * tiling.tile_k
            elif problem.widens and bits(factor.dtype) < 16:
                arithmetic += costs.widening * rows * tiling.tile_k
            length = tiling.tile_k if factor.rows_contiguous else rows
            if length < factor.line_length:
                lacking = max(0, 8 * LINE_BYTES / (length * bits(factor.dtype)) - 1)
                wasted += costs.short_line * lacking * factor.bytes(problem.batch)

        # Several blocks can share a multiprocessor, and hide each other's waits.
        tiles = divide_up(work.tiles, device.multiprocessors)
        registers = _threads(tiling) * (problem.accumulator_registers(warp_tile) + 96)
        room = min(
            _REGISTER_FILE // registers, device.shared_bytes // self._shared_bytes(problem, tiling)
        )
        resident = max(1, min(tiles, room))
        in_flight = 1 if problem.has_scales else tiling.stages - 1
        latency = costs.copy_latency / in_flight / resident
        main = work.steps * (overlap(arithmetic, loads, latency) + costs.step)
        epilogue = area * epilogue_instructions(problem, tiling, device) / 100
        busy = tiles * (main + epilogue + costs.tile / resident)
        wasted += costs.late_operand * sum(t.bytes(problem.batch) for t in problem.operands)
        memory = (work.bytes + wasted) / device.memory_bytes_per_cycle
        slowness = costs.lone_block / resident
        slowness += costs.few_waves * min(1, _FEW_WAVES * resident / tiles)
        return costs.launch + overlap(busy, (costs.memory + slowness) * memory)

    def outline(self, work: Work, device: Device) -> Outline:
        mainloop = self.mainloop_type(work.problem, work.tiling, device)
        return portable_outline(
            work, self.name, mainloop, self._shared_bytes(work.problem, work.tiling)
        )

    def _shared_bytes(self, problem: Problem, tiling: Tiling) -> int:
        """The main loop and the epilogue take turns with the same memory."""
        a = self.tile_bytes(problem, problem.a, tiling.tile_m, tiling.tile_k)
        b = self.tile_bytes(problem, problem.b[0], tiling.tile_n, tiling.tile_k)
        return max(
            tiling.stages * (a + problem.products * b), epilogue_shared_bytes(problem, tiling)
        )

    def _warp_tile(self, problem: Problem, tile_m: int, tile_n: int, device: Device) -> WarpTile:
        """Halves the block's tile until there are four warps, or eight if registers are short."""
        runs = self.runs(problem)
        tile = WarpTile(tile_m, tile_n, *runs)
        least_rows, least_columns = tile.strip_rows, max(16, 4 * tile.column_run)
        if tile.rows < least_rows or tile.columns < least_columns:
            raise UnfitError(
                f"for these operands the tile is at least {least_rows}x{least_columns}"
            )

        is_tight = is_unaligned(problem) or problem.has_scales
        is_tight = is_tight or self.needs_spare_registers(problem, device)
        wanted, warps = _MOST_ACCUMULATORS // (1 + is_tight), 1
        while warps < 4 or (warps < _MOST_WARPS and problem.accumulator_registers(tile) > wanted):
            is_tall = tile.rows > tile.columns * problem.products
            can_halve_columns = tile.columns > least_columns
            if tile.rows > least_rows and (is_tall or not can_halve_columns):
                tile = WarpTile(tile.rows // 2, tile.columns, *runs)
            elif can_halve_columns:
                tile = WarpTile(tile.rows, tile.columns // 2, *runs)
            else:
                break
            warps *= 2
        if problem.accumulator_registers(tile) > _MOST_ACCUMULATORS:
            raise UnfitError(f"the sums of a {tile_m}x{tile_n} tile do not fit in registers")
        return tile


def is_unaligned(problem: Problem) -> bool:
    """Whether a factor is too poorly aligned for cp.async, and is loaded through registers."""
    return any(factor.alignment * bits(factor.dtype) < 32 for factor in problem.factors)


def factor_types(problem: Problem, steps: Sequence[Step] = ((1, 1), (1, 1))) -> str:
    return ", ".join(map(factor_type, problem.factors, steps))


def _scale_steps(problem: Problem, tiling: Tiling) -> list[Step]:
    tiles = [(rows, tiling.tile_k) for rows in (tiling.tile_m, tiling.tile_n)]
    return list(map(scale_step, problem.factors, tiles, ragged_axes(problem)))


def _fetching_registers(problem: Problem, tiling: Tiling) -> int:
    """What a thread holds of quantised factors on their way into shared memory, scales included."""
    registers = []
    tiles = tiling.tile_m, tiling.tile_n
    for factor, rows, step in zip(
        problem.factors, tiles, _scale_steps(problem, tiling), strict=False
    ):
        vector = min(factor.alignment, 16 // factor.nominal_dtype.itemsize)
        accesses = divide_up(rows * tiling.tile_k, vector * _threads(tiling))
        along, across = step[:: -1 if factor.rows_contiguous else 1]
        sets = (rows if factor.rows_contiguous else tiling.tile_k) // across
        scales = min(sets, accesses) * divide_up(vector, along) * len(blocked_tensors(factor))
        registers.append(
            bool(factor.scales)
            * (accesses * divide_up(vector * bits(factor.dtype), 32) + 2 * scales)
        )
    return registers[0] + problem.products * registers[1]


def template_arguments(problem: Problem, tiling: Tiling) -> tuple[str, str]:
    """Those of both main loops: the factors, and the number and shape of the products."""
    tile = f"GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>"
    warps = f"Shape<{tiling.warps[0]}, {tiling.warps[1]}>"
    return factor_types(
        problem, _scale_steps(problem, tiling)
    ), f"{problem.products}, {tile}, {warps}"


def portable_outline(work: Work, name: str, mainloop: str, shared_bytes: int) -> Outline:
    """PortableKernel around the main loop in gemm/<name>_mainloop.h, with a block for each tile."""
    return Outline(
        headers=("gemm/portable_kernel", f"gemm/{name}_mainloop"),
        mainloop=mainloop,
        kernel="PortableKernel",
        blocks=work.grid.units,
        threads=_threads(work.tiling),
        shared_bytes=shared_bytes,
    )


def epilogue_shared_bytes(problem: Problem, tiling: Tiling) -> int:
    return ports.shared_bytes(ports.ports_for(problem, tiling), math.prod(tiling.warps))


def _threads(tiling: Tiling) -> int:
    return 32 * math.prod(tiling.warps)
