"""Folds labelled axes into a kernel's M, N, K and batch, copying as little as it can.

`einsum("btd,dhk->bthk")` becomes one product, in which b and t fold into M, and h and k into N.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax_cutlass._base.dtypes import INT32, DType, is_narrow_float
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.optimize import optimize
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._epilogue.reducers import lone_differences
from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels.problem import Factor, Partials, Problem, Tensor
from jax_cutlass._kernels.schedules.groups import with_groups
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.scale_folding import (
    fold_quantized_result,
    fold_scales,
    fold_whole_matrix_input,
)

_SIZE_LIMIT = 2**31
# Leaves room for a last tile, and its cluster, to reach beyond the matrix.
LONGEST_AXIS = _SIZE_LIMIT - 2**12


@dataclass(frozen=True)
class Folded:
    """A problem, and how the primitive's arrays become its buffers.

    Only the labels of a ragged product's rows and groups may have size 1.
    """

    problem: Problem
    sizes: dict[int, int]
    # The order in which each input's buffer must hold its labels.
    input_orders: tuple[Labels, ...]
    # The labels that each result's buffer holds, in order. A reduction's have its parts before
    # the last group.
    result_orders: tuple[Labels, ...]
    # By the position of each scale and zero point, the block that its buffer must have.
    scale_blocks: Mapping[int, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Runs:
    """Which labels fold into M, into N and into each batch axis."""

    m: Labels
    n: Labels
    batch: tuple[Labels, ...]
    # The batch labels that results have.
    outer: Labels


def _holds_run(labels: Labels, run: Labels) -> bool:
    return any(labels[start : start + len(run)] == run for start in range(len(labels) + 1))


def _merge(
    space: Labels, orders: Sequence[Labels], kept: Sequence[Labels], sizes: Mapping[int, int]
) -> list[Labels]:
    """Sorts the labels of `space` into runs that can each be one axis of the kernel.

    Two labels join if they are neighbours in each of `orders` that has either, and if each result,
    whose labels are in `kept`, has both or neither.
    """

    def joins(first: int, second: int) -> bool:
        return all((first in labels) == (second in labels) for labels in kept) and all(
            _holds_run(order, (first, second)) or (first not in order and second not in order)
            for order in orders
        )

    groups: list[Labels] = []
    for label in space:
        before = next((i for i, group in enumerate(groups) if joins(group[-1], label)), None)
        if (
            before is None
            or math.prod(map(sizes.__getitem__, (*groups[before], label))) > LONGEST_AXIS
        ):
            groups.append((label,))
        else:
            groups[before] += (label,)
    return groups


class _Folder:
    def __init__(self, spec: GemmSpec, avals: Sequence[Any]) -> None:
        self.spec = spec
        self.dtypes: list[DType] = [aval.dtype for aval in avals]
        self.sizes = spec.sizes([aval.shape for aval in avals])
        self.indices = spec.program.inputs("index")
        self.ragged: Labels = (spec.ragged.rows, spec.ragged.groups) if spec.ragged else ()
        # A codebook's entries lie along a label even where a shard has one element of it.
        owners = spec.whole_matrix_inputs.values()
        self.kept = (*self.ragged, *(x.shared[-1] for x in owners if x.extra == "codebook"))
        self.group_sizes = self.real(spec.ragged.sizes) if spec.ragged else ()
        self.per_matrix = [self.real(labels) for labels in _labels_between_matrices(spec)]
        # A kernel counts groups along its last batch axis.
        others = tuple(label for label in spec.space if label not in self.ragged[1:])
        self.space = self.real(others) + self.ragged[1:]
        self.a, self.b = self.real(spec.a), self.real(spec.b)

        contracted = self.real(spec.contracted)
        as_in_b = tuple(label for label in self.b if label in contracted)
        # If one operand must be copied, let it be the smaller.
        b_decides = _holds_run(self.b, as_in_b) and (
            not _holds_run(self.a, contracted) or self.size(self.b) > self.size(self.a)
        )
        self.k = as_in_b if b_decides else contracted

    def real(self, labels: Labels) -> Labels:
        """Leaves out the labels of size 1."""
        return tuple(label for label in labels if self.sizes[label] != 1 or label in self.kept)

    def size(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def group(self) -> _Runs:
        """M is the longest run that only A has, and N likewise B's. The rest are batch axes."""
        spec = self.spec
        orders = [self.a, self.b, *map(self.real, spec.operands), *((i,) for i in self.indices)]
        orders += [self.real(result.labels) for result in spec.results if not result.reducer]
        # An interleaved result's last two labels must be exactly the kernel's N and M.
        fixed = [
            label for result in spec.results if result.interleave for label in result.labels[-2:]
        ]
        orders += [self.group_sizes, *((label,) for label in (*fixed, *self.ragged))]
        orders += self.per_matrix
        in_batch = sum(self.per_matrix, self.group_sizes)
        groups = _merge(self.space, orders, [result.labels for result in spec.results], self.sizes)

        def side(own: Labels, other: Labels) -> Labels:
            free = [g for g in groups if g[0] in own and g[0] not in other + in_batch]
            if self.ragged[:1] in free:
                return self.ragged[:1]
            return max((g for g in free if not fixed or g[0] in fixed), key=self.size, default=())

        m, n = side(self.a, self.b), side(self.b, self.a)
        batch = tuple(group for group in groups if group not in (m, n))
        return _Runs(m, n, batch, tuple(x for x in sum(batch, ()) if x in spec.space))

    def readable(self, order: Labels, rows: Labels) -> Labels:
        """A factor's order of labels if a kernel can read it so, or the order to copy it to."""
        if _holds_run(order, self.k) and (not order or order[-1] in rows + self.k):
            return order
        batch = tuple(label for label in self.space if label in order and label not in rows)
        return batch + rows + self.k

    def tensor(
        self,
        buffer: int | None,
        dtype: DType,
        order: Labels,
        groups: _Runs,
        rows: Labels,
        columns: Labels,
        *,
        dense: bool,
        extra_group: bool = False,
    ) -> Tensor:
        """The strides of a contiguous array whose axes have the labels `order`."""
        sizes = self.sizes | {x: self.sizes[x] + extra_group for x in self.ragged[1:]}

        def stride(group: Labels) -> int:
            if not group or group[-1] not in order:
                return 0
            return math.prod(sizes[label] for label in order[order.index(group[-1]) + 1 :])

        row_stride, column_stride = stride(rows), stride(columns)
        if dense:
            # An axis of size 1 counts as the strided one, a whole line long.
            row_stride = row_stride or self.size(columns)
            column_stride = column_stride or self.size(rows)
        batch_strides = tuple(map(stride, groups.batch)) or (0,)
        shape = (self.size(rows), self.size(columns))
        return Tensor(buffer, dtype, *shape, row_stride, column_stride, batch_strides)

    def result(
        self, buffer: int, dtype: DType, result: Result, groups: _Runs
    ) -> tuple[Tensor | Partials, Labels]:
        """What the kernel writes for one result, and the labels of that buffer."""
        m, n = groups.m, groups.n
        if result.reducer:
            reduced = [group and group[0] not in result.labels for group in (n, m)]
            # Reducing along an axis of size 1 changes only positions, so that will do as well.
            unit = [not group and not result.reducer.locates for group in (n, m)]
            for per_row, applies in zip((True, False) * 2, [*reduced, *unit], strict=True):
                if applies:
                    order = groups.outer + (m if per_row else n)
                    return Partials(buffer, dtype, result.reducer, per_row), order
        order = self.real(result.labels)
        if result.reducer or (order and order[-1] not in m + n):
            order = groups.outer + m + n
        tensor = self.tensor(buffer, dtype, order, groups, m, n, dense=True)
        if width := result.interleave:
            panel = width * tensor.rows
            tensor = Tensor(
                buffer,
                dtype,
                tensor.rows,
                tensor.columns,
                width,
                panel,
                tensor.batch_strides,
                width,
            )
        return fold_quantized_result(tensor, result) if result.quantized else tensor, order


def _labels_between_matrices(spec: GemmSpec) -> list[Labels]:
    """The labels along which each codebook or tensor scale varies. They must be batch axes."""
    return [
        tuple(label for label in spec.inputs[place] if label not in scaling.shared)
        for place, scaling in spec.whole_matrix_inputs.items()
    ]


def summed_outside(spec: GemmSpec, sizes: Mapping[int, int]) -> Labels:
    """The labels of a sum that a kernel's K cannot hold. XLA sums over those.

    They are those along which a codebook or a tensor scale varies, and the outer ones of a sum that
    is too long.
    """
    between = sum(_labels_between_matrices(spec), ())
    inner = tuple(label for label in spec.contracted if label not in between)
    while (
        not spec.ragged
        and len(inner) > 1
        and math.prod(map(sizes.__getitem__, inner)) > LONGEST_AXIS
    ):
        inner = inner[1:]
    return tuple(label for label in spec.contracted if label not in inner)


def fold_axes(spec: GemmSpec, avals: Sequence[Any]) -> Folded:
    """No axis may have the size 0. Raises ValueError if M, N or K reaches 2^31."""
    state = _Folder(spec, avals)
    groups = state.group()
    while (orders := (state.readable(state.a, groups.m), state.readable(state.b, groups.n))) != (
        state.a,
        state.b,
    ):
        state.a, state.b = orders
        groups = state.group()

    dtypes = state.dtypes
    factors = [(0, state.a)] + [(1 + index, state.b) for index in range(spec.products)]
    # Kernels store fastest along N, and the product is symmetric.
    stored = next((state.real(r.labels) for r in spec.results if not r.reducer), ())
    swaps = spec.products == 1 and not any(result.interleave for result in spec.results)
    along_m = spec.ragged is not None and spec.ragged.rows in spec.space
    if swaps and not along_m and stored and stored[-1] in groups.m and groups.n:
        factors.reverse()
        groups = replace(groups, m=groups.n, n=groups.m)
    for name, group in [("M", groups.m), ("N", groups.n), ("K", state.k)]:
        if state.size(group) >= _SIZE_LIMIT:
            raise UnfitError(f"{name} is {state.size(group)}, but must be below 2^31.")

    scale_blocks: dict[int, tuple[int, ...]] = {}

    def factor(buffer: int, order: Labels, rows: Labels) -> Factor:
        values = state.tensor(buffer, dtypes[buffer], order, groups, rows, state.k, dense=True)
        if (scaling := spec.scalings[buffer > 0]) is None:
            return Factor.of(values)
        places = spec.factors(range(len(avals)))[buffer][1:]
        blocked = places[:1] if scaling.shared else places
        buffers, runs = [(i, dtypes[i]) for i in blocked], (rows, state.k, *groups.batch)
        scales, blocks = fold_scales(scaling, buffers, order, runs, state.sizes)
        scale_blocks.update({i: tuple(blocks.get(x, 1) for x in spec.inputs[i]) for i in blocked})
        for place in places[len(blocked) :]:
            counts = {x: avals[place].shape[spec.inputs[place].index(x)] for x in order}
            extra = fold_whole_matrix_input(place, scaling, counts, groups.batch)
            scales = replace(scales, tensors=(*scales.tensors, extra))
        return Factor.of(values, scales)

    a, *b = (
        factor(*own, rows)
        for own, rows in zip(factors, [groups.m, groups.n, groups.n], strict=False)
    )
    operand_orders = [state.real(labels) for labels in spec.operands]
    operands = [
        state.tensor(
            buffer,
            dtypes[buffer],
            order,
            groups,
            groups.m,
            groups.n,
            dense=False,
            extra_group=along_m,
        )
        for buffer, order in zip(spec.places.operands, operand_orders, strict=True)
    ]
    operands += [
        state.tensor(None, INT32, state.real((label,)), groups, groups.m, groups.n, dense=False)
        for label in state.indices
    ]
    results, result_orders = zip(
        *(
            state.result(len(avals) + index, dtype, result, groups)
            for index, (dtype, result) in enumerate(
                zip(spec.output_dtypes, spec.results, strict=True)
            )
        ),
        strict=True,
    )

    def index_as_operand(builder: Builder, node: Node) -> int | None:
        if node.operation != "index":
            return None
        return builder.add(
            "operand", (), INT32, len(spec.operands) + state.indices.index(node.detail)
        )

    narrow = [
        is_narrow_float(dtype) or result.ends_narrow
        for dtype, result in zip(spec.result_dtypes, spec.results, strict=True)
    ]
    shifted = [
        i for i, result in enumerate(spec.results) if result.reducer and result.reducer.shifts
    ]
    program = spec.program.without_rules().rewritten(index_as_operand)
    program = lone_differences(
        program, [i for i, own in enumerate(results) if isinstance(own, Tensor)]
    )
    problem = Problem(
        m=state.size(groups.m),
        n=state.size(groups.n),
        k=state.size(state.k),
        batch=tuple(map(state.size, groups.batch)) or (1,),
        a=a,
        b=tuple(b),
        operands=tuple(operands),
        results=results,
        program=optimize(program, narrow, shifted),
        allows_tf32=spec.allows_tf32,
    )
    grouping = [state.group_sizes] if spec.ragged else []
    for order in grouping:
        sizes = state.tensor(len(factors), INT32, order, groups, (), state.ragged[1:], dense=False)
        problem = with_groups(problem, "m" if along_m else "k", sizes)
    scale_orders = [state.b if owner else state.a for owner in spec.scale_owners]
    input_orders = (state.a, *[state.b] * spec.products, *grouping, *scale_orders, *operand_orders)
    return Folded(problem, state.sizes, input_orders, result_orders, scale_blocks)
