"""Writes a late node as a sum of terms, each a number for the row times something early.

    onehot * (z - max - log_sum)    ->    1 * onehot * (z - max)  +  -log_sum * onehot
    g * exp(z - max)                ->    g * exp(-max) * exp(z)
    exp(z - t) * (z - max - log)    ->    exp(z - t) * (z - max)  +  -log * exp(z - t)

Each identity here must hold in floating point, for masked rows, zero weights, infinities and
sentinels such as 1e9 too. Its precondition stands beside it. Where the program as written gives NaN
because it multiplies an infinity by zero, the terms may give a number.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jax_cutlass._base.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8S,
    DType,
    computed_as,
    holds_exactly,
    is_float,
)
from jax_cutlass._epilogue.algebra import Algebra
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.masks import can_hold
from jax_cutlass._epilogue.program import Node

# Each term may cost the kernel a reduction, and it has room for fewer than this many.
_MOST_TERMS = 16
# The expansion recurses, and must stay within Python's limit.
_MOST_DEPTH = 128


@dataclass(frozen=True)
class Term:
    """`scale * factor * exp(exponent + offsets[0] + ...) * (base + base_offset)`, or 0.

    It is 0 where either gate does not hold. It may lack the exponential, the difference or both.
    The scale, the offsets and `row_gate` are nodes that are constant along a row. The others are
    early.
    """

    scale: int
    factor: int
    exponent: int | None = None
    offsets: tuple[int, ...] = ()
    gate: int | None = None
    row_gate: int | None = None
    base: int | None = None
    base_offset: int | None = None
    # Whether the program rounds it to bfloat16, and the term leaves that to whoever stores it.
    is_rounded: bool = False

    @property
    def is_plain(self) -> bool:
        return self.exponent is None and self.base is None


def terms_of(
    algebra: Algebra, number: int, over: Collection[int], *, is_in_bfloat16: bool = False
) -> list[Term]:
    """For rows that run along the labels `over`. Raises UnfusableError if there is no such sum.

    `is_in_bfloat16` says that the node is part of a cotangent which is stored in that dtype.
    """
    dtype = computed_as(algebra.builder.nodes[number].dtype)
    if not is_float(dtype):
        raise UnfusableError(f"reduce_sum adds values of {dtype} that need their row's statistics")
    return _Expansion(algebra, over, dtype, is_in_bfloat16).terms(number, 0)


class _Expansion:
    def __init__(
        self, algebra: Algebra, over: Collection[int], dtype: DType, is_in_bfloat16: bool
    ) -> None:
        self._algebra, self._builder = algebra, algebra.builder
        self._over, self._dtype, self._is_in_bfloat16 = over, dtype, is_in_bfloat16
        self._one = self._builder.constant(1, dtype)
        self._known: dict[int, list[Term]] = {}

    def terms(self, number: int, depth: int) -> list[Term]:
        if number not in self._known:
            self._known[number] = self._merged(self._expand(number, depth))
        if len(self._known[number]) > _MOST_TERMS:
            operation = self._builder.nodes[number].operation
            raise UnfusableError(f"{operation} multiplies out to more than {_MOST_TERMS} terms")
        return self._known[number]

    def _expand(self, number: int, depth: int) -> list[Term]:
        builder = self._builder
        if builder.constant_value(number) == 0:
            return []
        if self._is_whole(number):
            return [self._scaled("mul", Term(self._one, self._one), number)]
        node = self._arithmetic(number, depth)

        def of(position: int) -> list[Term]:
            return self.terms(node.arguments[position], depth + 1)

        match node.operation, node.arguments:
            case "convert_element_type", _ if self._widens(node):
                return of(0)
            # A cast rounds, so no term can pass through it. The exception is the rounding that
            # storing the terms repeats: it has float32's range, so it commutes with a scale.
            case "convert_element_type", _ if self._is_in_bfloat16 and node.dtype == BFLOAT16:
                return [replace(term, is_rounded=True) for term in of(0)]
            # The difference of z and its maximum must be taken first, in either order.
            case "add" | "sub" as operation, (left, right) if self._is_shifted(left, right):
                return [self._difference(left, right, operation)]
            case "add" | "sub" as operation, (left, right) if self._is_shifted(right, left):
                term = self._difference(right, left, operation)
                return self._negated([term]) if operation == "sub" else [term]
            case "add", _:
                return self._sum(of(0), of(1))
            case "sub", _:
                return self._sum(of(0), self._negated(of(1)))
            case "neg", _:
                return self._negated(of(0))
            # (a + b) * w is a * w + b * w, since `_sum` has shown that a and b do not cancel.
            case "mul", (left, _) if self._is_whole(left):
                return [self._scaled("mul", term, left) for term in of(1)]
            case "mul" | "div" as operation, (_, right) if self._is_whole(right):
                return [self._scaled(operation, term, right) for term in of(0)]
            case "mul", _:
                return [self._product(one, other) for one in of(0) for other in of(1)]
            # No element has both branches. A gate is not a factor of 0, as it also hides NaN.
            case "select_n", (which, _, _) if self._is_whole(which) and self._is_mask(which):
                gates = {1: builder.apply("not", which), 2: which}
                terms = (self._gated(term, gate) for i, gate in gates.items() for term in of(i))
                return [
                    own
                    for own in terms
                    if can_hold(builder, own.gate) and can_hold(builder, own.row_gate)
                ]
            case "exp", (power,):
                return [Term(self._one, self._one, *self._exponent(power, depth + 1))]
            case "exp_difference", _:
                power = builder.apply("sub", *node.arguments)
                return [Term(self._one, self._one, *self._exponent(power, depth + 1))]
        raise UnfusableError(
            f"{node.operation} needs its row's statistics before the row is summed"
        )

    def _arithmetic(self, number: int, depth: int) -> Node:
        """A node whose arithmetic may be done in the terms' dtype, as that of 16 bits may."""
        node = self._builder.nodes[number]
        if depth > _MOST_DEPTH:
            raise UnfusableError(f"{node.operation} lies more than {_MOST_DEPTH} operations deep")
        if not is_float(node.dtype) or node.dtype in FLOAT8S:
            raise UnfusableError(f"{node.operation} rounds to {node.dtype} before a row is summed")
        return node

    def _widens(self, cast: Node) -> bool:
        return holds_exactly(cast.dtype, self._builder.nodes[cast.arguments[0]].dtype)

    def _is_shifted(self, value: int, shift: int) -> bool:
        return not self._algebra.is_late(value) and not self._varies(shift)

    def _is_mask(self, number: int) -> bool:
        return self._builder.nodes[number].dtype == BOOL

    def _is_whole(self, number: int) -> bool:
        """Whether it goes into a term as it is, being early or constant along a row."""
        return not self._algebra.is_late(number) or not self._varies(number)

    def _varies(self, number: int) -> bool:
        return self._algebra.varies(number, self._over)

    def _signed(self, number: int, operation: str) -> int:
        value = self._builder.convert(number, self._dtype)
        return self._builder.apply("neg", value) if operation == "sub" else value

    def _difference(self, value: int, shift: int, operation: str) -> Term:
        base = self._builder.convert(value, self._dtype)
        return Term(self._one, self._one, base=base, base_offset=self._signed(shift, operation))

    def _sum(self, left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
        """The sum of a + b over a row is that of a plus that of b, if they cannot cancel.

        If two large values cancel in each element, their separate sums lose the digits of the
        small ones, or overflow. The sentinels of two masked arrays do that. So does `w * z - w * t`
        with a mask as w. The split is safe in two cases, as the program's own rounding is then as
        large as ours: one part is an exponential, or one only adds a number for the row.
        """
        for one in left:
            for other in right:
                has_exponential = one.exponent is not None or other.exponent is not None
                adds_a_number = one.factor == other.factor and (one.is_plain or other.is_plain)
                # In `x - x.astype(bfloat16)`, the rounding is all that is left.
                if not (has_exponential or adds_a_number) or one.is_rounded != other.is_rounded:
                    raise UnfusableError("add or sub has parts whose separate sums could cancel")
        return [*left, *right]

    def _scaled(self, operation: str, term: Term, number: int) -> Term:
        """This reorders a product, which changes only its rounding while no part overflows."""
        value = self._builder.convert(number, self._dtype)
        if self._varies(number):
            return replace(term, factor=self._builder.apply(operation, term.factor, value))
        return replace(term, scale=self._builder.apply(operation, term.scale, value))

    def _product(self, one: Term, other: Term) -> Term:
        """One must be a masked scale, or a difference whose base is the other's exponent.

        Multiplied out, any other product, such as (z - mean)^2, could cancel badly. These two are
        only regrouped, and an exponential times its own exponent is summed as one term.
        """
        if not (self._is_scale(one) or self._is_exponent_of(one, other)):
            one, other = other, one
        if self._is_exponent_of(one, other):
            other = replace(other, base=one.base, base_offset=one.base_offset)
        elif not self._is_scale(one):
            raise UnfusableError("mul has two factors that both need their row's statistics")
        gates = (gate for gate in (one.gate, one.row_gate) if gate is not None)
        return functools.reduce(self._gated, gates, self._scaled("mul", other, one.scale))

    def _is_scale(self, term: Term) -> bool:
        return term.is_plain and term.factor == self._one

    def _is_exponent_of(self, difference: Term, exponential: Term) -> bool:
        if difference.base is None or exponential.exponent is None:
            return False
        is_bare = difference.factor == self._one and not difference.is_rounded
        is_first_power = difference.exponent is None and exponential.base is None
        # Equal values are not enough, as `stop_gradient` or a rule may give one another derivative.
        is_same = self._unwidened(difference.base) == self._unwidened(exponential.exponent)
        return is_bare and is_first_power and is_same

    def _unwidened(self, number: int) -> int:
        node = self._builder.nodes[number]
        is_wider = node.operation == "convert_element_type" and self._widens(node)
        return self._unwidened(node.arguments[0]) if is_wider else number

    def _negated(self, terms: Sequence[Term]) -> list[Term]:
        return [replace(term, scale=self._builder.apply("neg", term.scale)) for term in terms]

    def _gated(self, term: Term, gate: int) -> Term:
        if self._varies(gate):
            return replace(term, gate=self._builder.both(term.gate, gate))
        return replace(term, row_gate=self._builder.both(term.row_gate, gate))

    def _exponent(self, number: int, depth: int) -> tuple[int, tuple[int, ...]]:
        """One early node, and the numbers for the row that are added to it, in the written order.

        Nothing is reordered or multiplied out. In a row of -1e9, `(z - max) + bias` is the bias
        and `(z - max) / 3` is 0, but `(z + bias) - max` and `z / 3 - max / 3` need not be.
        """
        builder = self._builder
        if not self._algebra.is_late(number):
            return builder.convert(number, self._dtype), ()
        node = self._arithmetic(number, depth)

        def negated(position: int) -> tuple[int, tuple[int, ...]]:
            early, offsets = self._exponent(node.arguments[position], depth + 1)
            return self._signed(early, "sub"), tuple(self._signed(own, "sub") for own in offsets)

        match node.operation, node.arguments:
            case "convert_element_type", (source,) if self._widens(node):
                return self._exponent(source, depth + 1)
            case "neg", _:
                return negated(0)
            case "add" | "sub" as operation, (left, right) if not self._varies(right):
                early, offsets = self._exponent(left, depth + 1)
                return early, (*offsets, self._signed(right, operation))
            case "add" | "sub" as operation, (left, right) if not self._varies(left):
                is_sum = operation == "add"
                early, offsets = self._exponent(right, depth + 1) if is_sum else negated(1)
                return early, (*offsets, self._signed(left, "add"))
        raise UnfusableError(f"{node.operation} changes an exponent after its shift")

    def _merged(self, terms: Sequence[Term]) -> list[Term]:
        """Adds up the terms that differ only in their scales, and exponentials in their factors.

        a * e + b * e becomes (a + b) * e, which rounds no worse than the program does.
        """
        builder = self._builder
        merged: list[Term] = []
        for term in terms:
            for place, other in enumerate(merged):
                if term.exponent is not None and replace(other, factor=term.factor) == term:
                    factor = builder.apply("add", other.factor, term.factor)
                    merged[place] = replace(term, factor=factor)
                    break
                if replace(other, scale=term.scale, row_gate=term.row_gate) == term:
                    scales = (builder.masked(own.scale, own.row_gate) for own in (other, term))
                    # A row that both gates close may hold NaN.
                    row_gate = builder.either(other.row_gate, term.row_gate)
                    merged[place] = replace(
                        term, scale=builder.apply("add", *scales), row_gate=row_gate
                    )
                    break
            else:
                merged.append(term)
        return merged
