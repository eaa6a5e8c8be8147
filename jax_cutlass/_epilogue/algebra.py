"""Knows what each node depends on, and simplifies a node in or outside its label's column.

A tile cannot wait for the rest of its row. So a node is *late* if it depends on an operand that is
known only after the kernel, as `z - max(z)` does, and *early* otherwise.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import BOOL, INT32, DType, is_float
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.operations import is_discontinuous
from jax_cutlass._epilogue.program import Builder, Node, Program, keep


@dataclass(frozen=True)
class Column:
    """One element of each row: where the index along `label` equals the early node `position`."""

    label: int
    position: int


class Algebra:
    """Adds to a copy of a program."""

    def __init__(
        self, program: Program, space: Labels, operands: Sequence[Labels], late: Collection[int]
    ) -> None:
        """`operands` has each operand's labels, and `late` the numbers of the late ones."""
        self.builder = Builder()
        self.outputs = self.builder.inline(program, keep)
        self.space = space
        self.operands = list(operands)
        self.late_operands = set(late)
        # For each node: the labels of its arrays, of its indices, and of its late operands.
        self._facts: list[tuple[frozenset[int], frozenset[int], frozenset[int] | None]] = []

    def add_operand(self, labels: Labels, dtype: DType, *, is_late: bool = True) -> int:
        number = len(self.operands)
        self.operands.append(labels)
        self.late_operands.update([number] * is_late)
        return self.builder.add("operand", (), dtype, number)

    def late_labels(self, number: int) -> frozenset[int] | None:
        """The labels of the late operands that a node depends on, or None if it is early."""
        return self._about(number)[2]

    def is_late(self, number: int) -> bool:
        return self.late_labels(number) is not None

    def varies(self, number: int, over: Collection[int]) -> bool:
        data, indices, _ = self._about(number)
        return not (data | indices).isdisjoint(over)

    def _about(self, number: int) -> tuple[frozenset[int], frozenset[int], frozenset[int] | None]:
        for node in self.builder.nodes[len(self._facts) : number + 1]:
            data: set[int] = set()
            if node.operation == "product":
                data.update(self.space)
            elif node.operation == "operand":
                data.update(self.operands[node.detail])
            elif node.operation == "custom":
                # It can be called only at the shapes that it was traced with.
                data.update(node.detail.product_labels(node.detail.output_axes))
            indices = {node.detail} if node.operation == "index" else set()
            is_late = node.operation == "operand" and node.detail in self.late_operands
            late = frozenset(data) if is_late else None
            for own_data, own_indices, own_late in map(self._facts.__getitem__, node.arguments):
                data |= own_data
                indices |= own_indices
                late = late if own_late is None else own_late.union(late or ())
            self._facts.append((frozenset(data), frozenset(indices), late))
        return self._facts[number]

    def late_test(self) -> str | None:
        """The name of a comparison or the like that reads the product and is late, if any does."""
        derived: set[int] = set()
        for number, node in enumerate(self.builder.nodes):
            if node.operation == "product" or not derived.isdisjoint(node.arguments):
                derived.add(number)
                if is_discontinuous(node.operation, node.dtype) and self.is_late(number):
                    return node.operation
        return None

    def columns(self, number: int, label: int) -> Iterator[Column]:
        """The columns that a node singles out, as `one_hot` does."""
        found = (
            self._compared(self.builder.nodes[i], label) for i in self.builder.ancestors(number)
        )
        return iter(dict.fromkeys(filter(None, found)))

    def only_columns(self, number: int) -> Iterator[Column]:
        """The columns, along any label, outside which a node is zero."""
        for label in reversed(self.space):
            for column in self.columns(number, label):
                if self.builder.constant_value(self.assuming(number, column, is_inside=False)) == 0:
                    yield column

    def _compared(self, node: Node, label: int) -> Column | None:
        if node.operation in ("eq", "ne"):
            one, other = map(self._same_integer, node.arguments)
            for index, position in [(one, other), (other, one)]:
                own = self.builder.nodes[index]
                is_index = (own.operation, own.detail) == ("index", label)
                if is_index and not self.varies(position, [label]) and not self.is_late(position):
                    return Column(label, position)
        return None

    def _same_integer(self, number: int) -> int:
        """Looks through a widening and an added zero."""
        node = self.builder.nodes[number]
        if node.dtype.kind != "i" or not node.arguments:
            return number
        source = self.builder.nodes[node.arguments[0]].dtype
        widens = source.kind == "i" and 4 <= source.itemsize <= node.dtype.itemsize
        adds_zero = node.operation == "add" and self.builder.constant_value(node.arguments[1]) == 0
        if adds_zero or (node.operation == "convert_element_type" and widens):
            return self._same_integer(node.arguments[0])
        return number

    def is_in(self, column: Column) -> int:
        """The boolean node that holds in this column."""
        builder = self.builder
        index = builder.add("index", (), INT32, column.label)
        index = builder.convert(index, builder.nodes[column.position].dtype)
        return builder.add("eq", (index, column.position), BOOL)

    def assuming(self, number: int, column: Column, *, is_inside: bool) -> int:
        """What a node simplifies to in a column, or everywhere else."""
        builder = self.builder
        copies: dict[int, int] = {}
        for old in self.builder.ancestors(number):
            node = builder.nodes[old]
            if self._compared(node, column.label) == column:
                copies[old] = builder.constant(is_inside == (node.operation == "eq"), BOOL)
            elif any(copies[source] != source for source in node.arguments):
                copies[old] = self._folded(node, [copies[source] for source in node.arguments])
            else:
                copies[old] = old
        return copies[number]

    def _folded(self, node: Node, arguments: Sequence[int]) -> int:
        """Adds an operation, or what is left of it if a mask or a zero is among its arguments.

        0 * x and 0 / x become 0. That is exact wherever the program itself gives a number. Where it
        gives NaN, as for a one-hot label times a log-probability of -inf, the element counts as 0.
        """
        builder, operation = self.builder, node.operation
        values = list(map(builder.constant_value, arguments))
        zeros = [value is not None and value == 0 for value in values]
        if operation == "select_n" and values[0] is not None:
            return arguments[1 + int(values[0])]
        if operation == "select_n" and all(zeros[1:]):
            return arguments[1]
        if operation == "not" and node.dtype == BOOL and values[0] is not None:
            return builder.constant(not values[0], BOOL)
        if operation in ("mul", "and") and any(zeros):
            return builder.constant(0, node.dtype)
        if operation in ("convert_element_type", "div", "neg", "stop_gradient") and zeros[0]:
            return builder.constant(0, node.dtype)
        if operation == "add" and any(zeros):
            return arguments[1 if zeros[0] else 0]
        return builder.add(operation, arguments, node.dtype, node.detail)

    def at_column(
        self,
        number: int,
        column: Column,
        pick: Callable[[int], int],
        exists: int,
        *,
        keeps_late: bool,
    ) -> int:
        """A node's value in a column, given that of an early node as `pick(node)`.

        Every operation stays as it is written. The value is 0 in a row where the boolean node
        `exists` does not hold. With `keeps_late`, a late operand along the row stays, for the
        caller to read at the column.
        """
        builder = self.builder
        copies: dict[int, int] = {}

        def needs_pick(old: int) -> bool:
            return not self.is_late(old) and column.label in self._about(old)[0]

        def copy(old: int) -> int:
            if needs_pick(old):
                return pick(old)
            if old in copies or not (self.is_late(old) and is_float(builder.nodes[old].dtype)):
                return copies.get(old, old)
            # A row without the column computes on a pick of 0, where exp(0 - max) may overflow.
            # The NaN in that row's derivative must not reach the statistics.
            return builder.masked(old, exists)

        number = self.assuming(number, column, is_inside=True)
        for old in self.builder.ancestors(number):
            node = builder.nodes[old]
            if needs_pick(old) or not self.varies(old, [column.label]):
                continue
            if node.operation == "operand" and keeps_late:
                continue
            if node.operation in ("custom", "operand"):
                what = (
                    "a custom derivative" if node.operation == "custom" else "a column's statistic"
                )
                raise UnfusableError(f"a pick from a row's statistics also follows {what}")
            if node.operation == "index":
                copies[old] = builder.convert(column.position, node.dtype)
            else:
                arguments = list(map(copy, node.arguments))
                copies[old] = builder.add(node.operation, arguments, node.dtype, node.detail)
        return builder.masked(copy(number), exists)
