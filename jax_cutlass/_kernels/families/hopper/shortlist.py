"""Orders the `hopper` family's thousands of shapes by a rough cost, all at once in NumPy."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_cutlass._base.dtypes import FLOAT8S, bits
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.estimates import LINE_BYTES, instruction_terms, overlap, straddling
from jax_cutlass._kernels.families.hopper import tma, wgmma
from jax_cutlass._kernels.families.hopper.tilings import MOST_ACCUMULATORS, takes_steps_of_eight
from jax_cutlass._kernels.problem import BLOCK, Problem, Tensor
from jax_cutlass._kernels.profiles.profile import HopperCosts
from jax_cutlass._kernels.tiling import CLUSTERS, WARP_SCHEDULES, Request, changed

_TILES_M = (128, 256, 64, 192)
_TILES_N = range(8, 257, 8)
_LARGE_CLUSTERS_FOR_A_TILE = 2


@functools.lru_cache(maxsize=256)
def _table(request: Request) -> np.ndarray:
    """Five rows: the schedule's index, the tile and the cluster, for each shape."""
    choices = itertools.product(
        [WARP_SCHEDULES.index(request.schedule)] if request.schedule else range(2),
        [request.tile_m] if request.tile_m else _TILES_M,
        [request.tile_n] if request.tile_n else _TILES_N,
        [request.cluster] if request.cluster else CLUSTERS,
    )
    return np.array([(*rest, *cluster) for *rest, cluster in choices]).T


def shapes(problem: Problem, request: Request, device: Device) -> Iterator[Request]:
    """Fills in the tile, the schedule and the cluster in every way, the most promising first."""
    table = _table(request)
    for index in _order(_rough_cycles(problem, table, device), table, bool(request.cluster)):
        schedule, tile_m, tile_n, *cluster = table[:, index].tolist()
        yield changed(
            request,
            schedule=WARP_SCHEDULES[schedule],
            tile_m=tile_m,
            tile_n=tile_n,
            cluster=tuple(cluster),
        )


def _order(cycles: np.ndarray, table: np.ndarray, has_one_cluster: bool) -> np.ndarray:
    """The rough cost tells tiles apart better than clusters. So each tile comes with all the small
    clusters and its best large ones, and the other large ones come last.
    """
    shape = (-1, 1 if has_one_cluster else len(CLUSTERS))
    cycles, is_small = cycles.reshape(shape), (table[3] * table[4] <= 2).reshape(shape)
    places = np.where(is_small, np.inf, cycles).argsort(axis=1, kind="stable").argsort(axis=1)
    is_early = is_small | (places < _LARGE_CLUSTERS_FOR_A_TILE)
    best = np.broadcast_to(cycles.min(axis=1, keepdims=True), cycles.shape)
    return np.lexsort((best.ravel(), ~(is_early & np.isfinite(cycles)).ravel()))


def _lines(factor: Tensor, rows: np.ndarray, costs: HopperCosts) -> np.ndarray:
    """For a step of K, with those that straddle two of L2's counted as more."""
    size = factor.dtype.itemsize
    start = 0 if tma.needs_copy(factor) else factor.leading_dimension * size
    alignment = np.gcd(start, np.full(len(rows), LINE_BYTES))
    if not (factor.rows_contiguous or tma.needs_transposing(factor)):
        alignment = np.gcd(alignment, rows.astype(int) * size * (rows < factor.rows))
        rows = np.where(rows > 32, np.ceil(rows / 64) * 64, rows)
    crossed = straddling(alignment, costs)
    return rows * (1 + costs.straddle * costs.request / costs.cluster_serve * crossed)


def _rough_cycles(problem: Problem, table: np.ndarray, device: Device) -> np.ndarray:
    """Waves of tiles, each step as slow as the tensor cores or L2. Infinite if it cannot fit."""
    is_pingpong, tile_m, tile_n, rows, columns = table.astype(float)
    costs, width = device.profile.hopper, tile_n * problem.products
    matrices, m, k = math.prod(problem.batch), problem.m, problem.k
    if problem.groups:
        m, k = (max(1, size // problem.batch[-1]) for size in (m, k))
        m, k = (m, problem.k) if problem.grouped_axis == "m" else (problem.m, k)
    unit_rows = m / (tile_m * rows)
    # A group's last tile is half full on average.
    unit_rows = unit_rows + 0.5 if problem.grouped_axis == "m" else np.ceil(unit_rows)
    units = matrices * unit_rows * np.ceil(problem.n / (tile_n * columns))
    sizes = {size: device.resident_clusters(size) for size in map(math.prod, CLUSTERS)}
    slots = np.select([rows * columns == size for size in sizes], list(sizes.values()))

    a = _lines(problem.a, np.minimum(tile_m, m), costs) / columns
    b = problem.products * _lines(problem.b[0], tile_n, costs) / rows
    instruction = wgmma.width(problem, tile_n)
    reads = tile_m / 64 * (64 * width / instruction + width)
    tensor_cores = np.maximum(tile_m * width * 64 / device.profile.rates.wgmma, reads)
    if problem.a.dtype in FLOAT8S:
        tensor_cores *= np.where(is_pingpong, costs.pingpong_promotion, costs.promotion)
    serve = np.where(rows * columns > 1, costs.cluster_serve, costs.serve)
    latency = (costs.load_latency + costs.cluster_latency * np.log2(rows * columns)) / 8
    step = overlap(tensor_cores + costs.serve_energy * (a + b), serve * (a + b), latency)
    gathered = np.minimum(tile_m, m) * problem.a.is_gathered + tile_n * problem.b[0].is_gathered
    step = overlap(step, costs.gather * gathered)
    steps = math.ceil(k * bits(problem.a.dtype) / 1024)

    # A slice's columns are the greatest power of two that divides the tile's, up to 64.
    slice_columns = np.gcd(table[2], 64)
    elements = tile_m * tile_n / np.where(is_pingpong, 128, 256)
    flat, narrow = instruction_terms(problem, device, stores_by_tma=problem.grouped_axis != "m")
    each = np.where(is_pingpong, costs.pingpong_instruction, costs.cooperative_instruction)
    waits = costs.operand_latency / 2 * any(tensor.is_dense for tensor in problem.operands)
    epilogue = elements * (each * (flat + narrow / slice_columns) + waits / slice_columns)
    waves, main = np.ceil(units / slots), steps * step
    wave = np.where(is_pingpong, overlap(main, (main + epilogue) / 2), main + epilogue)
    epilogue *= costs.last_instruction
    memory = np.array(problem.factor_bytes / device.memory_bytes_per_cycle)
    whole = overlap((waves - 1) * wave + main, memory) + epilogue
    splits = np.maximum(1, np.minimum(np.floor(slots / units), steps // 4))
    # The partial sums of up to a wave of tiles are written and read again.
    partials = (
        8 * np.minimum(units * splits, slots) * rows * columns * np.minimum(tile_m, m) * width
    )
    adding = device.profile.memory.small_launch + partials / device.memory_bytes_per_cycle
    split = overlap(np.maximum(units / slots * wave, main / splits), memory) + adding
    cycles = whole if problem.groups else np.minimum(whole, split)

    warp_rows = tile_m / np.where(is_pingpong, 4, 8)
    registers = (warp_rows * width + 16 * (problem.a.dtype in FLOAT8S) * instruction) / 32
    fits = (warp_rows % 16 == 0) & (width <= 256) & (registers <= MOST_ACCUMULATORS)
    fits &= takes_steps_of_eight(problem) | (tile_n % 16 == 0)
    fits &= (tile_n % BLOCK == 0) | (not problem.quantizes_results)
    fits &= (columns != 3) | (tile_m == 192) | (m < tile_m)
    fits &= (columns == 1) | (not problem.a.is_gathered)
    fits &= (rows == 1) | (not problem.b[0].is_gathered)
    cycles *= 1 + device.profile.rates.doubt * (rows * columns > 2)
    return np.where(fits, cycles + costs.cluster_launch * np.log2(rows * columns), np.inf)
