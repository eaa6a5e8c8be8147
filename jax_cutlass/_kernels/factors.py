"""A factor as C++ sees it, and how finely a kernel must read its scales."""

import math

from jax_cutlass._base.dtypes import CPP_NAMES, bits
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.problem import VECTOR_BITS, Factor, Problem, Tensor

# The rows and columns of a cell in which a factor's scale does not change.
Step = tuple[int, int]

_LOADING_THREADS = 96
# What one of those has for the scales of a stage.
MOST_SCALE_REGISTERS = 22
# With longer blocks, a stage has too few scales in a row to make a vector.
_LONGEST_VECTORISED_BLOCK = 64
# What a stage's table holds beside its entries.
_EXTRA_BYTES = {"codebook": 64, "tensor_scale": 16}
_EXTRA_TYPES = {"codebook": "Codebook", "tensor_scale": "TensorScale"}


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


def blocked_tensors(factor: Factor) -> tuple[Tensor, ...]:
    """The scales and any zero points."""
    is_per_matrix = factor.scales and factor.scales.extra in _EXTRA_TYPES
    return factor.scale_tensors[: 1 if is_per_matrix else 2]


def scale_vector(factor: Factor) -> int:
    """How many of a row's scales one load can bring, if its buffer starts at a whole vector."""
    if factor.scales is None or len(blocked_tensors(factor)) != 1:
        return 1
    scale, (rows, depth) = factor.scale_tensors[0], factor.scales.block
    is_short = 0 < depth <= _LONGEST_VECTORISED_BLOCK
    if not is_short or rows != 1 or scale.column_stride != 1 or bits(scale.dtype) < 8:
        return 1
    most = VECTOR_BITS // bits(scale.dtype)
    return math.gcd(most, scale.columns, scale.row_stride, *scale.batch_strides)


def factor_type(
    factor: Factor, step: Step = (1, 1), element: str | None = None, vector: int = 1
) -> str:
    """`vector` is the number of scales that a ScaleTable loads at once."""
    arguments = [element or CPP_NAMES[factor.dtype], ports.layout_name(factor), factor.alignment]
    if scales := factor.scales:
        names = [CPP_NAMES[tensor.dtype] for tensor in blocked_tensors(factor)] + ["Absent"] * 2
        shapes = [f"Shape<{rows}, {columns}>" for rows, columns in (scales.block, step)]
        parts = [CPP_NAMES[scales.dtype], *names[:2], *shapes]
        if scales.extra in _EXTRA_TYPES or vector > 1:
            parts += [_EXTRA_TYPES.get(scales.extra or "", "Absent"), str(vector)]
        arguments.append(f"Scaling<{', '.join(parts)}>")
    plain = f"Factor<{', '.join(map(str, arguments))}>"
    wrapper = "Gathered" if factor.is_gathered else "Alternating" if factor.alternates else None
    return f"{wrapper}<{plain}>" if wrapper else plain


def table_size(
    factor: Factor, tile: tuple[int, int], step: Step, vector: int = 1
) -> tuple[int, int]:
    """Of a C++ ScaleTable: its bytes, and the registers with which a thread loads it."""
    entries, words = math.prod(tile) // math.prod(step), len(blocked_tensors(factor))
    size = round_up(4 * words * entries, 16)
    size += _EXTRA_BYTES.get(factor.scales.extra or "", 0) if factor.scales else 0
    if vector > 1:
        words = divide_up(vector * bits(factor.scale_tensors[0].dtype), 32)
    return size, words * divide_up(entries // vector, _LOADING_THREADS)
