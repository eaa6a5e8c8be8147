"""Reasons about the `where`s in a program: what a mask implies, and which masks change nothing."""

import math

from jax_cutlass._base.dtypes import BOOL, holds_exactly
from jax_cutlass._epilogue.program import Builder

# A boolean node, and the value that it has.
Condition = tuple[int, bool]


def unwrapped(builder: Builder, number: int) -> int:
    """The node behind any operations that leave its value as it is."""
    node = builder.nodes[number]
    is_exact = node.operation in ("custom", "stop_gradient") or (
        node.operation == "convert_element_type"
        and holds_exactly(node.dtype, builder.nodes[node.arguments[0]].dtype)
    )
    return unwrapped(builder, node.arguments[0]) if is_exact else number


def conditions_of(builder: Builder, gate: int | None, value: bool = True) -> set[Condition]:
    """The conditions that all hold exactly where a boolean node has this value."""
    if gate is None or builder.constant_value(gate) == value:
        return set()
    node = builder.nodes[gate]
    if node.operation == "not":
        return conditions_of(builder, node.arguments[0], not value)
    if node.operation == ("and" if value else "or"):
        return set().union(*(conditions_of(builder, own, value) for own in node.arguments))
    if (selection := _selection(builder, gate)) and value:
        which, cases = selection
        for chosen in (False, True):
            other = builder.constant_value(cases[not chosen])
            if other is not None and not other:
                return conditions_of(builder, which, chosen) | conditions_of(builder, cases[chosen])
    return {(gate, value)}


def can_hold(builder: Builder, gate: int | None) -> bool:
    conditions = conditions_of(builder, gate)
    return not any((number, not value) in conditions for number, value in conditions)


def where_open(builder: Builder, number: int, gate: int | None) -> int:
    """The node without its last masks, as far as they make no difference where a gate holds."""
    if selection := _selection(builder, number):
        which, cases = selection
        for chosen in (False, True):
            if conditions_of(builder, which, chosen) <= conditions_of(builder, gate):
                return where_open(builder, cases[chosen], gate)
    return number


def are_equal(builder: Builder, one: int, other: int, gate: int | None) -> bool:
    """Whether two nodes are known to have one value wherever a gate holds."""

    def simplest(number: int) -> int:
        simpler = where_open(builder, unwrapped(builder, number), gate)
        return number if simpler == number else simplest(simpler)

    return simplest(one) == simplest(other)


def is_masked_by(builder: Builder, number: int, gate: int) -> bool:
    """Whether a node is minus infinity wherever a gate does not hold."""
    missing = conditions_of(builder, gate)
    while selection := _selection(builder, unwrapped(builder, number)):
        which, cases = selection
        values = list(map(builder.constant_value, cases))
        if -math.inf not in values:
            break
        chosen = values[0] == -math.inf
        missing -= conditions_of(builder, which, bool(chosen))
        number = cases[int(chosen)]
    return not missing


def _selection(builder: Builder, number: int) -> tuple[int, tuple[int, ...]] | None:
    """The boolean of a `where`, and its values for False and for True."""
    node = builder.nodes[number]
    if node.operation != "select_n" or builder.nodes[node.arguments[0]].dtype != BOOL:
        return None
    return node.arguments[0], node.arguments[1:]
