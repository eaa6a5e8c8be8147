"""Predicts a `hopper` kernel's time.

Tiles run in waves, one on each multiprocessor. A step of the main loop takes as long as the slowest
of the tensor cores, TMA, L2 and the loads' latency. profiles/profile.py describes the constants.
"""

import functools
import math
from typing import NamedTuple

from jax_cutlass._base.dtypes import FLOAT8S, bits
from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import (
    LINE_BYTES,
    SECTOR_BYTES,
    epilogue_instructions,
    overlap,
    straddling,
)
from jax_cutlass._kernels.families.hopper import scales, tma, wgmma
from jax_cutlass._kernels.families.hopper.tilings import deferred_slices
from jax_cutlass._kernels.problem import Problem, Tensor
from jax_cutlass._kernels.profiles.profile import HopperCosts
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._kernels.work import Work


def blocks(work: Work, device: Device) -> int:
    """One for each multiprocessor, unless memory alone sets the pace.

    Multiprocessors get unequal shares of its bandwidth, so the GPU then deals out short blocks.
    """
    size = math.prod(work.tiling.cluster)
    clusters = device.resident_clusters(size)
    if work.bytes / device.memory_bytes_per_cycle > 1.5 * cycles(work, device, memory=0):
        wanted = min(work.tiles // 4, int(work.bytes // device.profile.rates.block_bytes)) // size
        clusters = wanted if wanted > 4 * clusters else clusters
    return min(work.grid.units, clusters) * size


class _Lines(NamedTuple):
    """The 128-byte lines of one factor that a block loads in one step of K.

    A slow line, such as one that straddles two of L2's, counts as more than one.
    """

    requested: float
    served: float
    # Lines beyond the matrix, which TMA fills with zeros: on average, and in the last tile.
    filled: float
    most_filled: float
    # How many blocks of a cluster share these lines, each requesting its part.
    sharers: int


@functools.lru_cache(maxsize=256)
def _lines(
    problem: Problem, side: int, rows: int, loaded: int, cluster: tuple[int, int], device: Device
) -> _Lines:
    """For A (side 0) or all the Bs (side 1). A tile has `rows` rows, and TMA loads `loaded`."""
    tensor, costs = problem.factors[side], device.profile.hopper
    count, blocks, sharers = problem.products if side else 1, cluster[side], cluster[1 - side]
    covered = round_up(tensor.rows, rows * blocks)
    inside = tensor.rows / covered
    if not side and problem.grouped_axis == "m":
        # A group's tile may start at any row, and so may end beyond the matrix.
        inside = 1 - rows * blocks / (2 * covered)
    start = 0 if tma.needs_copy(tensor) else tensor.leading_dimension * tensor.dtype.itemsize
    weight = count * loaded / rows
    if not tensor.rows_contiguous and not tma.needs_transposing(tensor):
        weight *= 1 + costs.narrow_box * (64 / tma.box_width(loaded) - 1)
        # Lines run along the rows here, so each tile starts where the last one ends.
        start = math.gcd(start, rows * tensor.dtype.itemsize * (tensor.rows > rows))
    crossed = straddling(math.gcd(start, LINE_BYTES), costs)
    most = min(covered - tensor.rows, rows / sharers)
    return _Lines(
        weight * rows * inside * (1 + costs.straddle * crossed),
        weight * rows * inside * (1 + costs.served_straddle * crossed),
        weight * rows * (1 - inside) / sharers,
        weight * most,
        sharers,
    )


class _Slices(NamedTuple):
    """What one tile's epilogue asks of memory."""

    # Of TMA's boxes, which are a slice each.
    lines: float
    # Cycles for which a warp waits for its operands.
    waits: float
    # The share of the matrices whose lines end in the middle of a sector.
    split_sectors: float


def _slices(problem: Problem, tiling: Tiling, costs: HopperCosts) -> _Slices:
    strip, columns = tiling.warp_tile.strip_rows, tiling.slice_columns
    count = tiling.warp_tile.rows // strip * tiling.warp_tile.columns // columns
    operands, results = (
        [tensor for tensor in own if isinstance(tensor, Tensor) and tensor.is_dense]
        for own in (problem.operands, problem.results)
    )
    lines = waits = split = 0.0
    for tensor in operands + results:
        length = columns if tensor.rows_contiguous else strip
        lines += tiling.tile_m * tiling.tile_n / length
        split += math.gcd(tensor.leading_dimension, length) * tensor.dtype.itemsize < SECTOR_BYTES
    for tensor in operands:
        # The operands of a slice arrive together, so each further one adds less.
        waits += (
            costs.operand_latency * (count - tiling.lookahead) / tiling.lookahead
            if tiling.lookahead and ports.suits_tma(tensor)
            else costs.direct_latency * count
        ) / math.sqrt(len(operands))
    return _Slices(lines, waits, split / max(1, len(operands + results)))


@functools.lru_cache(maxsize=256)
def _heat(problem: Problem, device: Device) -> float:
    """From 0 to 1: how surely a product of this size runs at the power limit."""
    products = problem.m * problem.n * problem.k * problem.products
    products *= 1 if problem.groups else math.prod(problem.batch)
    return min(
        1,
        products * bits(problem.a.dtype) / device.multiprocessors / device.profile.hopper.hot_bits,
    )


def _scaling(problem: Problem, tiling: Tiling, costs: HopperCosts) -> float:
    """What block scales add to a step of K."""
    if not problem.has_scales:
        return 0
    run = scales.steps(problem, tiling)[1][0]
    runs = tiling.tile_m * tiling.tile_n * problem.products / run * bool(problem.b[0].scales)
    table = costs.table_byte * scales.table_bytes(problem, tiling)
    return table + runs * (costs.column_scale if run == 1 else costs.run_scale)


def cycles(work: Work, device: Device, memory: float) -> float:
    """`memory` is the cycles that device memory needs for the kernel's traffic."""
    problem, tiling, costs = work.problem, work.tiling, device.profile.hopper
    epilogue_share = 1 - problem.factor_bytes / work.bytes
    width, (rows, columns) = tiling.tile_n * problem.products, tiling.cluster
    height = tma.loaded_rows(problem, tiling.tile_m, columns)
    is_pingpong = tiling.warp_schedule == "pingpong"
    a = _lines(problem, 0, height, height, tiling.cluster, device)
    b = _lines(problem, 1, tiling.tile_n, tiling.loaded_n, tiling.cluster, device)
    slices, doublings = _slices(problem, tiling, costs), math.log2(rows * columns)
    requested = a.requested / a.sharers + b.requested / b.sharers
    asked = a.served / a.sharers + b.served / b.sharers
    received = sum(x.served * (costs.multicast if x.sharers > 1 else costs.receive) for x in (a, b))
    gathered = height * problem.a.is_gathered + tiling.loaded_n * problem.b[0].is_gathered
    # Each instruction reads its 64 rows of A and its columns of B from shared memory.
    reads = tiling.tile_m / 64 * (64 * width / wgmma.width(problem, tiling.tile_n) + width)
    tensor_cores = max(tiling.tile_m * width * 64 / device.profile.rates.wgmma, reads)
    if problem.a.dtype in FLOAT8S:
        tensor_cores *= costs.pingpong_promotion if is_pingpong else costs.promotion
        tensor_cores += _scaling(problem, tiling, costs)
    thin = costs.thin_energy * max(tiling.tile_m, width) * (min(tiling.tile_m, width) <= 64)
    energy = _heat(problem, device) * (
        costs.serve_energy * asked + costs.read_energy * reads + thin
    )
    elements = tiling.warp_tile.rows * tiling.warp_tile.columns / 32
    instructions = elements * epilogue_instructions(problem, tiling, device)
    slots = device.resident_clusters(rows * columns) * rows * columns
    full, rest = divmod(work.tiles - 1, slots)
    if full > 2 and not problem.groups:
        # Tiles that an edge cuts short leave their blocks with less to move than others.
        covered = work.tiles * height * tiling.tile_n / math.prod(problem.batch)
        memory *= (covered / (problem.m * problem.n)) ** costs.imbalance
    memory *= 1 + costs.split_store * epilogue_share * slices.split_sectors
    # Loads wait longer behind the epilogue's traffic.
    load = min(1, epilogue_share * memory * slots / (work.tiles * work.steps * tensor_cores))
    latency = costs.load_latency + costs.queue_latency * load + costs.cluster_latency * doublings
    moves = slices.waits + costs.slice_line * slices.lines

    def main_loop(busy: float, filled: float) -> float:
        return work.steps * overlap(
            tensor_cores + busy * energy,
            costs.request * (requested + costs.slice_request * slices.lines / work.steps)
            + costs.zero_fill * filled,
            (costs.cluster_serve if rows * columns > 1 else costs.serve) * busy * asked,
            received,
            costs.gather * gathered,
            latency / (tiling.stages - 0.5),
        )

    def wave(tiles: int, is_last: bool) -> float:
        main, traffic = main_loop(tiles / slots, a.filled + b.filled), memory * tiles / work.tiles
        own = instructions * (costs.last_instruction if is_last else 1)
        if not is_pingpong:
            # All blocks reach their epilogues together, and then wait for memory.
            stores = costs.cooperative_tile + costs.burst * epilogue_share * traffic
            if not is_last and deferred_slices(problem, tiling):
                stores *= costs.deferred
            epilogue = costs.cooperative_instruction * own + moves + stores
            return overlap(main + epilogue, traffic)
        both = main + costs.pingpong_instruction * own + moves + costs.pingpong_tile
        if is_last:
            return overlap(both, traffic)
        return overlap(main + costs.instruction_energy * instructions, both / 2, traffic)

    # The kernel lasts as long as the block with the most tiles at an edge.
    slowest = main_loop(1, a.most_filled + b.most_filled) - main_loop(1, a.filled + b.filled)
    edge = costs.edge * max(0, slowest) * math.sqrt(full + 1)
    start = costs.launch + costs.cluster_launch * doublings
    return start + edge + full * wave(slots, is_last=False) + wave(rest + 1, is_last=True)
