"""Finds the comparisons of a column's index that nearly always come out the same way.

`column == label` holds once in a row, and `column < 50257` fails only in the last tile. A kernel
tests once for each slice that they cannot come out otherwise there, and then skips them.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from jax_cutlass._base.dtypes import BOOL, INT32
from jax_cutlass._epilogue.program import Builder, Node, Program, keep

# Whether each holds if its first argument is the lesser.
_ORDERINGS = {"lt": True, "le": True, "gt": False, "ge": False}


@dataclass(frozen=True)
class TypicalCase:
    # It has the same operands and outputs as the general program.
    program: Program
    # Whether `program` is right for a run of columns. Its operands are those of the run's first
    # element, and then the distance to its last.
    condition: Program


def typical_case(
    program: Program, operands: int, indices: Collection[int], steady: Collection[int], columns: int
) -> TypicalCase:
    """The operands `indices` count the columns, and those of `steady` are constant along a row."""
    builder = Builder()
    builder.inline(program, keep)
    assert tuple(builder.nodes) == program.nodes
    span = builder.add("operand", (), INT32, operands)
    outcomes: dict[Node, bool] = {}
    conditions = [builder.constant(True, BOOL)]

    def at_end(number: int) -> int | None:
        """An index, or a cast that keeps its order, at the run's last element."""
        node = builder.nodes[number]
        if node.operation == "operand" and node.detail in indices:
            return builder.apply("add", number, span)
        if node.operation == "add" and builder.constant_value(node.arguments[1]) == 0:
            return at_end(node.arguments[0])
        if node.operation == "convert_element_type" and node.dtype.itemsize >= 4:
            source = at_end(node.arguments[0])
            return None if source is None else builder.convert(source, node.dtype)
        return None

    def is_steady(number: int) -> bool:
        nodes = (builder.nodes[i] for i in builder.ancestors(number))
        inputs = (node for node in nodes if node.operation in ("product", "operand"))
        return all(node.operation == "operand" and node.detail in steady for node in inputs)

    for node in list(builder.nodes):
        if node.operation not in ("eq", "ne", *_ORDERINGS):
            continue
        for side, (first, other) in enumerate([node.arguments, node.arguments[::-1]]):
            if (last := at_end(first)) is None or not is_steady(other):
                continue
            before = builder.add("lt", (last, other), BOOL)
            after = builder.add("gt", (first, other), BOOL)
            if node.operation not in _ORDERINGS:
                outcomes[node] = node.operation == "ne"
                conditions.append(builder.apply("or", before, after))
            elif (edge := builder.constant_value(other)) is not None:
                is_before = bool(edge > columns / 2)
                outcomes[node] = _ORDERINGS[node.operation] == (is_before != bool(side))
                conditions.append(before if is_before else after)

    condition = functools.reduce(functools.partial(builder.apply, "and"), conditions)
    return TypicalCase(_assuming(program, outcomes), builder.finish([condition]))


def _assuming(program: Program, outcomes: dict[Node, bool]) -> Program:
    originals = iter(program.nodes)

    def rewrite(builder: Builder, node: Node) -> int | None:
        outcome, values = outcomes.get(next(originals)), map(builder.constant_value, node.arguments)
        match node.operation, list(values):
            case _ if outcome is not None:
                return builder.constant(outcome, BOOL)
            case "select_n", [which, _, _] if which is not None and which.dtype == BOOL:
                return node.arguments[1 + int(which)]
            case "not", [value] if value is not None and node.dtype == BOOL:
                return builder.constant(not value, BOOL)
        return None

    return program.rewritten(rewrite)
