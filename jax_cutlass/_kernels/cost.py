"""Predicts a kernel's time from its waves, its traffic and its epilogue's weight.

The constants are cycles of one multiprocessor, unless they say otherwise. They are fitted to kernel
times on an H100 SXM, of the benchmark's rows and of random shapes.
"""

import math
from dataclasses import dataclass, replace

from jax_cutlass._base.dtypes import FLOAT8S, FLOAT64, bits
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._kernels import hopper, portable, ports, tma
from jax_cutlass._kernels.config import Tiling
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.problem import Partials, Problem, Tensor
from jax_cutlass._kernels.split import first_half

_CLOCK = 1.7e9
_LINE_BYTES = 128
# What a block moves in its life, where blocks are not persistent.
_BLOCK_BYTES = 200_000
# Assumed: groups' sizes over their mean, from a router that balances its experts.
_GROUP_SIZES = (0.88, 0.96, 1.04, 1.12)
# The share of the memory's peak rate that a kernel reaches.
MEMORY_EFFICIENCY = 0.876

# What each kind of launch costs before it does any work.
_HOPPER_LAUNCH = 3700
_CLUSTER_LAUNCH = 530
_PORTABLE_LAUNCH = 3200
_SUM_LAUNCH = 2800
# The share of the memory's rate at which partial sums are read back.
_PARTIALS_SPEED = 0.932

# For each line of 128 bytes: the TMA unit's time to ask for it, L2's to serve it while every
# multiprocessor asks (alone, or in clusters), and the time to receive it (alone, or by multicast).
_ASK = 1.4
_SERVE = 2.1
_CLUSTER_SERVE = 2.9
_RECEIVE = 0.975
_MULTICAST = 1.24
# TMA fills a line that lies outside the matrix with zeros, and that is slower than loading it.
_FILL = 4.7
# The share of an edge tile's extra time that the whole kernel waits for.
_EDGE = 0.159
# How many more lines a line costs if it straddles two, or if its boxes are half as wide.
_STRADDLE = 0.676
_NARROW = 0.534
# From a stage's release until it is full again, and what the epilogue's traffic adds at most.
_LOAD_LATENCY = 1900
_QUEUE_LATENCY = 900
# Memory's time grows by this power of the tiles' area over the product's.
_IMBALANCE = 0.5
# At its power limit the card slows down for every line that it moves.
_SERVE_ENERGY = 0.45
_READ_ENERGY = 0.188
# What each line along its length costs besides, in a tile that is at most 64 across.
_THIN_ENERGY = 0.15
# The bits that a multiprocessor multiplies in about 60 microseconds.
_HOT_BITS = 6.5e9
# fp8 waits for each step's sums, which another warpgroup cannot hide in ping-pong.
_PROMOTION = 1.06
_PINGPONG_PROMOTION = 2.0

# For each of an epilogue's instructions, and for each tile.
_COOPERATIVE_INSTRUCTION = 3.3
_PINGPONG_INSTRUCTION = 4.5
_INSTRUCTION_ENERGY = 0.3
_COOPERATIVE_TILE = 300
_PINGPONG_TILE = 180
# The share of its memory time that a cooperative epilogue waits for, and what deferring leaves.
_BURST = 0.476
_DEFERRED = 0.284
# Instructions: for each byte of an element, for each slice of a row, and for a store without TMA.
_BYTE = 0.264
_SLICE = 89
_NARROW_ACCESS = 13
_REDUCTION = 3.0

# The portable loops: 16-bit products a cycle, bytes a cycle from L2, and latencies.
_MMA_RATE = 1400
_COPY_RATE = 28
_COPY_LATENCY = 620
_PORTABLE_STEP = 130
_PORTABLE_TILE = 300
# cp.async streams faster than TMA from many blocks on a multiprocessor, and slower from one.
_PORTABLE_MEMORY = 0.92
_LONE_BLOCK = 0.17


@dataclass(frozen=True)
class _Work:
    tiles: int
    steps: float
    # Of the operands and the results, each counted once.
    bytes: float
    # The epilogue's share of them.
    burst: float


def seconds(problem: Problem, tiling: Tiling, device: Device) -> float:
    memory_rate, cycles = _memory_rate(device), 0.0
    if tiling.kernel == "hopper":
        copied = [t.bytes(problem.batch) for t in (problem.a, *problem.b) if tma.needs_copy(t)]
        cycles += sum(_SUM_LAUNCH + 2 * size / memory_rate for size in copied)
    if tiling.split_k > 1:
        partials = tiling.split_k * problem.products * problem.accumulator.itemsize
        elements = math.prod(problem.batch) * problem.m * problem.n
        traffic = elements * partials / _PARTIALS_SPEED + _epilogue_bytes(problem)
        cycles += _SUM_LAUNCH + traffic / memory_rate
        problem = first_half(problem, tiling.split_k)

    work = _work(problem, tiling)
    model = _hopper_cycles if tiling.kernel == "hopper" else _portable_cycles
    return (cycles + model(problem, tiling, device, work, work.bytes / memory_rate)) / _CLOCK


def hopper_blocks(problem: Problem, tiling: Tiling, device: Device) -> int:
    """One for each multiprocessor, unless memory alone sets the pace.

    Multiprocessors get unequal shares of its bandwidth, so the GPU then deals out short blocks.
    """
    size, work = math.prod(tiling.cluster), _work(problem, tiling)
    clusters = device.multiprocessors // size
    if work.bytes / _memory_rate(device) > 1.5 * _hopper_cycles(problem, tiling, device, work, 0):
        wanted = min(work.tiles // 4, int(work.bytes) // _BLOCK_BYTES) // size
        clusters = wanted if wanted > 4 * clusters else clusters
    return min(grid_for(problem, tiling).units, clusters) * size


def _memory_rate(device: Device) -> float:
    return MEMORY_EFFICIENCY * device.memory_bytes_per_second / _CLOCK


def _overlap(*cycles: float) -> float:
    """Work that runs at the same time takes a little longer than its slowest part."""
    return float(sum(part**6 for part in cycles) ** (1 / 6))


def _epilogue_bytes(problem: Problem) -> float:
    tensors = [t for t in (*problem.operands, *problem.results) if isinstance(t, Tensor)]
    return sum(tensor.bytes(problem.batch) for tensor in tensors)


def _work(problem: Problem, tiling: Tiling) -> _Work:
    grid = grid_for(problem, tiling)
    steps: float = divide_up(divide_up(problem.k, tiling.tile_k), tiling.split_k)
    if problem.grouped_axis == "m":
        groups = min(problem.m, problem.batch[-1])
        units = [math.ceil(size * problem.m / groups / grid.height) for size in _GROUP_SIZES]
        grid = replace(grid, unit_rows=groups * sum(units) // len(units))
    elif problem.grouped_axis == "k":
        # On average, a group's last step is half full.
        steps = max(1, problem.k / problem.batch[-1] / tiling.tile_k + 0.5)
    factors = sum(tensor.bytes(problem.batch) for tensor in (problem.a, *problem.b))
    total = factors + _epilogue_bytes(problem)
    return _Work(grid.units * math.prod(tiling.cluster), steps, total, 1 - factors / total)


def _epilogue_instructions(problem: Problem, tiling: Tiling) -> float:
    """For each element of a thread."""
    moves, by_tma = 0.0, ports.stores_by_tma(problem, tiling)
    for tensor in (*problem.operands, *problem.results):
        if isinstance(tensor, Partials):
            moves += _REDUCTION
        elif tensor.is_dense:
            moves += _BYTE * tensor.dtype.itemsize
            if not (by_tma and ports.suits_tma(tensor)):
                moves += _NARROW_ACCESS * (1 / tensor.alignment + 8 / tiling.slice_columns)
    return problem.epilogue_weight + moves + _SLICE / tiling.slice_columns


@dataclass(frozen=True)
class _Lines:
    """What a step brings of one factor to a block, weighted by how slow each line is."""

    loaded: float
    # With zeros: on average, and in the tile at the edge.
    filled: float
    most_filled: float
    # How many blocks share the work.
    sharers: int


def _lines(tensor: Tensor, tiling: Tiling, rows: int, blocks: int, count: int) -> _Lines:
    """For `count` tiles of `rows`, where a cluster has `blocks` along them."""
    sharers = math.prod(tiling.cluster) // blocks
    covered = round_up(tensor.rows, rows * blocks)
    inside = tensor.rows / covered
    pitch = (
        _LINE_BYTES if tma.needs_copy(tensor) else tensor.leading_dimension * tensor.dtype.itemsize
    )
    weight = float(count)
    if not tensor.rows_contiguous and not tma.needs_transposing(tensor):
        weight *= 1 + _NARROW * (64 / tma.box(tensor, tiling, rows, 1)[0] - 1)
    straddling = 1 + _STRADDLE * (1 - math.gcd(pitch, _LINE_BYTES) / _LINE_BYTES)
    most = min(covered - tensor.rows, rows / sharers)
    return _Lines(
        weight * straddling * rows * inside,
        weight * rows * (1 - inside) / sharers,
        weight * most,
        sharers,
    )


def _heat(problem: Problem, device: Device) -> float:
    """From 0 to 1: how surely a product of this size runs at the power limit."""
    products = problem.m * problem.n * problem.k * problem.products
    products *= 1 if problem.groups else math.prod(problem.batch)
    return min(1, products * bits(problem.a.dtype) / device.multiprocessors / _HOT_BITS)


def _hopper_cycles(
    problem: Problem, tiling: Tiling, device: Device, work: _Work, memory: float
) -> float:
    width, (rows, columns) = tiling.tile_n * problem.products, tiling.cluster
    height, is_pingpong = tma.loaded_rows(problem, tiling), tiling.schedule == "pingpong"
    a = _lines(problem.a, tiling, height, rows, 1)
    b = _lines(problem.b[0], tiling, tiling.tile_n, columns, problem.products)
    asked = a.loaded / a.sharers + b.loaded / b.sharers
    received = sum(x.loaded * (_MULTICAST if x.sharers > 1 else _RECEIVE) for x in (a, b))
    # Each instruction reads its 64 rows of A and all of B from shared memory.
    reads = tiling.tile_m / 64 * (64 + width)
    tensor_cores = max(tiling.tile_m * width / 32, reads)
    if problem.a.dtype in FLOAT8S:
        tensor_cores *= _PINGPONG_PROMOTION if is_pingpong else _PROMOTION
    thin = _THIN_ENERGY * max(tiling.tile_m, width) * (min(tiling.tile_m, width) <= 64)
    energy = _heat(problem, device) * (_SERVE_ENERGY * asked + _READ_ENERGY * reads + thin)
    elements = tiling.share.rows * tiling.share.columns / 32
    instructions = elements * _epilogue_instructions(problem, tiling)
    slots = device.multiprocessors // (rows * columns) * rows * columns
    full, rest = divmod(work.tiles - 1, slots)
    if full > 2 and not problem.groups:
        # Tiles that an edge cuts short leave their blocks with less to move than others.
        covered = work.tiles * height * tiling.tile_n / math.prod(problem.batch)
        memory *= (covered / (problem.m * problem.n)) ** _IMBALANCE
    # Loads wait longer behind the epilogue's traffic.
    load = min(1, work.burst * memory * slots / (work.tiles * work.steps * tensor_cores))
    latency = (_LOAD_LATENCY + _QUEUE_LATENCY * load) / (tiling.stages - 0.5)

    def main_loop(busy: float, filled: float) -> float:
        return work.steps * _overlap(
            tensor_cores + busy * energy,
            _ASK * asked + _FILL * filled,
            (_CLUSTER_SERVE if rows * columns > 1 else _SERVE) * busy * asked,
            received,
            latency,
        )

    def wave(tiles: int, is_last: bool) -> float:
        main, traffic = main_loop(tiles / slots, a.filled + b.filled), memory * tiles / work.tiles
        if not is_pingpong:
            # All blocks reach their epilogues together, and then wait for memory.
            stores = _COOPERATIVE_TILE + _BURST * work.burst * traffic
            if not is_last and hopper.deferred_slices(problem, tiling):
                stores *= _DEFERRED
            return _overlap(main + _COOPERATIVE_INSTRUCTION * instructions + stores, traffic)
        both = main + _PINGPONG_INSTRUCTION * instructions + _PINGPONG_TILE
        if is_last:
            return _overlap(both, traffic)
        return _overlap(main + _INSTRUCTION_ENERGY * instructions, both / 2, traffic)

    # The kernel lasts as long as the block with the most tiles at an edge.
    slowest = main_loop(1, a.most_filled + b.most_filled) - main_loop(1, a.filled + b.filled)
    edge = _EDGE * max(0, slowest) * math.sqrt(full + 1)
    start = _HOPPER_LAUNCH + _CLUSTER_LAUNCH * (rows * columns > 1)
    return start + edge + full * wave(slots, is_last=False) + wave(rest + 1, is_last=True)


def _portable_cycles(
    problem: Problem, tiling: Tiling, device: Device, work: _Work, memory: float
) -> float:
    share = tiling.share
    if tiling.kernel == "simt":
        rate = 128.0 / (2 if problem.accumulator == FLOAT64 else 1)
    else:
        width = bits(portable.inputs(problem, device)[0])
        rate = 128.0 if width == 64 else _MMA_RATE * 16 / width
        if width == 64 and device.capability not in (80, 90):
            rate = 16.0
    # A warp's loads from shared memory go with the perimeter of its tile.
    rate /= 1 + 6 / share.rows + 6 / (share.columns * problem.products)
    arithmetic = tiling.tile_m * tiling.tile_n * problem.products * tiling.tile_k / rate
    loads = 0.0
    for tensor, rows in [(problem.a, tiling.tile_m)] + [(b, tiling.tile_n) for b in problem.b]:
        elements = min(rows, tensor.rows) * tiling.tile_k
        loads += elements * max(bits(tensor.dtype) / 8 / _COPY_RATE, 1 / 12 / tensor.alignment)

    tiles = divide_up(work.tiles, device.multiprocessors)
    registers = portable.threads(tiling) * (problem.accumulator_registers(share) + 96)
    room = min(65536 // registers, device.shared_bytes // portable.shared_bytes(problem, tiling))
    resident = max(1, min(tiles, room))
    latency = _COPY_LATENCY / (tiling.stages - 1) / resident
    main = work.steps * (_overlap(arithmetic, loads, latency) + _PORTABLE_STEP)
    epilogue = tiling.tile_m * tiling.tile_n * _epilogue_instructions(problem, tiling) / 100
    busy = tiles * (main + epilogue + _PORTABLE_TILE / resident)
    return _PORTABLE_LAUNCH + _overlap(busy, (_PORTABLE_MEMORY + _LONE_BLOCK / resident) * memory)
