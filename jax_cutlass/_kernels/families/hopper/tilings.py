"""The `hopper` family's tilings, and what each takes of registers and shared memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT8S, INT8, bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.factors import MOST_SCALE_REGISTERS
from jax_cutlass._kernels.families.hopper import scales, tma, wgmma
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import BLOCK, Partials, Problem, Tensor
from jax_cutlass._kernels.tiling import (
    Request,
    Tiling,
    UnfitError,
    WarpTile,
)

# Of HopperKernel, which runs the `mixed` main loop too.
THREADS = 384
CONSUMER_WARPS = 8
_STAGE_DEPTH_BYTES = 128
# With more, the assembler spills, and the kernel is four times slower.
MOST_ACCUMULATORS = 192
# What an operand of the epilogue may hold through the main loop.
_OPERAND_REGISTERS = 8
_STAGED_SLICES = 2
_MOST_STAGES = 12
# Of results this many times the size of L2, the next kernel would find little there anyway.
_PASSING_CACHES = 8


def _main_loop_registers(problem: Problem, warp_tile: WarpTile) -> int:
    """A thread's accumulators. fp8 also has scratch ones, for one instruction's sums."""
    scratch = wgmma.width(problem, warp_tile.columns) // 2 * (problem.a.dtype in FLOAT8S)
    return problem.accumulator_registers(warp_tile) + scratch


def deferred_slices(problem: Problem, tiling: Tiling) -> int:
    """How many of a tile's slices wait in registers, to be stored during the next main loop."""
    results = [r for r in problem.results if isinstance(r, Tensor) and ports.suits_tma(r)]
    # Ping-pong hides its stores anyway, and fp8's main loop has no time to spare for them.
    if tiling.warp_schedule != "cooperative" or problem.a.dtype in FLOAT8S:
        return 0
    if len(results) < len(problem.results) or not tiling.stores_by_tma:
        return 0
    # With such narrow slices, ptxas rounds the held sums late, and then serialises the wgmmas.
    if tiling.slice_columns < 16:
        return 0
    # Only 16-bit elements always share their registers.
    widths = [2 if r.dtype.itemsize == 2 else max(4, r.dtype.itemsize) for r in results]
    registers = sum(widths) * tiling.slice_columns // 8
    spare = MOST_ACCUMULATORS - _main_loop_registers(problem, tiling.warp_tile)
    spare -= _OPERAND_REGISTERS * len(problem.operands)
    slices = tiling.warp_tile.rows // 16 * tiling.warp_tile.columns // tiling.slice_columns
    return max(0, min(_STAGED_SLICES, slices - _STAGED_SLICES, spare // registers))


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    rows = tiling.tile_m + problem.products * tiling.loaded_n
    return rows * _STAGE_DEPTH_BYTES + scales.table_bytes(problem, tiling)


def shared_bytes(problem: Problem, tiling: Tiling) -> int:
    epilogue = ports.shared_bytes(ports.ports_for(problem, tiling), CONSUMER_WARPS)
    return tiling.stages * (stage_bytes(problem, tiling) + 16) + epilogue


def tiling_for(problem: Problem, request: Request, device: Device) -> Tiling:
    assert request.tile_m and request.tile_n and request.cluster
    warpgroups = 2 if request.schedule == "cooperative" else 1
    if request.tile_m % (64 * warpgroups):
        raise UnfitError(f"tile_m must be a multiple of {64 * warpgroups} when {request.schedule}")
    if request.tile_n * problem.products > 256:
        raise UnfitError(f"tile_n must be at most {256 // problem.products}")
    if request.tile_n % 16 and not takes_steps_of_eight(problem):
        raise UnfitError("with int8 factors, 8-bit matrices or panels, tile_n is a multiple of 16")
    if request.tile_n % BLOCK and problem.quantizes_results:
        raise UnfitError(f"with a quantised result, tile_n is a multiple of {BLOCK}")
    warp_tile = WarpTile(request.tile_m // warpgroups // 4, request.tile_n)
    if _main_loop_registers(problem, warp_tile) > MOST_ACCUMULATORS:
        raise UnfitError(
            f"a {request.schedule} tile of {request.tile_m}x{request.tile_n} needs "
            f"{_main_loop_registers(problem, warp_tile)} accumulators in each thread, and "
            f"{MOST_ACCUMULATORS} fit"
        )

    depth = 8 * _STAGE_DEPTH_BYTES // bits(problem.a.dtype)
    base = Tiling(
        kernel="hopper",
        tile_m=request.tile_m,
        tile_n=request.tile_n,
        tile_k=depth,
        stages=0,
        warp_tile=warp_tile,
        slice_columns=0,
        cluster=request.cluster,
        warp_schedule=request.schedule,
        # TMA cannot stop at the end of a group.
        stores_by_tma=problem.grouped_axis != "m",
        results_pass=problem.epilogue_bytes > _PASSING_CACHES * device.l2_bytes,
    )
    if sum(count for _, count in scales.tables(problem, base)) > MOST_SCALE_REGISTERS:
        raise UnfitError(f"a {request.tile_m}x{request.tile_n} tile has too many scales")
    if not tma.divides(problem.a, tma.loaded_rows(problem, base), request.cluster[1]):
        raise UnfitError(f"{request.cluster[1]} blocks cannot share a tile_m of {request.tile_m}")
    error = UnfitError(f"the loads do not divide a tile_n of {request.tile_n} evenly")
    for overhang in tma.overhangs(problem, request.tile_n, request.cluster[0]):
        try:
            return _with_stages(problem, replace(base, overhang=overhang), request, device)
        except UnfitError as too_large:
            error = too_large
    raise error


def takes_steps_of_eight(problem: Problem) -> bool:
    """wgmma does not for int8, and a slice of 8 columns must hold whole vectors."""
    tensors = [t for t in (*problem.operands, *problem.results) if isinstance(t, Tensor)]
    return problem.a.dtype != INT8 and not any(
        tensor.interleave or (tensor.is_dense and tensor.vector_length > 8) for tensor in tensors
    )


def _with_stages(problem: Problem, base: Tiling, request: Request, device: Device) -> Tiling:
    """Picks the widest epilogue slices that leave shared memory for enough stages."""
    most = request.stages or _most_stages(problem, base, device)
    tilings = []
    for columns, lookahead in _epilogue_shapes(problem, base.warp_tile):
        tiling = replace(base, slice_columns=columns, lookahead=lookahead)
        room = device.shared_bytes - shared_bytes(problem, tiling)
        stages = min(room // (stage_bytes(problem, tiling) + 16), most)
        if stages >= min(most, _wanted_stages(problem, request)) and columns > 16 and lookahead:
            return replace(tiling, stages=stages)
        tilings.append(replace(tiling, stages=stages))
    best = max(tilings, key=lambda tiling: min(tiling.stages, request.stages or 4))
    if best.stages < (request.stages or 2):
        raise UnfitError(
            f"{request.stages or 2} stages of a {request.tile_m}x{request.tile_n} tile and this "
            f"epilogue do not fit into {device.shared_bytes} bytes of shared memory"
        )
    return best


def _wanted_stages(problem: Problem, request: Request) -> int:
    """How many stages matter more than wide slices in the epilogue.

    That is four, or five if K is long. A short K needs only one more than its steps.
    """
    steps = divide_up(problem.k * bits(problem.a.dtype), 8 * _STAGE_DEPTH_BYTES)
    return request.stages or min(steps + 1, 4 + (steps > 8))


def _most_stages(problem: Problem, tiling: Tiling, device: Device) -> int:
    """A matrix that is read only once loads more slowly with too many stages in flight."""
    if not _streams(problem, tiling, device):
        return _MOST_STAGES
    rows, columns = tiling.cluster
    lines = tma.loaded_rows(problem, tiling) / columns + problem.products * tiling.tile_n / rows
    blocks = min(grid_for(problem, tiling).units * rows * columns, device.multiprocessors)
    return min(
        max(4, int(device.profile.rates.bytes_in_flight / (blocks * lines * _STAGE_DEPTH_BYTES))),
        _MOST_STAGES,
    )


def _streams(problem: Problem, tiling: Tiling, device: Device) -> bool:
    """Whether A or B passes through L2 only once, and is too large to stay there."""
    grid = grid_for(problem, tiling)
    return any(
        readers == 1
        and tensor.matrices(problem.batch) == math.prod(problem.batch)
        and tensor.bytes(problem.batch) > device.l2_bytes
        for tensor, readers in [(problem.a, grid.unit_columns), (problem.b[0], grid.unit_rows)]
    )


def _epilogue_shapes(problem: Problem, warp_tile: WarpTile) -> Iterator[tuple[int, int]]:
    """Slice widths and TMA lookaheads, from the fastest to the smallest."""
    matrices = [
        t for t in (*problem.operands, *problem.results) if isinstance(t, Tensor) and t.is_dense
    ]
    # TMA swizzles lines of up to 128 bytes.
    widest = 128 // max((tensor.dtype.itemsize for tensor in matrices), default=2)
    is_crowded = len(problem.operands) and _main_loop_registers(problem, warp_tile) > 160
    # A reduction along M keeps its state for each column of a slice.
    states = sum(isinstance(r, Partials) and not r.per_row for r in problem.results)
    if len(matrices) > 2 or is_crowded or states > 1:
        widest = min(widest, 32)
    widths = [width for width in (64, 32, 16) if width <= widest and warp_tile.columns % width == 0]
    widths = widths or [8]
    for width in widths:
        slices = warp_tile.rows // 16 * warp_tile.columns // width
        yield width, min(slices, 4)
        yield width, min(slices, 2)
    yield widths[-1], 0
