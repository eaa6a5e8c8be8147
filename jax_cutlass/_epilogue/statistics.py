"""Splits a reduction into what a kernel computes, and what is then left to do on whole rows.

    sum(exp(z - m))                ->    sum_exp(z) * exp(max(z) - m)
    sum(onehot * (z - log_sum))    ->    sum(onehot * z) - log_sum

Each of the kernel's results becomes one more operand of the program.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_cutlass._base.dtypes import BOOL, INT32, computed_as
from jax_cutlass._base.labels import Axes, Labels, spread, unspread
from jax_cutlass._base.placement import broadcast_sharded
from jax_cutlass._epilogue.algebra import Algebra, Column
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.reducers import MAXIMUM, SUM, SUM_DIFFERENCE, SUM_EXP, Reducer
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.terms import Term, terms_of

# An early node, and how the kernel writes it.
Request = tuple[int, Result]
# The operands' arrays, by their numbers.
Values = Mapping[int, Any]


@dataclass(frozen=True)
class Finish:
    """A node that has the labels `rows`, to be summed down to the labels `labels`."""

    node: int
    rows: Labels
    labels: Labels
    # Wherever the first of these labels occurs, the second stands for it.
    diagonal: tuple[int, int] | None = None

    def renamed(self, labels: Labels) -> Labels:
        old, new = self.diagonal or (-1, -1)
        return tuple(new if label == old else label for label in labels)


class Statistics(Algebra):
    """Collects the results that a kernel must write. Its methods raise UnfusableError."""

    def __init__(
        self,
        program: Program,
        sizes: Mapping[int, Any],
        operands: Sequence[Labels],
        late: Collection[int],
        sharding: NamedSharding | None = None,
        *,
        ends_narrow: bool = False,
    ) -> None:
        """`sizes` has the product's labels in order, and `sharding` is the product's."""
        super().__init__(program, tuple(sizes), operands, late)
        self.sizes, self.sharding, self._ends_narrow = sizes, sharding, ends_narrow
        # The operand node that stands for each result.
        self.requests: dict[Request, int] = {}
        # For an exponent and the labels of its rows, an early node that is close to their maximum.
        self.shifts: dict[tuple[int, frozenset[int]], int] = {}

    @classmethod
    def of_product(
        cls,
        program: Program,
        product: Any,
        axes: Axes,
        operands: Sequence[Labels],
        late: Collection[int],
        *,
        ends_narrow: bool = False,
    ) -> "Statistics":
        """For a product that has the type `product` and the labels `axes`."""
        kept = {axis: label for axis, label in enumerate(axes) if label is not None}
        sizes = {label: product.shape[axis] for axis, label in kept.items()}
        sharding = product.sharding.update(spec=jax.P(*(product.sharding.spec[i] for i in kept)))
        own = sharding if any(sharding.spec) else None
        return cls(program, sizes, operands, late, own, ends_narrow=ends_narrow)

    def request(self, number: int, result: Result) -> int:
        if self.is_late(number):
            raise UnfusableError
        if (number, result) not in self.requests:
            dtype = self.builder.nodes[number].dtype
            dtype = result.reducer.result_dtype(dtype) if result.reducer else dtype
            self.requests[number, result] = self.add_operand(result.labels, dtype)
        return self.requests[number, result]

    def rows(self, over: Collection[int]) -> Labels:
        """The labels of a statistic."""
        return tuple(label for label in self.space if label not in over)

    def statistic(self, number: int, reducer: Reducer, over: Collection[int]) -> int:
        """The node for a reduction of an early node."""
        return self.request(number, Result(self.rows(over), reducer, self._ends_narrow))

    def maximum(self, number: int, over: Collection[int]) -> int:
        """The maximum that a reducer which `shifts` measures against, which has no derivative."""
        return self.statistic(self.builder.apply("stop_gradient", number), MAXIMUM, over)

    def shift_for(self, maximum: int) -> int:
        """As the function of that name, for a node."""
        return self.builder.masked(maximum, self.builder.add("is_finite", (maximum,), BOOL))

    def reduction(self, number: int, reducer: Reducer, labels: Labels) -> Finish:
        """Reduces any node down to these labels."""
        reduced = frozenset(self.space).difference(labels)
        if (late := self.late_labels(number)) is None:
            # A diagonal's picks along rows and along columns are one result of the kernel.
            is_diagonal = reducer is SUM and self._is_diagonal(number)
            finish = self.picked(number, labels) if is_diagonal else None
            return finish or Finish(
                self.statistic(number, reducer, reduced), self.rows(reduced), labels
            )
        if reducer is not SUM:
            raise UnfusableError
        before = dict(self.requests)
        try:
            if finish := self.picked(number, labels):
                return finish
            if not (over := reduced - late):
                raise UnfusableError
            total = self._total(terms_of(self, number, over), number, over)
        except UnfusableError:
            self.requests = before
            raise
        return Finish(total, self.rows(over), labels)

    def _is_diagonal(self, number: int) -> bool:
        positions = (self.builder.nodes[own.position] for own in self.only_columns(number))
        is_selected = self.builder.nodes[number].operation == "select_n"
        return is_selected and not self.sharding and any(p.operation == "index" for p in positions)

    def picked(self, number: int, labels: Labels) -> Finish | None:
        """The sum of a node down to these labels, if it is zero but for one element a row."""
        late = self.late_labels(number) or frozenset()
        for column in self.only_columns(number):
            label, position = column.label, self.builder.nodes[column.position]
            if label not in late and label not in labels:
                return Finish(self.value_in(number, column), self.rows([label]), labels)
            # On a diagonal, either label will do for the other.
            other = position.detail if position.operation == "index" else None
            if (
                other is None
                or self.sizes[other] != self.sizes[label]
                or {label, other} <= set(labels)
            ):
                continue
            own = (self.operands[i] for i in self.reads([number]) if i in self.late_operands)
            if not any(label in each and other in each for each in own):
                node = self.value_in(number, column, keeps_late=True)
                return Finish(node, self.rows([label]), labels, (label, other))
        return None

    def value_in(self, number: int, column: Column, *, keeps_late: bool = False) -> int:
        """A node's value in a column, or 0 in a row where the column lies beyond the edge."""
        builder = self.builder

        def pick(early: int) -> int:
            dtype = builder.nodes[early].dtype
            wide = builder.convert(early, INT32 if dtype == BOOL else computed_as(dtype))
            masked = builder.masked(wide, self.is_in(column))
            return builder.convert(self.statistic(masked, SUM, [column.label]), dtype)

        return builder.masked(
            self.at_column(number, column, pick, keeps_late=keeps_late), self.exists(column)
        )

    def exists(self, column: Column) -> int:
        """The boolean node that says whether a row has this column."""
        builder, size = self.builder, self.sizes[column.label]
        if not isinstance(size, int):
            return self.statistic(self.is_in(column), MAXIMUM, [column.label])
        dtype = builder.nodes[column.position].dtype
        first, last = builder.constant(0, dtype), builder.constant(size - 1, dtype)
        nearest = builder.apply("clamp", first, column.position, last)
        return builder.add("eq", (column.position, nearest), BOOL)

    def _total(self, terms: Sequence[Term], number: int, over: frozenset[int]) -> int:
        builder = self.builder
        total = builder.constant(0, computed_as(builder.nodes[number].dtype))
        for term in terms:
            value = builder.apply("mul", term.scale, self._sum_without_scale(term, over))
            total = builder.apply("add", total, builder.masked(value, term.row_gate))
        return total

    def _sum_without_scale(self, term: Term, over: frozenset[int]) -> int:
        builder = self.builder
        has_factor = builder.constant_value(term.factor) != 1
        if term.base is not None:
            value = builder.masked(term.base, term.gate, -math.inf)
            weight = builder.masked(term.factor, term.gate)
            total = self.statistic(builder.apply("weighted", value, weight), SUM_DIFFERENCE, over)
            add = functools.partial(builder.apply, "add")
            rest = functools.reduce(add, term.offsets, self.shift_for(self.maximum(value, over)))
            return add(total, builder.apply("mul", self.statistic(weight, SUM, over), rest))
        if term.exponent is None:
            count = math.prod(self.sizes[label] for label in over)
            if not has_factor and term.gate is None and isinstance(count, int):
                return builder.constant(count, builder.nodes[term.factor].dtype)
            return self.statistic(builder.masked(term.factor, term.gate), SUM, over)
        if not has_factor:
            exponent = builder.masked(term.exponent, term.gate, -math.inf)
            shift, total = self.maximum(exponent, over), self.statistic(exponent, SUM_EXP, over)
        elif (shift := self.shifts.get((term.exponent, over), -1)) >= 0:
            total = self.statistic(self.shifted(term, shift), SUM, over)
        else:
            raise UnfusableError
        return builder.apply("mul", total, self.unshifting(term, shift))

    def shifted(self, term: Term, shift: int) -> int:
        """The early part of an exponential term, with `shift` taken from its exponent."""
        assert term.exponent is not None
        power = self.builder.apply("exp_difference", term.exponent, shift)
        return self.builder.masked(self.builder.apply("mul", term.factor, power), term.gate)

    def unshifting(self, term: Term, shift: int) -> int:
        """What `shifted` lacks of the term, but for its scale."""
        add = functools.partial(self.builder.apply, "add")
        return self.builder.apply("exp", functools.reduce(add, term.offsets, shift))

    def number_of(self, operand: int) -> int:
        """Which operand a node is."""
        return int(self.builder.nodes[operand].detail)

    def reads(self, numbers: Iterable[int]) -> list[int]:
        """The operands that these nodes depend on."""
        return self.builder.finish(list(numbers)).inputs("operand")

    def evaluate(self, finish: Finish, values: Values) -> jax.Array:
        """Computes a node that is constant along rows, given the operands that it reads."""
        program, numbers = self.builder.finish([finish.node]).compacted()
        if program.nodes[-1].operation == "operand" and self.operands[numbers[0]] == finish.labels:
            return values[numbers[0]]
        space, labels = self.space, finish.renamed(finish.labels)
        sizes = {label: self.sizes[label] if label in finish.rows else 1 for label in space}
        operands = [
            spread(values[number], finish.renamed(self.operands[number]), space)
            for number in numbers
        ]
        (array,) = evaluate(program, sizes, (), operands, self.sharding)
        array = broadcast_sharded(array, tuple(sizes.values()), self.sharding)
        if summed := [space.index(label) for label in finish.rows if label not in labels]:
            array = array.sum(summed, computed_as(array.dtype), keepdims=True)
        return unspread(array, space, labels)
