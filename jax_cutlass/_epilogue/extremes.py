"""Shows that a number for each row lies beyond all of that row's elements, as its maximum does.

Sums of `z - t` and of `exp(z - t)` are computed relative to the row's maximum, and corrected
afterwards. That keeps their digits only if `t` is at least the maximum, so it has to be shown.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax_cutlass._epilogue.masks import unwrapped
from jax_cutlass._epilogue.program import Builder
from jax_cutlass._epilogue.reducers import MAXIMUM, Reducer


@dataclass(frozen=True)
class Extreme:
    """Says that a value, or its negative, is at least the maximum of the node `elements`.

    With MINIMUM as the reducer, it is at most their minimum.
    """

    elements: int
    reducer: Reducer
    is_negated: bool = False


def extreme_of(builder: Builder, number: int, operands: Mapping[int, Extreme]) -> Extreme | None:
    """What is known of a node, given what is known of some operands."""
    node = builder.nodes[unwrapped(builder, number)]
    if node.operation == "operand":
        return operands.get(node.detail)
    if node.operation == "neg":
        found = extreme_of(builder, node.arguments[0], operands)
        return found and replace(found, is_negated=not found.is_negated)
    if node.operation == "select_n" and builder.nodes[node.arguments[0]].operation == "is_finite":
        # `logsumexp` replaces an infinite maximum, and such a row has no digits to lose.
        condition, _, value = node.arguments
        (tested,) = builder.nodes[condition].arguments
        is_own = unwrapped(builder, tested) == unwrapped(builder, value)
        return extreme_of(builder, value, operands) if is_own else None
    if node.operation not in ("add", "max", "min"):
        return None
    for own, other in (node.arguments, node.arguments[::-1]):
        found = extreme_of(builder, own, operands)
        if found is None or found.is_negated:
            continue
        # `logsumexp` adds a logarithm, which is too small to cancel more than its own rounding.
        adds_logarithm = builder.nodes[unwrapped(builder, other)].operation == "log"
        if node.operation == found.reducer.name or (
            node.operation == "add" and found.reducer is MAXIMUM and adds_logarithm
        ):
            return found
    return None
