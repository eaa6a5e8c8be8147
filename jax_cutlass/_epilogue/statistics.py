"""Splits a reduction into what a kernel computes, and what is then left to do on whole rows.

    sum(exp(z - m))                ->    sum_exp(z) * exp(max(z) - m)
    sum(onehot * (z - log_sum))    ->    sum(onehot * z) - log_sum

Each of the kernel's results becomes one more operand of the program. As in `terms.py`, each
identity has its precondition beside it, and a reduction for which that cannot be shown is refused.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import Var
from jax.sharding import NamedSharding

from jax_cutlass._base.dtypes import BOOL, INT32, computed_as
from jax_cutlass._base.labels import Labels, labels_of, spread, unspread
from jax_cutlass._base.placement import broadcast_sharded
from jax_cutlass._epilogue.algebra import Algebra, Column
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.extremes import Extreme, extreme_of
from jax_cutlass._epilogue.front_end import Operand
from jax_cutlass._epilogue.masks import are_equal, is_masked_by, where_open
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.reducers import (
    MAXIMUM,
    MINIMUM,
    SUM,
    SUM_DIFFERENCE,
    SUM_EXP,
    SUM_MOMENT,
    Reducer,
)
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.terms import Term, terms_of
from jax_cutlass._epilogue.view_labels import ViewLabels

# An early node, and how the kernel writes it.
Request = tuple[int, Result]
# The operands' arrays, by their numbers.
Values = Mapping[int, Any]

_WEIGHTED = "mul gives each exponential of a sum a weight of its own"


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
        # The late operands that are known to be a maximum or a minimum, by their numbers.
        self.extremes: dict[int, Extreme] = {}

    @classmethod
    def of_product(
        cls,
        program: Program,
        views: ViewLabels,
        operands: Sequence[Operand],
        late: Container[Var],
        *,
        ends_narrow: bool = False,
    ) -> "Statistics":
        """For a translated region. `late` has the variables that follow from its reductions."""
        sharding = views.sharding_for(views.space)
        return cls(
            program,
            {label: views.sizes[label] for label in views.space},
            [views.product_labels(labels_of(axes)) for _, axes in operands],
            [i for i, (atom, _) in enumerate(operands) if isinstance(atom, Var) and atom in late],
            sharding if any(sharding.spec) else None,
            ends_narrow=ends_narrow,
        )

    def request(self, number: int, result: Result) -> int:
        if self.is_late(number):
            operation = self.builder.nodes[number].operation
            raise UnfusableError(f"{operation} needs its row's statistics before it is stored")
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

    def reduction(
        self,
        number: int,
        reducer: Reducer,
        labels: Labels,
        *,
        is_in_bfloat16: bool = False,
        has_tangent: bool = True,
    ) -> Finish:
        """Reduces any node down to these labels.

        `is_in_bfloat16` is as for `terms_of`. `has_tangent` says whether a gradient can reach the
        result.
        """
        reduced = frozenset(self.space).difference(labels)
        if (late := self.late_labels(number)) is None:
            # A diagonal's picks along rows and along columns are one result of the kernel.
            is_diagonal = reducer is SUM and self._is_diagonal(number)
            finish = self.picked(number, labels) if is_diagonal else None
            return finish or Finish(
                self.statistic(number, reducer, reduced), self.rows(reduced), labels
            )
        if reducer is not SUM:
            raise UnfusableError(f"reduce_{reducer} reads values that need their row's statistics")
        before = dict(self.requests)
        try:
            if finish := self.picked(number, labels):
                return finish
            if not (over := reduced - late):
                raise UnfusableError("reduce_sum runs across rows, after each row's statistics")
            total = self.builder.constant(0, computed_as(self.builder.nodes[number].dtype))
            for term in terms_of(self, number, over, is_in_bfloat16=is_in_bfloat16):
                total = self.builder.apply("add", total, self._sum(term, over, has_tangent))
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

    def picked_without_kernel(self, number: int, labels: Labels) -> Finish | None:
        """As `picked`, but None if the pick would read any of the kernel's results."""
        before, finish = dict(self.requests), None
        with contextlib.suppress(UnfusableError):
            finish = self.picked(number, labels)
        written = set(map(self.number_of, self.requests.values()))
        self.requests = before
        return finish if finish and written.isdisjoint(self.reads([finish.node])) else None

    def value_in(self, number: int, column: Column, *, keeps_late: bool = False) -> int:
        """A node's value in a column, or 0 in a row where the column lies beyond the edge."""
        builder = self.builder

        def pick(early: int) -> int:
            dtype = builder.nodes[early].dtype
            wide = builder.convert(early, INT32 if dtype == BOOL else computed_as(dtype))
            masked = builder.masked(wide, self.is_in(column))
            return builder.convert(self.statistic(masked, SUM, [column.label]), dtype)

        return self.at_column(number, column, pick, self.exists(column), keeps_late=keeps_late)

    def exists(self, column: Column) -> int:
        """The boolean node that says whether a row has this column."""
        builder, size = self.builder, self.sizes[column.label]
        if not isinstance(size, int):
            return self.statistic(self.is_in(column), MAXIMUM, [column.label])
        dtype = builder.nodes[column.position].dtype
        first, last = builder.constant(0, dtype), builder.constant(size - 1, dtype)
        nearest = builder.apply("clamp", first, column.position, last)
        return builder.add("eq", (column.position, nearest), BOOL)

    def _sum(self, term: Term, over: frozenset[int], has_tangent: bool) -> int:
        """The sum of a term along its rows, with the term's scale applied afterwards."""
        builder = self.builder
        if term.exponent is None and term.row_gate is not None and not self.is_late(term.row_gate):
            # A closed row may hold infinities, which must not reach a weight's derivative.
            term = replace(term, gate=builder.both(term.gate, term.row_gate), row_gate=None)
        if term.exponent is not None and term.base is not None:
            total = self._sum_of_moments(term, over, has_tangent)
        elif term.exponent is not None:
            total = self._sum_of_exponentials(term, over)
        elif term.base is not None:
            total = self._sum_of_differences(self._without_overflow(term, over), over)
        else:
            total = self._plain_sum(term, over)
        return builder.masked(total, term.row_gate)

    def _without_overflow(self, term: Term, over: frozenset[int]) -> Term:
        """Moves a power of two from the factor to the scale, so that the sum stays finite.

        The sum of s * x is s times the sum of x only if the latter is finite. With the lowest float
        as a mask, it need not be, while s is small or 0.
        """
        builder, scale = self.builder, self.builder.nodes[term.scale]
        while scale.operation == "neg":
            scale = builder.nodes[scale.arguments[0]]
        if scale.operation == "constant" and abs(scale.value) >= 1:
            return term
        count = self._count(over)
        room = 2.0 ** (count.bit_length() if isinstance(count, int) else 31)
        factor = builder.apply("mul", term.factor, builder.constant(1 / room, scale.dtype))
        larger = builder.apply("mul", term.scale, builder.constant(room, scale.dtype))
        return replace(term, scale=larger, factor=factor)

    def _count(self, over: frozenset[int]) -> Any:
        return math.prod(self.sizes[label] for label in over)

    def without_closed(self, number: int, gate: int | None) -> int:
        """The node where a gate holds, and minus infinity elsewhere."""
        if gate is None or is_masked_by(self.builder, number, gate):
            return number
        return self.builder.masked(where_open(self.builder, number, gate), gate, -math.inf)

    def is_open(self, gate: int | None, over: frozenset[int], exponent: int | None) -> int | None:
        """The boolean node that says whether a gate holds anywhere in a row.

        A scale or an offset may leave a gated sum only where it is finite. In a row that is all
        masked it often is not, as with log(0) or 0 / 0, and the gate would have hidden it.
        `exponent` is a node whose maximum the kernel computes anyway.
        """
        if gate is None:
            return None
        if exponent is None or not is_masked_by(self.builder, exponent, gate):
            return self.statistic(gate, MAXIMUM, over)
        maximum = self.maximum(exponent, over)
        nothing = self.builder.constant(-math.inf, self.builder.nodes[maximum].dtype)
        return self.builder.add("ne", (maximum, nothing), BOOL)

    def _zero_in_closed_rows(self, term: Term, is_open: int | None) -> Term:
        """Masks the inputs and not the result, so that a derivative meets no NaN either."""
        masked = functools.partial(self.builder.masked, mask=is_open)
        base_offset = None if term.base_offset is None else masked(term.base_offset)
        offsets = tuple(map(masked, term.offsets))
        return replace(term, scale=masked(term.scale), offsets=offsets, base_offset=base_offset)

    def is_beyond(self, term: Term, reducer: Reducer, gate: int | None) -> bool:
        """Whether the term subtracts at least the maximum of its elements, where a gate holds.

        With MINIMUM, it is whether it subtracts at most their minimum. A term that has both an
        exponential and a difference must do so in each.
        """

        def holds(elements: int, offset: int | None) -> bool:
            found = None if offset is None else extreme_of(self.builder, offset, self.extremes)
            if found is None or not found.is_negated or found.reducer is not reducer:
                return False
            return are_equal(self.builder, found.elements, elements, gate)

        parts = [(term.exponent, next(iter(term.offsets), None)), (term.base, term.base_offset)]
        return all(holds(elements, offset) for elements, offset in parts if elements is not None)

    def _plain_sum(self, term: Term, over: frozenset[int]) -> int:
        builder, count = self.builder, self._count(over)
        if builder.constant_value(term.factor) != 1:
            term = self._without_overflow(term, over)
        elif term.gate is None and isinstance(count, int):
            dtype = builder.nodes[term.factor].dtype
            return builder.apply("mul", term.scale, builder.constant(count, dtype))
        term = self._zero_in_closed_rows(term, self.is_open(term.gate, over, None))
        total = self.statistic(builder.masked(term.factor, term.gate), SUM, over)
        return builder.apply("mul", term.scale, total)

    def _sum_of_differences(self, term: Term, over: frozenset[int]) -> int:
        """The sum of w * (z - t) is that of w * (z - max), plus that of w times (max - t).

        Both differences have one sign if t is at least the maximum, so nothing cancels. Otherwise a
        sentinel of 1e9 would take the digits of all the other elements, even with a weight of 0.
        """
        builder = self.builder
        assert term.base is not None and term.base_offset is not None
        base, negate = term.base, functools.partial(builder.apply, "neg")
        if self.is_beyond(term, MINIMUM, term.gate):
            base, offset = negate(base), negate(term.base_offset)
            term = replace(term, scale=negate(term.scale), base_offset=offset)
        elif not self.is_beyond(term, MAXIMUM, term.gate):
            raise UnfusableError("sub measures a sum's terms from no maximum or minimum of theirs")
        term = self._zero_in_closed_rows(term, self.is_open(term.gate, over, None))
        value = self.without_closed(base, term.gate)
        weight = builder.masked(term.factor, term.gate)
        total = self.statistic(builder.apply("weighted", value, weight), SUM_DIFFERENCE, over)
        distance = self._distance(term, self.maximum(value, over))
        rest = builder.apply("mul", self.statistic(weight, SUM, over), distance)
        return builder.apply("mul", term.scale, builder.apply("add", total, rest))

    def _distance(self, term: Term, maximum: int) -> int:
        """The term's difference at the element that has this maximum."""
        assert term.base_offset is not None
        return self.builder.apply("add", self.shift_for(maximum), term.base_offset)

    def _sum_of_moments(self, term: Term, over: frozenset[int], has_tangent: bool) -> int:
        """With d = z - max, exp(z - s) * (z - t) is exp(max - s) * exp(d) * (d + (max - t)).

        Both s and t must be at least the maximum. Then d and max - t have one sign, so their sums
        do not cancel, and a term that vanishes beside the maximum vanishes as written too. Any
        common offset of the row is gone before the first multiplication.
        """
        builder = self.builder
        assert term.exponent is not None
        if builder.constant_value(term.factor) != 1:
            raise UnfusableError(_WEIGHTED)
        if not self.is_beyond(term, MAXIMUM, term.gate):
            raise UnfusableError("exp times its exponent is measured from no maximum of the row")
        exponent = self.without_closed(term.exponent, term.gate)
        maximum, is_open = self.maximum(exponent, over), self.is_open(term.gate, over, exponent)
        distance = self._distance(self._zero_in_closed_rows(term, is_open), maximum)
        rest = builder.apply("mul", self.statistic(exponent, SUM_EXP, over), distance)
        # With a tangent, the cotangent is no multiple of the exponentials, which costs a product.
        elements = exponent if has_tangent else builder.apply("stop_gradient", exponent)
        total = builder.apply("add", self.statistic(elements, SUM_MOMENT, over), rest)
        return builder.apply("mul", total, self.unshifting(term, maximum, is_open))

    def _sum_of_exponentials(self, term: Term, over: frozenset[int]) -> int:
        """The sum of exp(z - t) is that of exp(z - shift), times exp(shift - t).

        With the gated elements' maximum as the shift, that holds for any t: the last factor is the
        program's own largest term. A factor, though, may be 0 at the maximum. The other terms then
        vanish beside the shift, so t must be at least the maximum, and they vanish as written too.
        """
        builder = self.builder
        assert term.exponent is not None
        if builder.constant_value(term.factor) == 1:
            exponent = self.without_closed(term.exponent, term.gate)
            shift, total = self.maximum(exponent, over), self.statistic(exponent, SUM_EXP, over)
        elif (term.exponent, over) in self.shifts and self.is_beyond(term, MAXIMUM, None):
            exponent, shift = term.exponent, self.shifts[term.exponent, over]
            total = self.statistic(self.shifted(term, shift), SUM, over)
        else:
            raise UnfusableError(_WEIGHTED)
        is_open = self.is_open(term.gate, over, exponent)
        return builder.apply("mul", total, self.unshifting(term, shift, is_open))

    def shifted(self, term: Term, shift: int) -> int:
        """The early part of an exponential term, with `shift` taken from its exponent."""
        assert term.exponent is not None
        power = self.builder.apply("exp_difference", term.exponent, shift)
        return self.builder.masked(self.builder.apply("mul", term.factor, power), term.gate)

    def unshifting(self, term: Term, shift: int, is_open: int | None) -> int:
        """What `shifted` lacks of the term, or 0 in a row where `is_open` does not hold."""
        builder, term = self.builder, self._zero_in_closed_rows(term, is_open)
        add = functools.partial(builder.apply, "add")
        power = functools.reduce(add, term.offsets, builder.masked(shift, is_open))
        return builder.apply("mul", term.scale, builder.apply("exp", power))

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
