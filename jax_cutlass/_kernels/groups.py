"""Grouped problems, and the launch that tells their scheduler where each group starts."""

import math
from dataclasses import replace
from typing import Literal

from jax_cutlass._base.dtypes import INT32
from jax_cutlass._kernels.plan import Field, Launch, tensor_fields
from jax_cutlass._kernels.problem import Groups, Problem, Tensor
from jax_cutlass._kernels.source import Footprint, group_table_source


def with_groups(problem: Problem, axis: Literal["m", "k"], sizes: Tensor) -> Problem:
    """Makes the last batch axis count groups, which divide M or K.

    `sizes` is int32, with a row of sizes for each matrix of the other batch axes.

    Along M, each row takes its group's B and operands. A and the results have the stride 0 along
    the groups. Rows beyond the last group have a product of zero, and take one more entry than
    there are groups from each operand that varies along the groups, which must be a vector.

    Along K, each group has a result of its own, and A and B have the stride 0 along the groups.
    """

    def cut(tensor: Tensor, along_rows: bool) -> Tensor:
        return replace(tensor, has_ragged_lines=tensor.rows_contiguous != along_rows)

    groups = Groups(axis, sizes)
    if axis == "k":
        b = tuple(cut(tensor, along_rows=False) for tensor in problem.b)
        return replace(problem, groups=groups, a=cut(problem.a, along_rows=False), b=b)
    return replace(
        problem,
        groups=groups,
        a=cut(problem.a, along_rows=True),
        operands=tuple(cut(tensor, along_rows=True) for tensor in problem.operands),
        results=tuple(
            cut(result, along_rows=True) if isinstance(result, Tensor) else result
            for result in problem.results
        ),
    )


def table_bytes(problem: Problem) -> int:
    return 8 * math.prod(problem.batch[:-1]) * (problem.batch[-1] + 2)


def table_launch(problem: Problem, unit_height: int, buffer: int) -> Launch:
    assert problem.groups
    *outer, count = problem.batch
    strides = tuple(2 * (count + 2) * math.prod(outer[i + 1 :]) for i in range(len(outer) + 1))
    table = Tensor(buffer, INT32, count + 2, 2, 2, 1, strides)
    length = problem.m if problem.groups.axis == "m" else problem.k
    matrices = math.prod(outer)
    fields: list[Field] = [length, count, unit_height, *outer, 1]
    fields += tensor_fields(problem.groups.sizes) + 2 * tensor_fields(table)
    fields += [matrices, 1, 1, 1, 0]
    footprint = Footprint(threads=32, shared_bytes=0, parameter_bytes=8 * len(fields))
    source = group_table_source(len(problem.batch), footprint)
    return Launch(source, matrices, footprint.threads, 1, 0, tuple(fields))
