"""Writes a value that needs its row's maximum as a multiple of the row's softmax.

    exp(x - c)    ->    softmax(x) * total(c),    where total(c) is the row's sum of exp(x - c)

A kernel can sum such a value before it knows the maximum, and XLA applies the rest to the sums. In
a softmax as such, the total cancels and nothing is left for XLA.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from jax_cutlass._base.dtypes import BOOL, FLOAT32
from jax_cutlass._epilogue.chains.monomials import Monomial, uncast
from jax_cutlass._epilogue.masks import are_equal, is_masked_by, unwrapped
from jax_cutlass._epilogue.program import Builder


@dataclass(frozen=True)
class Total:
    # The nodes that make up c. Each is the same all along a row, and they are subtracted in turn.
    shifts: tuple[int, ...]


@dataclass(frozen=True)
class Form:
    """The softmax, times `gain`, times a power of each scale."""

    # A float32 node that needs no statistic of this pass.
    gain: int
    # Each scale is a total, or a node that is the same all along a row.
    powers: tuple[tuple[Total | int, int], ...]
    # Whether a `where` may make it 0 in a row whose softmax is NaN.
    is_gated: bool = False

    def largest_gain(self, builder: Builder) -> float:
        """Only a product of constants and masks has a bound."""
        monomial, bound = Monomial.of(builder, self.gain), 1.0
        for powers, sign in ((monomial.numerator, 1), (monomial.denominator, -1)):
            for number, power in powers.items():
                node, value = builder.nodes[number], builder.constant_value(number)
                is_cast = node.operation == "convert_element_type"
                if value:
                    bound *= math.prod([abs(float(value)) ** sign] * power)
                elif sign < 0 or not is_cast or builder.nodes[node.arguments[0]].dtype != BOOL:
                    return math.inf
        return bound

    def times(self, scale: Total | int, power: int) -> "Form":
        powers = Counter(dict(self.powers))
        powers[scale] += power
        return replace(self, powers=tuple(pair for pair in powers.items() if pair[1]))


class SoftmaxForms:
    """Finds the forms for one pass, whose maximum is that of the node `maximized`.

    `is_early` says that a node needs nothing from this pass or a later one. `is_scale` says that it
    is the same all along a row, and needs nothing from a later pass.
    """

    def __init__(
        self,
        builder: Builder,
        maximized: int,
        is_early: Callable[[int], bool],
        is_scale: Callable[[int], bool],
    ) -> None:
        self._builder, self._is_early, self._is_scale = builder, is_early, is_scale
        self._maximized, self._one = maximized, builder.constant(1, FLOAT32)
        self._score: int | None = None
        # The operands that are totals, by their numbers.
        self._totals: dict[int, Total] = {}

    @property
    def score(self) -> int:
        """The node x. It may have a derivative where the node that is maximized has none."""
        return self._maximized if self._score is None else self._score

    def note_sum(self, operand: int, form: Form) -> None:
        """Says that an operand is the sum of a form along the row."""
        match form.powers:
            case [(Total() as total, 1)] if form.gain == self._one:
                self._totals[operand] = total

    def of(self, number: int) -> Form | None:
        builder = self._builder
        node = builder.nodes[self._uncast(number)]
        match node.operation, node.arguments:
            case "exp", (difference,) if node.detail is None:
                return self._exponential(self._uncast(difference))
            case "mul", (one, other):
                return self._scaled(one, "mul", other) or self._scaled(other, "mul", one)
            case "div", (dividend, divisor):
                return self._scaled(dividend, "div", divisor)
            case "neg", (source,) if form := self.of(source):
                return replace(form, gain=builder.apply("neg", form.gain))
            case "select_n", (gate, *cases) if builder.nodes[gate].dtype == BOOL:
                if self._is_early(gate) and builder.constant_value(cases[0]) == 0:
                    return self._gated(cases[1], gate)
                if self._is_early(gate) and builder.constant_value(cases[1]) == 0:
                    return self._gated(cases[0], builder.apply("not", gate))
        return None

    def _uncast(self, number: int) -> int:
        """Roundings to 16 bits are left out. The kernel rounds each weight once."""
        return uncast(self._builder, number)

    def shifted(self, number: int) -> tuple[int, tuple[int, ...]] | None:
        """For the node x less some scales, returns x and those scales."""
        node = self._builder.nodes[self._uncast(unwrapped(self._builder, number))]
        if node.operation != "sub" or not self._is_scale(node.arguments[1]):
            return None
        score, shift = node.arguments
        if are_equal(self._builder, score, self._maximized, None) and self._is_early(score):
            return score, (shift,)
        inner = self.shifted(score) if score == unwrapped(self._builder, score) else None
        return inner and (inner[0], (*inner[1], shift))

    def _exponential(self, difference: int) -> Form | None:
        is_plain = self._builder.nodes[difference].operation == "sub"
        if not is_plain or not (found := self.shifted(difference)):
            return None
        # A shift that is known already may be far below this maximum, as that of masked scores is.
        if self._is_early(difference) or self._score not in (None, found[0]):
            return None
        self._score = found[0]
        return Form(self._one, ((Total(found[1]), 1),))

    def _scaled(self, number: int, operation: str, other: int) -> Form | None:
        form = self.of(number)
        return form and self._times(form, other, 1 if operation == "mul" else -1)

    def _times(self, form: Form, other: int, power: int) -> Form | None:
        """Multiplies a form by a power of a node, which may have both early factors and scales."""
        builder = self._builder
        node = builder.nodes[self._uncast(other)]
        if abs(power) == 1 and self._is_early(other):
            factor = builder.convert(other, FLOAT32)
            return replace(
                form, gain=builder.apply("mul" if power > 0 else "div", form.gain, factor)
            )
        if node.operation == "operand" and node.detail in self._totals:
            return form.times(self._totals[node.detail], power)
        if node.operation == "integer_pow" and self._is_scale(other):
            return self._times(form, node.arguments[0], power * node.detail[0])
        if node.operation == "div" and builder.constant_value(node.arguments[0]) == 1:
            return self._times(form, node.arguments[1], -power)
        if self._is_scale(other):
            return form.times(other, power)
        if node.operation in ("mul", "div") and (
            half := self._times(form, node.arguments[0], power)
        ):
            return self._times(
                half, node.arguments[1], power if node.operation == "mul" else -power
            )
        return None

    def _gated(self, number: int, gate: int) -> Form | None:
        """A gate may hide a scale that is NaN, so only totals may remain inside it."""
        form = self.of(number)
        if form is None or any(not isinstance(x, Total) or power < 0 for x, power in form.powers):
            return None
        if form.gain == self._one and is_masked_by(self._builder, self.score, gate):
            # The softmax is 0 there already.
            return replace(form, is_gated=True)
        return Form(self._builder.masked(form.gain, gate), form.powers, is_gated=True)
