"""A factor as C++ sees it, and how finely a kernel must read its scales."""

import math

from jax_cutlass._base.dtypes import CPP_NAMES
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.problem import Factor, Problem

# The rows and columns of a cell in which a factor's scale does not change.
Step = tuple[int, int]

_LOADING_THREADS = 96
# What one of those has for the scales of a stage.
MOST_SCALE_REGISTERS = 22


def scale_step(
    factor: Factor, tile: tuple[int, int], ragged_axis: int | None = None, least: Step = (1, 1)
) -> Step:
    """The largest cells, in every tile of this shape, that lie within one block each.

    Along `ragged_axis` a tile may start anywhere. A length that is no multiple of `least` is 1.
    """

    def length(axis: int) -> int:
        block = factor.scales.block[axis] if factor.scales else 0
        common = 1 if block and axis == ragged_axis else math.gcd(block, tile[axis])
        return 1 if block and common % least[axis] else common

    return length(0), length(1)


def ragged_axes(problem: Problem) -> tuple[int | None, int | None]:
    """The axis that groups divide, in A and in the Bs."""
    axis = None if problem.trims_groups else problem.grouped_axis
    return {"m": (0, None), "k": (1, 1), None: (None, None)}[axis]


def factor_type(factor: Factor, step: Step = (1, 1), element: str | None = None) -> str:
    arguments = [element or CPP_NAMES[factor.dtype], ports.layout_name(factor), factor.alignment]
    if scales := factor.scales:
        names = [CPP_NAMES[tensor.dtype] for tensor in scales.tensors] + ["Absent", "Absent"]
        shapes = [f"Shape<{rows}, {columns}>" for rows, columns in (scales.block, step)]
        arguments.append(f"Scaling<{', '.join([CPP_NAMES[scales.dtype], *names[:2], *shapes])}>")
    plain = f"Factor<{', '.join(map(str, arguments))}>"
    wrapper = "Gathered" if factor.is_gathered else "Alternating" if factor.alternates else None
    return f"{wrapper}<{plain}>" if wrapper else plain


def table_size(factor: Factor, tile: tuple[int, int], step: Step) -> tuple[int, int]:
    """Of a C++ ScaleTable: its bytes, and the registers with which a thread loads it."""
    entries, words = math.prod(tile) // math.prod(step), len(factor.scale_tensors)
    return round_up(4 * words * entries, 16), words * divide_up(entries, _LOADING_THREADS)
