"""Computes, with NumPy, the parts of a scalar program that are known while tracing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_cutlass._base.dtypes import BOOL, computed_as, is_float
from jax_cutlass._epilogue.program import Builder, Node, Program


def _divide(a: Any, b: Any) -> Any:
    """As in JAX, integers round towards zero, and give all bits set when divided by zero."""
    return a / b if is_float(a.dtype) else np.where(b == 0, ~(a - a), (a - np.fmod(a, b)) // b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": lambda a, b: np.fmod(a, b) if is_float(a.dtype) else np.where(b == 0, a, np.fmod(a, b)),
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "exp": np.exp,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases, mode="clip"),
    "convert_element_type": lambda x: x,
}


def _has_numpy_form(node: Node, nodes: Sequence[Node]) -> bool:
    """NumPy does not saturate a cast from a float to an integer."""
    if node.operation == "convert_element_type" and is_float(nodes[node.arguments[0]].dtype):
        return is_float(node.dtype) or node.dtype == BOOL
    return node.operation in _FUNCTIONS


def _apply(node: Node, arguments: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        wide = [np.asarray(own, computed_as(own.dtype)) for own in arguments]
        return np.asarray(_FUNCTIONS[node.operation](*wide)).astype(node.dtype, copy=False)


def fold(builder: Builder, node: Node) -> int | None:
    """The rewrite that computes what follows from constants, and resolves their branches."""
    values = list(map(builder.constant_value, node.arguments))
    known = [value is not None for value in values]
    if known and all(known) and _has_numpy_form(node, builder.nodes):
        return builder.constant(_apply(node, values), node.dtype)
    if node.operation == "select_n":
        if len(set(node.arguments[1:])) == 1:
            return node.arguments[1]
        if known[0] and values[0].dtype == BOOL:
            return node.arguments[1 + int(values[0])]
    if node.operation in ("and", "or") and node.dtype == BOOL and any(known):
        constant, other = node.arguments if known[0] else node.arguments[::-1]
        return other if builder.constant_value(constant) == (node.operation == "and") else constant
    return None


def is_static(program: Program) -> bool:
    """Whether `evaluate_static` can run it."""
    return all(
        node.operation in ("index", "constant") or _has_numpy_form(node, program.nodes)
        for node in program.nodes
    )


def evaluate_static(program: Program, indices: Mapping[int, Any]) -> list[Any]:
    """Runs a program that reads no array. `indices` has an array of each label's positions."""
    values: list[Any] = []
    for node in program.nodes:
        if node.arguments:
            values.append(_apply(node, [values[number] for number in node.arguments]))
        else:
            values.append(indices[node.detail] if node.operation == "index" else node.value)
    return [values[number] for number in program.outputs]
