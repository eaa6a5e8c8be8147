"""The schedule of a grouped product, whose groups' sizes only the device knows.

The sizes become a table of where each group starts, in which the scheduler looks each tile up. A
persistent kernel's blocks build that table in shared memory. Otherwise a small kernel writes it.
"""

import math
from dataclasses import replace
from typing import Literal

from jax_cutlass._base.dtypes import INT32
from jax_cutlass._base.integers import divide_up
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.grid import grid_for
from jax_cutlass._kernels.parameter import Field, Pointer, gemm_parameter, scheduler_members
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import AnyTensor, Groups, Problem, Tensor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.schedules.interface import Schedule
from jax_cutlass._kernels.source import Source, kernel_text
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError
from jax_cutlass._kernels.work import Work

# Assumed: groups' sizes over their mean, from a router that balances its experts.
_RELATIVE_SIZES = (0.88, 0.96, 1.04, 1.12)
_TABLE_THREADS = 32
# The most groups that a lane holds in registers, when a block builds its own table.
_LONGEST_RUN = 17


class Grouped(Schedule):
    def tilings(
        self, problem: Problem, shape: Request, family: Family, device: Device
    ) -> list[Tiling]:
        if not problem.groups:
            return []
        if shape.split_k not in (None, 1) or shape.split_in_cluster:
            raise UnfitError("a grouped product does not split K")
        return [family.tiling_for(problem, shape, device)]

    def owns(self, problem: Problem, tiling: Tiling) -> bool:
        return problem.groups is not None

    def cycles(self, problem: Problem, tiling: Tiling, family: Family, device: Device) -> float:
        return family.cycles(_expected_work(problem, tiling), device)

    def add_launches(
        self, recipe: Recipe, problem: Problem, tiling: Tiling, family: Family, device: Device
    ) -> None:
        assert problem.groups
        *outer, count = problem.batch
        work, sizes = _expected_work(problem, tiling), problem.groups.sizes
        outline = family.outline(work, device)
        # Two int32 for each group, for the rows that are left over, and for the end.
        size, run = 8 * (count + 2), divide_up(count + 2, _TABLE_THREADS)
        members: dict[str, Field] = {"groups": count}
        if (
            outline.kernel == "HopperKernel"
            and outline.blocks <= device.multiprocessors
            and outline.shared_bytes + size <= device.shared_bytes
            and math.prod(outer) == 1
            and run <= _LONGEST_RUN
        ):
            table = f"SharedGroupTable<{run}, {work.grid.height}>"
            members["sizes"] = Pointer(sizes.buffer or 0)
            members["length"] = _length(problem)
            members["table_offset"] = outline.shared_bytes
            work = replace(work, scheduler_bytes=size)
        else:
            table, buffer = "GlobalGroupTable", recipe.allocate(size * math.prod(outer))
            recipe.launches.append(_table_launch(problem, work.grid.height, buffer))
            members["starts"] = Pointer(buffer)
        name = "Aligned" * problem.trims_groups + f"GroupsAlong{problem.groups.axis.upper()}"
        scheduler = ("gemm/groups", f"{name}<{table}>", members)
        recipe.add_gemm(replace(work, scheduler=scheduler), outline, device)


def with_groups(problem: Problem, axis: Literal["m", "k"], sizes: Tensor) -> Problem:
    """Makes the last batch axis count groups, which divide M or K.

    `sizes` is int32, with a row of sizes for each matrix of the other batch axes.

    Along M, each row takes its group's B and operands. A and the results have the stride 0 along
    the groups. Rows beyond the last group have a product of zero, and take one more entry than
    there are groups from each operand that varies along the groups, which must be a vector.

    Along K, each group has a result of its own, and A and B have the stride 0 along the groups.
    """

    def cut(tensor: AnyTensor, along_rows: bool) -> AnyTensor:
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


def _expected_work(problem: Problem, tiling: Tiling) -> Work:
    work = Work.of(problem, tiling)
    if problem.grouped_axis == "k":
        # On average, a group's last step is half full.
        return replace(work, steps=max(1, problem.k / problem.batch[-1] / tiling.tile_k + 0.5))
    grid, groups = grid_for(problem, tiling), min(problem.m, problem.batch[-1])
    units = [math.ceil(size * problem.m / groups / grid.height) for size in _RELATIVE_SIZES]
    grid = replace(grid, unit_rows=groups * sum(units) // len(units))
    return replace(work, tiles=grid.units * math.prod(tiling.cluster))


def _length(problem: Problem) -> int:
    return problem.m if problem.grouped_axis == "m" else problem.k


def _table_launch(problem: Problem, unit_height: int, buffer: int) -> Launch:
    assert problem.groups
    *outer, count = problem.batch
    strides = tuple(2 * (count + 2) * math.prod(outer[i + 1 :]) for i in range(len(outer) + 1))
    table = Tensor(buffer, INT32, count + 2, 2, 2, 1, strides)
    parameter = gemm_parameter(
        (_length(problem), count, unit_height),
        (*outer, 1),
        (problem.groups.sizes, [table], [table]),
        scheduler_members(unit_rows=1, unit_columns=1, matrices=math.prod(outer), band_rows=1),
    )
    body = f"""using Kernel = GroupTableKernel;
using Arguments = GemmArguments<GemmDesc<{len(problem.batch)}, 1, 1>>;
"""
    name = "jax_cutlass_group_table"
    text = kernel_text(name, ["gemm/group_table_kernel"], body, _TABLE_THREADS, 0, parameter)
    return Launch(Source(name, text), math.prod(outer), _TABLE_THREADS, 1, 0, parameter.fields)
