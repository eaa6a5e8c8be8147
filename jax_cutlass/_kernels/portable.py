"""The `warp` and `simt` main loops: what they can run, their tilings, and their C++ types."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jax_cutlass._base.dtypes import (
    CPP_NAMES,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT4,
    DType,
    bits,
)
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.config import GemmConfig, Share, Tiling, UnfitError
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor

_TILES = (16, 32, 64, 128, 256)
_MOST_ACCUMULATOR_REGISTERS = 128
_MOST_WARPS = 8


def check(problem: Problem, kernel: str) -> None:
    if kernel == "warp" and problem.a.dtype == FLOAT32 and not problem.allows_tf32:
        raise UnfitError("tensor cores round float32 to TF32; the simt kernel does not")


def shapes(config: GemmConfig) -> Iterator[GemmConfig]:
    if config.schedule or config.cluster not in (None, (1, 1)):
        raise UnfitError("only the hopper kernel has a schedule or a cluster")
    for tile_m, tile_n in itertools.product(
        [config.tile_m] if config.tile_m else _TILES, [config.tile_n] if config.tile_n else _TILES
    ):
        yield replace(config, tile_m=tile_m, tile_n=tile_n)


def inputs(problem: Problem, device: Device) -> tuple[DType, DType]:
    """The dtypes that mma.sync is given."""
    a, b = problem.a.dtype, problem.b[0].dtype
    if problem.widens:
        return (a, a) if a in HALVES else (b, b)
    return (FLOAT16, FLOAT16) if a in FLOAT8S and not device.has_fp8 else (a, b)


def _stored_bits(tensor: Tensor) -> int:
    return 8 if tensor.dtype == INT4 and tensor.alignment == 1 else bits(tensor.dtype)


def goes_through_registers(tensor: Tensor) -> bool:
    return tensor.alignment * bits(tensor.dtype) < 32


def _run(problem: Problem, kernel: str, tensor: Tensor) -> int:
    """How many neighbouring rows of an operand one lane gets."""
    if kernel == "simt":
        return 16 // problem.accumulator.itemsize
    return 1 if tensor.rows_contiguous else max(1, 16 // _stored_bits(tensor))


def _tile_bytes(problem: Problem, tiling: Tiling, tensor: Tensor, rows: int) -> int:
    if tiling.kernel == "simt":
        return tiling.tile_k * (rows * problem.accumulator.itemsize + 16)
    lines, length = (rows, tiling.tile_k) if tensor.rows_contiguous else (tiling.tile_k, rows)
    skew = 32 if bits(tensor.dtype) >= (64 if tensor.rows_contiguous else 32) else 16
    return lines * (length * _stored_bits(tensor) // 8 + skew)


def stage_bytes(problem: Problem, tiling: Tiling) -> int:
    b = _tile_bytes(problem, tiling, problem.b[0], tiling.tile_n)
    return _tile_bytes(problem, tiling, problem.a, tiling.tile_m) + problem.products * b


def threads(tiling: Tiling) -> int:
    return 32 * tiling.warps[0] * tiling.warps[1]


def shared_bytes(problem: Problem, tiling: Tiling) -> int:
    epilogue = ports.shared_bytes(ports.ports_for(problem, tiling), threads(tiling) // 32)
    return max(tiling.stages * stage_bytes(problem, tiling), epilogue)


def accumulators_without_spills(problem: Problem, kernel: str, device: Device) -> int:
    """How many registers of sums a thread can hold, going by the reports of NVRTC 13."""
    if kernel == "simt":
        is_tight = device.capability >= 100
    elif problem.a.dtype == FLOAT64:
        is_k_major = problem.a.rows_contiguous and problem.b[0].rows_contiguous
        is_tight = is_k_major and device.capability < 90
    else:
        # Each fp8 instruction has sums of its own, which are then added to the accumulators.
        is_tight = inputs(problem, device)[0] in FLOAT8S
    return _MOST_ACCUMULATOR_REGISTERS // (1 + is_tight)


def _share(problem: Problem, config: GemmConfig, device: Device) -> Share:
    """Halves the tile until there are four warps, or eight if registers are short."""
    assert config.kernel and config.tile_m and config.tile_n
    run_a, run_b = (_run(problem, config.kernel, tensor) for tensor in (problem.a, problem.b[0]))
    share = Share(
        config.tile_m, config.tile_n, run_a, run_b * (2 if config.kernel == "warp" else 1)
    )
    least_rows, least_columns = share.strip_rows, max(16, 4 * share.column_run)
    if share.rows < least_rows or share.columns < least_columns:
        raise UnfitError(f"for these operands the tile is at least {least_rows}x{least_columns}")

    unaligned = goes_through_registers(problem.a) or goes_through_registers(problem.b[0])
    wanted = min(
        _MOST_ACCUMULATOR_REGISTERS // (1 + unaligned),
        accumulators_without_spills(problem, config.kernel, device),
    )
    warps = 1
    while warps < 4 or (warps < _MOST_WARPS and problem.accumulator_registers(share) > wanted):
        can_halve_columns = share.columns > least_columns
        if share.rows > least_rows and (
            share.rows > share.columns * problem.products or not can_halve_columns
        ):
            share = replace(share, rows=share.rows // 2)
        elif can_halve_columns:
            share = replace(share, columns=share.columns // 2)
        else:
            break
        warps *= 2
    if problem.accumulator_registers(share) > _MOST_ACCUMULATOR_REGISTERS:
        raise UnfitError(
            f"the sums of a {config.tile_m}x{config.tile_n} tile do not fit in registers"
        )
    return share


def tiling_for(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    assert config.kernel and config.tile_m and config.tile_n
    if config.tile_m not in _TILES or config.tile_n not in _TILES:
        raise UnfitError(f"the {config.kernel} kernel's tile_m and tile_n are powers of two")
    if config.kernel == "simt" and config.stages not in (None, 2):
        raise UnfitError("the simt kernel has 2 stages")
    share = _share(problem, config, device)
    few_ports = len(problem.operands) + len(problem.results) <= 2 and share.row_run == 1
    columns = max(4 * share.column_run, min(share.columns, 32 if few_ports else 16))

    for depth, stages in _pipelines(problem, config, device):
        tiling = Tiling(config.kernel, config.tile_m, config.tile_n, depth, stages, share, columns)
        if shared_bytes(problem, tiling) <= device.shared_bytes:
            return tiling
    raise UnfitError(
        f"{config.stages or 2} stages of a {config.tile_m}x{config.tile_n} tile and this epilogue "
        f"do not fit into {device.shared_bytes} bytes of shared memory"
    )


def _pipelines(problem: Problem, config: GemmConfig, device: Device) -> Iterator[tuple[int, int]]:
    """Depths of K and numbers of stages, from the fastest to the smallest."""
    assert config.tile_m and config.tile_n
    if config.kernel == "simt":
        yield 8, 2
        return
    step = 256 // min(32, bits(inputs(problem, device)[0]))
    if goes_through_registers(problem.a) or goes_through_registers(problem.b[0]):
        yield 2 * step, config.stages or 3
    else:
        # A thin tile streams its operand from memory, and needs many bytes in flight.
        thin = min(config.tile_m, config.tile_n) <= 32
        if thin and problem.k >= 1024:
            yield 8 * step, config.stages or 4
        if problem.a.dtype != FLOAT64:
            yield 4 * step, config.stages or 3
        yield 2 * step, config.stages or 3
    yield 2 * step, config.stages or 2


def mainloop_type(problem: Problem, tiling: Tiling, device: Device) -> str:
    a, b = (
        f"Factor<{CPP_NAMES[tensor.dtype]}, {ports.layout_name(tensor)}, {tensor.alignment}>"
        for tensor in (problem.a, problem.b[0])
    )
    shape = (
        f"{problem.products}, GemmShape<{tiling.tile_m}, {tiling.tile_n}, {tiling.tile_k}>, "
        f"Shape<{tiling.warps[0]}, {tiling.warps[1]}>"
    )
    if tiling.kernel == "simt":
        return f"SimtMainloop<{a}, {b}, {CPP_NAMES[problem.accumulator]}, {shape}>"
    names = ("TFloat32" if t == FLOAT32 else CPP_NAMES[t] for t in inputs(problem, device))
    return f"WarpMainloop<{a}, {b}, {', '.join(names)}, {shape}, {tiling.stages}>"
