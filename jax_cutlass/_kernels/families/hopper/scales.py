"""Which quantised factors the `hopper` main loop reads as stored, and their scales' tables."""

import functools
from dataclasses import replace

from jax_cutlass._base.dtypes import FLOAT8S, HALVES, bits
from jax_cutlass._kernels.factors import Step, ragged_axes, scale_step, table_size
from jax_cutlass._kernels.problem import Factor, Problem, Scales
from jax_cutlass._kernels.tiling import Tiling

# Of an fp8 instruction.
_DEPTH = 32


def promotes_scales(problem: Problem) -> bool:
    """Whether fp8 instructions can multiply the stored values, with scales on their sums."""
    return (problem.grouped_axis != "k" or problem.trims_groups) and all(
        factor.dtype in FLOAT8S
        and len(factor.scale_tensors) < 2
        and (factor.scales is None or factor.scales.block[1] % _DEPTH == 0)
        for factor in problem.factors
    )


@functools.lru_cache(maxsize=256)
def with_groups_trimmed(problem: Problem) -> Problem:
    """Lets fp8 factors that are contiguous along a grouped K be loaded in whole steps."""
    if problem.grouped_axis != "k" or not all(x.rows_contiguous for x in problem.factors):
        return problem
    a, *b = (replace(factor, has_ragged_lines=False) for factor in problem.factors)
    trimmed = replace(problem, a=a, b=tuple(b))
    return trimmed if promotes_scales(trimmed) and all(x.is_aligned for x in (a, *b)) else problem


def with_widening_as_scales(problem: Problem) -> Problem:
    """Gives a narrow factor that meets a 16-bit one a format with no tensors."""
    if not problem.widens:
        return problem
    widening = Scales(next(dtype for dtype in problem.nominal_dtypes if dtype in HALVES))
    a, *b = (
        replace(factor, scales=widening) if bits(factor.nominal_dtype) < 16 else factor
        for factor in problem.factors
    )
    return replace(problem, a=a, b=tuple(b))


def needs_dequantizing(problem: Problem) -> bool:
    return (problem.has_scales or problem.widens) and not promotes_scales(problem)


def steps(problem: Problem, tiling: Tiling) -> list[Step]:
    """Of the tables of A and of each B. A lane's two neighbouring columns have a scale each, or
    eight columns share one.
    """
    return [
        scale_step(factor, tile, axis, least=(8, _DEPTH))
        for (factor, tile), axis in zip(_tiles(problem, tiling), ragged_axes(problem), strict=False)
    ]


def table_bytes(problem: Problem, tiling: Tiling) -> int:
    """For one stage."""
    return sum(size for size, _ in tables(problem, tiling))


def tables(problem: Problem, tiling: Tiling) -> list[tuple[int, int]]:
    if not problem.has_scales:
        return []
    a, b = steps(problem, tiling)
    return [
        table_size(factor, tile, step)
        for (factor, tile), step in zip(_tiles(problem, tiling), (a, b, b), strict=False)
    ]


def _tiles(problem: Problem, tiling: Tiling) -> list[tuple[Factor, tuple[int, int]]]:
    of_b = [(b, (tiling.tile_n, tiling.tile_k)) for b in problem.b]
    return [(problem.a, (tiling.tile_m, tiling.tile_k)), *of_b]
