"""The `hopper` main loop: what it can run, its tilings, and its C++ type."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass._base.dtypes import CPP_NAMES, FLOAT8S, FLOAT32, FLOAT64, bits
from jax_cutlass._kernels import ports, tma
from jax_cutlass._kernels.config import CLUSTERS, SCHEDULES, GemmConfig, Share, Tiling, UnfitError
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import Problem, Tensor

THREADS = 384
_CONSUMER_WARPS = 8
_STAGE_DEPTH_BYTES = 128
# With more, the assembler spills, and the kernel is four times slower.
_MOST_ACCUMULATORS = 192
# What an operand of the epilogue may hold through the main loop.
_OPERAND_REGISTERS = 8
_STAGED_SLICES = 2
_MOST_STAGES = 12
# On an H100, 1x14336x4096 and 128x14336x4096 stream more slowly with more than this on its way.
_BYTES_IN_FLIGHT = 11e6
_TILES_N = (16, 32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)


def check(problem: Problem, device: Device) -> None:
    if not device.has_wgmma:
        raise UnfitError(f"the hopper kernel needs sm_90, and the target is {device.architecture}")
    if problem.a.dtype == FLOAT64 or (problem.a.dtype == FLOAT32 and not problem.allows_tf32):
        raise UnfitError("wgmma has neither float64 nor true float32; the simt kernel has both")
    if problem.widens:
        raise UnfitError("the hopper kernel does not convert operands; the warp kernel does")
    if problem.grouped_axis == "k" and any(
        tensor.rows_contiguous or tma.needs_transposing(tensor)
        for tensor in (problem.a, *problem.b)
    ):
        raise UnfitError("the hopper kernel sums over groups only of the rows of 16-bit matrices")


def shapes(config: GemmConfig) -> Iterator[GemmConfig]:
    """Fills in the tile, the schedule and the cluster in every way that is worth a look."""
    for schedule, tile_m, tile_n, cluster in itertools.product(
        [config.schedule] if config.schedule else SCHEDULES,
        [config.tile_m] if config.tile_m else (128, 256, 64, 192),
        [config.tile_n] if config.tile_n else _TILES_N,
        [config.cluster] if config.cluster else CLUSTERS,
    ):
        yield replace(config, schedule=schedule, tile_m=tile_m, tile_n=tile_n, cluster=cluster)


def _main_loop_registers(problem: Problem, share: Share) -> int:
    """fp8 needs a second set, for one strip at a time."""
    promoted = 16 * (problem.a.dtype in FLOAT8S)
    return problem.accumulator_registers(replace(share, rows=share.rows + promoted))


def deferred_slices(problem: Problem, tiling: Tiling) -> int:
    """How many of a tile's slices wait in registers, to be stored during the next main loop."""
    results = [r for r in problem.results if isinstance(r, Tensor) and ports.suits_tma(r)]
    # Ping-pong hides its stores anyway, and fp8's main loop has no time to spare for them.
    if tiling.schedule != "cooperative" or problem.a.dtype in FLOAT8S:
        return 0
    if len(results) < len(problem.results) or not ports.stores_by_tma(problem, tiling):
        return 0
    # Only 16-bit elements always share their registers.
    widths = [2 if r.dtype.itemsize == 2 else max(4, r.dtype.itemsize) for r in results]
    registers = sum(widths) * tiling.slice_columns // 8
    spare = _MOST_ACCUMULATORS - _main_loop_registers(problem, tiling.share)
    spare -= _OPERAND_REGISTERS * len(problem.operands)
    slices = tiling.share.rows // 16 * tiling.share.columns // tiling.slice_columns
    return max(0, min(_STAGED_SLICES, slices - _STAGED_SLICES, spare // registers))


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    return (tiling.tile_m + problem.products * tiling.tile_n) * _STAGE_DEPTH_BYTES


def shared_bytes(problem: Problem, tiling: Tiling) -> int:
    epilogue = ports.shared_bytes(ports.ports_for(problem, tiling), _CONSUMER_WARPS)
    return tiling.stages * (stage_bytes(problem, tiling) + 16) + epilogue


def tiling_for(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    assert config.tile_m and config.tile_n and config.cluster
    warpgroups = 2 if config.schedule == "cooperative" else 1
    if config.tile_m % (64 * warpgroups):
        raise UnfitError(f"tile_m must be a multiple of {64 * warpgroups} when {config.schedule}")
    if config.tile_n * problem.products > 256:
        raise UnfitError(f"tile_n must be at most {256 // problem.products}")
    share = Share(config.tile_m // warpgroups // 4, config.tile_n)
    if _main_loop_registers(problem, share) > _MOST_ACCUMULATORS:
        raise UnfitError(
            f"a {config.schedule} tile of {config.tile_m}x{config.tile_n} needs "
            f"{_main_loop_registers(problem, share)} accumulators in each thread, and "
            f"{_MOST_ACCUMULATORS} fit"
        )

    depth = 8 * _STAGE_DEPTH_BYTES // bits(problem.a.dtype)
    base = Tiling(
        "hopper",
        config.tile_m,
        config.tile_n,
        depth,
        0,
        share,
        0,
        0,
        config.cluster,
        config.schedule,
    )
    most = config.stages or _most_stages(problem, base, device)
    tilings = []
    for columns, lookahead in _epilogue_shapes(problem, share):
        tiling = replace(base, slice_columns=columns, lookahead=lookahead)
        room = device.shared_bytes - shared_bytes(problem, tiling)
        stages = min(room // (stage_bytes(problem, tiling) + 16), most)
        if stages >= min(most, _wanted_stages(problem, config)) and columns > 16 and lookahead:
            return replace(tiling, stages=stages)
        tilings.append(replace(tiling, stages=stages))
    best = max(tilings, key=lambda tiling: min(tiling.stages, config.stages or 4))
    if best.stages < (config.stages or 2):
        raise UnfitError(
            f"{config.stages or 2} stages of a {config.tile_m}x{config.tile_n} tile and this "
            f"epilogue do not fit into {device.shared_bytes} bytes of shared memory"
        )
    return best


def _wanted_stages(problem: Problem, config: GemmConfig) -> int:
    """Four stages are worth any slices. With a long K, a fifth is worth slices of 32 columns."""
    is_long = problem.k * bits(problem.a.dtype) > 8 * 8 * _STAGE_DEPTH_BYTES
    return config.stages or 4 + is_long


def _most_stages(problem: Problem, tiling: Tiling, device: Device) -> int:
    if not _streams(problem, tiling, device):
        return _MOST_STAGES
    rows, columns = tiling.cluster
    lines = tma.loaded_rows(problem, tiling) / columns + problem.products * tiling.tile_n / rows
    blocks = min(grid_for(problem, tiling).units * rows * columns, device.multiprocessors)
    return min(max(4, int(_BYTES_IN_FLIGHT / (blocks * lines * _STAGE_DEPTH_BYTES))), _MOST_STAGES)


def _streams(problem: Problem, tiling: Tiling, device: Device) -> bool:
    """Whether A or B passes through L2 only once, and is too large to stay there."""
    grid = grid_for(problem, tiling)
    return any(
        readers == 1
        and tensor.matrices(problem.batch) == math.prod(problem.batch)
        and tensor.bytes(problem.batch) > device.l2_bytes
        for tensor, readers in [(problem.a, grid.unit_columns), (problem.b[0], grid.unit_rows)]
    )


def _epilogue_shapes(problem: Problem, share: Share) -> Iterator[tuple[int, int]]:
    """Slice widths and TMA lookaheads, from the fastest to the smallest."""
    matrices = [
        t for t in (*problem.operands, *problem.results) if isinstance(t, Tensor) and t.is_dense
    ]
    # TMA swizzles lines of up to 128 bytes.
    widest = 128 // max((tensor.dtype.itemsize for tensor in matrices), default=2)
    if len(matrices) > 2 or (len(problem.operands) and _main_loop_registers(problem, share) > 160):
        widest = min(widest, 32)
    widths = [width for width in (64, 32, 16) if width <= widest and share.columns % width == 0]
    for width in widths:
        slices = share.rows // 16 * share.columns // width
        yield width, min(slices, 4)
        yield width, min(slices, 2)
    yield widths[-1], 0


def element_name(tensor: Tensor) -> str:
    return "TFloat32" if tensor.dtype == FLOAT32 else CPP_NAMES[tensor.dtype]


def mainloop_type(problem: Problem, tiling: Tiling) -> str:
    a, b = (
        f"Factor<{element_name(tensor)}, {ports.layout_name(tensor)}>"
        for tensor in (problem.a, problem.b[0])
    )
    return (
        f"HopperMainloop<{a}, {b}, {problem.products}, "
        f"GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>, {tiling.warps[0] // 4}, "
        f"Shape<{tiling.cluster[0]}, {tiling.cluster[1]}>, {tiling.stages}, "
        f"{tma.loaded_rows(problem, tiling)}>"
    )
