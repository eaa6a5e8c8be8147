"""How the `hopper` main loop loads its factors: the copies that TMA needs, and its boxes."""

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels.problem import Problem, Tensor
from jax_cutlass._kernels.tiling import Tiling


def needs_transposing(factor: Tensor) -> bool:
    """Whether the factor must first be copied so that K is its contiguous axis.

    wgmma transposes only 16-bit elements, and TMA cannot start a group in the middle of 16 bytes.
    """
    return not factor.rows_contiguous and (bits(factor.dtype) != 16 or factor.has_ragged_lines)


def needs_copy(factor: Tensor) -> bool:
    """Whether the kernel reads a padded or transposed copy."""
    return not factor.is_aligned or needs_transposing(factor)


def copy_pitch(tensor: Tensor, length: int) -> int:
    """The elements from one row to the next, in a copy whose rows hold `length`.

    Long rows start on 128 bytes, as a load that straddles two lines of L2 takes twice as long.
    """
    line = 8 * tensor.vector_length
    return round_up(length, line if length > 4 * line else tensor.vector_length)


def loaded_rows(problem: Problem, tile_m: int, sharers: int) -> int:
    """How many rows of A's tile to load. Fewer for a small M, as TMA is slow to fill in zeros."""
    if not (problem.a.rows_contiguous or needs_transposing(problem.a)):
        return tile_m
    return min(tile_m, round_up(problem.m, 8 * sharers))


def overhangs(problem: Problem, tile_n: int, sharers: int) -> list[int]:
    """How many columns TMA could load beyond a tile, the fastest first.

    Narrow boxes are slow, so a tile of 152 columns loads three boxes of 64 if there is room. The
    two Bs of a pair lie end to end, and cannot overhang.
    """
    b = problem.b[0]
    if b.rows_contiguous or needs_transposing(b):
        steps = [8 * sharers]
    elif b.is_gathered:
        steps = [64]
    else:
        steps = [16] if tile_n <= 32 else [64, 32, 16]
    found = dict.fromkeys(-tile_n % step for step in steps)
    return [
        columns
        for columns in found
        if (problem.products == 1 or not columns) and divides(b, tile_n + columns, sharers)
    ]


def divides(tensor: Tensor, rows: int, sharers: int) -> bool:
    """Whether this many blocks can load equal parts of a tile: whole boxes, or ranges of K."""
    if tensor.is_gathered:
        # cp.async has no multicast.
        return sharers == 1
    if tensor.rows_contiguous or needs_transposing(tensor):
        return rows % (8 * sharers) == 0
    return sharers != 3 or rows // box_width(rows) % sharers == 0


def box_width(rows: int) -> int:
    return next(width for width in (64, 32, 16) if rows % width == 0)


def box(tensor: Tensor, tiling: Tiling, rows: int, sharers: int) -> tuple[int, int]:
    """The (rows, columns) of the boxes that TmaLoadStream asks for."""
    if tensor.rows_contiguous:
        return rows // sharers, tiling.tile_k
    width = box_width(rows)
    return width, tiling.tile_k // (sharers if rows // width % sharers else 1)
