"""Finds the sums along rows that are zero for every input, and takes them out of a program.

The gradient of `e = exp(s - s.max()); p = e / e.sum()` sends the sum of `p * (dp - sum(p * dp))`
to the maximum. That is 0, so no kernel has to find and count the scores that reach the maximum.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from fractions import Fraction

from jax_cutlass._epilogue.chains.monomials import Monomial
from jax_cutlass._epilogue.program import Builder, Node, Program

# Each factor is a node, a gate, or the sum of other such powers along a row.
Powers = frozenset[tuple[Hashable, int]]
Polynomial = Mapping[Powers, Fraction]

_MOST_TERMS = 16


def vanishing_sums(
    builder: Builder, summed: Mapping[int, int], is_row_scale: Callable[[int], bool]
) -> set[int]:
    """`summed` has the node that some operands are the row's sum of. Returns those that are 0."""

    @functools.cache
    def expanded(number: int) -> Polynomial:
        monomial = Monomial.of(builder, number)
        result: Polynomial = {frozenset((gate, 1) for gate in monomial.gates): Fraction(1)}
        for powers, sign in ((monomial.numerator, 1), (monomial.denominator, -1)):
            for base, power in powers.items():
                result = _product(result, _power(factor(base), base, sign * power))
        return result if len(result) <= _MOST_TERMS else _symbol(number)

    def factor(number: int) -> Polynomial:
        node = builder.nodes[number]
        if node.operation == "constant" and node.value and math.isfinite(node.value):
            return {frozenset(): Fraction(float(node.value))}
        if node.operation in ("add", "sub"):
            one, other = map(expanded, node.arguments)
            sign = 1 if node.operation == "add" else -1
            return _collected([*one.items(), *((x, sign * y) for x, y in other.items())])
        if node.operation == "operand" and node.detail in summed:
            return row_sum(summed[node.detail])
        return _symbol(number)

    def is_outside(key: Hashable) -> bool:
        """Whether a factor is the same all along a row."""
        return is_row_scale(key) if isinstance(key, int) else isinstance(key, frozenset)

    def row_sum(number: int) -> Polynomial:
        terms: list[tuple[Powers, Fraction]] = []
        for powers, coefficient in expanded(number).items():
            inside = frozenset(pair for pair in powers if not is_outside(pair[0]))
            terms += _product({powers - inside: coefficient}, _symbol(inside)).items()
        return _collected(terms)

    return {operand for operand, number in summed.items() if not row_sum(number)}


def _symbol(key: Hashable, power: int = 1) -> Polynomial:
    return {frozenset([(key, power)]): Fraction(1)}


def _collected(terms: Iterable[tuple[Powers, Fraction]]) -> Polynomial:
    totals: dict[Powers, Fraction] = defaultdict(Fraction)
    for powers, coefficient in terms:
        totals[powers] += coefficient
    return {powers: total for powers, total in totals.items() if total}


def _product(one: Polynomial, other: Polynomial) -> Polynomial:
    def merged(a: Powers, b: Powers) -> Powers:
        powers = Counter(dict(a))
        powers.update(dict(b))
        return frozenset(pair for pair in powers.items() if pair[1])

    return _collected((merged(a, b), x * y) for a, x in one.items() for b, y in other.items())


def _power(base: Polynomial, number: int, power: int) -> Polynomial:
    """A power of a sum of terms stays a power of its node."""
    if len(base) != 1:
        return base if power == 1 else _symbol(number, power)
    ((powers, coefficient),) = base.items()
    return {frozenset((key, own * power) for key, own in powers): coefficient**power}


def without_operands(program: Program, zeros: Collection[int]) -> Program:
    """Drops the terms that have one of these operands as a factor."""
    dropped: set[int] = set()

    def rewrite(builder: Builder, node: Node) -> int | None:
        operation, flags = node.operation, [number in dropped for number in node.arguments]
        if operation == "add" and flags.count(True) == 1:
            return node.arguments[flags.index(False)]
        is_zero = (
            (operation == "operand" and node.detail in zeros)
            or (operation in ("mul", "neg", "convert_element_type") and any(flags))
            or (operation == "div" and flags[0])
        )
        if not is_zero:
            return None
        # Unlike a constant, this node cannot be taken for one of the program's own zeros.
        dropped.add(zero := builder.apply("stop_gradient", builder.constant(0, node.dtype)))
        return zero

    return program.rewritten(rewrite)
