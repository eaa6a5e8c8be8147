"""Rewrites a program for speed, with cheap functions where results are too narrow to tell."""

import math
from collections.abc import Sequence

import numpy as np

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64, HALVES, computed_as
from jax_cutlass._epilogue.operations import Accuracy, is_discontinuous
from jax_cutlass._epilogue.program import Builder, Node, Program

APPROXIMATE = "approximate"
_APPROXIMATED = frozenset(
    ["tanh", "exp2", "log2", "sqrt", "rsqrt", "div", "logistic", "expm1", "log1p", "erfc"]
)
# Marks a multiplication that is rounded by itself, and never merged with an addition.
UNMERGED = "unmerged"


def tested_nodes(program: Program, shifted: Sequence[int] = ()) -> set[int]:
    """Returns the nodes that must get the same bits wherever they are computed.

    The outputs at the positions `shifted` have their own maximum subtracted, which must give 0.
    """
    tests = (
        node
        for node in program.nodes
        if is_discontinuous(node.operation, node.dtype) or node.operation == "exp_difference"
    )
    arguments = [argument for node in tests for argument in node.arguments]
    return program.ancestors([*arguments, *(program.outputs[position] for position in shifted)])


def optimize(program: Program, narrow: Sequence[bool], shifted: Sequence[int] = ()) -> Program:
    """`narrow` says which outputs have 16 bits or fewer. `shifted` is as for `tested_nodes`."""
    nodes, tested = list(enumerate(program.nodes)), tested_nodes(program, shifted)
    wide = {output for output, flag in zip(program.outputs, narrow, strict=True) if not flag}
    for number, node in reversed(nodes):
        # What a cast rounds to 16 bits is as narrow as such a result.
        if number in wide and not (
            node.operation == "convert_element_type" and node.dtype in HALVES
        ):
            wide.update(node.arguments)
    asked = (number for number, node in nodes if isinstance(node.detail, Accuracy))
    exact = tested | wide | program.ancestors(asked)
    numbers = iter(range(len(nodes)))

    def rewrite(builder: Builder, node: Node) -> int | None:
        number = next(numbers)
        # In `where(z * z <= 1, sqrt(1 - z * z), 0)`, the root must not get an unrounded square.
        is_tested = number in tested and node.dtype in (FLOAT32, FLOAT64)
        detail = UNMERGED if is_tested else None
        if node.operation == "integer_pow":
            return _power(builder, node.arguments[0], node.detail[0], detail)
        if node.operation == "exp_difference":
            power = Node("exp", (builder.apply("sub", *node.arguments),), node.dtype)
            fast = _approximate(builder, power) if node.dtype == FLOAT32 else None
            return builder.apply("exp", *power.arguments) if fast is None else fast
        if node.operation == "mul" and is_tested:
            # A product that needs no rounding may as well be merged.
            detail = None if any(_is_halving(builder, i) for i in node.arguments) else detail
            return builder.apply("mul", *node.arguments, detail=detail)
        if number in exact or computed_as(node.dtype) != FLOAT32:
            return None
        if node.dtype == FLOAT32:
            return _approximate(builder, node)
        if node.dtype in HALVES and node.operation in _APPROXIMATED | {"exp", "log"}:
            arguments = tuple(builder.convert(i, FLOAT32) for i in node.arguments)
            wide = _approximate(builder, Node(node.operation, arguments, FLOAT32))
            return None if wide is None else builder.convert(wide, node.dtype)
        return None

    return program.rewritten(rewrite)


def _is_halving(builder: Builder, number: int) -> bool:
    """Whether a node is a constant such as 1/8."""
    value = builder.constant_value(number)
    return value is not None and 1e-18 < abs(value) < 1 and abs(math.frexp(value)[0]) == 0.5


def _power(builder: Builder, base: int, exponent: int, detail: str | None = None) -> int:
    one = builder.constant(1, builder.nodes[base].dtype)
    if exponent < 0:
        return builder.apply("div", one, _power(builder, base, -exponent, detail))
    if exponent == 0:
        return one
    root = _power(builder, base, exponent // 2, detail)
    square = builder.apply("mul", root, root, detail=detail)
    return builder.apply("mul", square, base, detail=detail) if exponent % 2 else square


def _approximate(builder: Builder, node: Node) -> int | None:
    """The node's fast form in float32, or None if it has none."""
    operation, arguments = node.operation, node.arguments
    if operation == "neg":
        return _scale(builder, arguments[0], -1.0)
    if operation == "mul" and (split := _split_constant(builder, node, "mul")):
        return _scale(builder, *split)
    if operation == "div":
        divisor = builder.constant_value(arguments[1])
        if divisor is not None and is_moderate(float(divisor)):
            return _scale(builder, arguments[0], 1 / float(divisor))
    if operation == "exp":
        power = _scale(builder, arguments[0], 1 / math.log(2))
        return builder.apply("exp2", power, detail=APPROXIMATE)
    if operation == "log":
        return _scale(builder, builder.apply("log2", *arguments, detail=APPROXIMATE), math.log(2))
    if operation in _APPROXIMATED:
        return builder.apply(operation, *arguments, detail=APPROXIMATE)
    return None


def is_moderate(value: float) -> bool:
    return 1e-18 < abs(value) < 1e18


def _split_constant(builder: Builder, node: Node, operation: str) -> tuple[int, float] | None:
    """Matches `operation(x, constant)`, in either order."""
    if node.operation == operation and node.detail != UNMERGED:
        for x, other in (node.arguments, node.arguments[::-1]):
            value = builder.constant_value(other)
            if value is not None and is_moderate(float(value)):
                return x, float(value)
    return None


def _scale(builder: Builder, x: int, factor: float) -> int:
    """factor * x, with the factor folded into x's own constants where that saves an instruction."""

    def constant(value: float) -> int:
        return builder.constant(value, FLOAT32)

    node = builder.nodes[x]
    if split := _split_constant(builder, node, "mul"):
        return builder.apply("mul", constant(factor * split[1]), split[0])
    if split := _split_constant(builder, node, "add"):
        offset = float(np.float32(factor)) * split[1]
        # An inexact offset would turn an exact zero into a small number.
        if is_moderate(offset) and float(np.float32(offset)) == offset:
            return builder.apply("add", _scale(builder, split[0], factor), constant(offset))
    if node.operation == "add":
        # The odd cubic of GELU: c * (y + k * y^3) is y * (c + c * k * y^2).
        y, term = node.arguments
        split = _split_constant(builder, builder.nodes[term], "mul")
        if split and split[0] == _power(builder, y, 3):
            curve = builder.apply("mul", constant(factor * split[1]), _power(builder, y, 2))
            return builder.apply("mul", y, builder.apply("add", curve, constant(factor)))
    return builder.apply("mul", constant(factor), x)
