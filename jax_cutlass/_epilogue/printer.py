"""Prints a scalar program as a C++ functor. Nothing that the user named reaches the text."""

import math
from collections.abc import Sequence

from jax import lax

from jax_cutlass._base.dtypes import (
    BOOL,
    CPP_NAMES,
    FLOAT32,
    DType,
    computed_as,
    is_float,
    is_narrow_float,
)
from jax_cutlass._epilogue.optimize import APPROXIMATE, UNMERGED
from jax_cutlass._epilogue.program import Node, Program
from jax_cutlass._epilogue.typical import TypicalCase

# In these, {f} is the suffix of a float function and {T} is the result's type.
_LIBRARY = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log
    log1p log2 rsqrt sin sinh sqrt tan tanh
"""
_ANY = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "max": "math::maximum({0}, {1})",
    "min": "math::minimum({0}, {1})",
    "clamp": "math::minimum(math::maximum({1}, {0}), {2})",
    "sign": "math::sign({0})",
    "is_finite": "math::is_finite({0})",
}
_FLOAT = {name: name + "{f}({0})" for name in _LIBRARY.split()} | {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "rem": "fmod{f}({0}, {1})",
    "pow": "pow{f}({0}, {1})",
    "atan2": "atan2{f}({0}, {1})",
    "erf_inv": "erfinv{f}({0})",
    "logistic": "1 / (1 + exp{f}(-{0}))",
}
_INTEGER = {
    "add": "math::add({0}, {1})",
    "sub": "math::subtract({0}, {1})",
    "mul": "math::multiply({0}, {1})",
    "div": "math::divide({0}, {1})",
    "rem": "math::remainder({0}, {1})",
    "neg": "math::negate({0})",
    "abs": "math::absolute({0})",
    "and": "{T}({0} & {1})",
    "or": "{T}({0} | {1})",
    "xor": "{T}({0} ^ {1})",
    "not": "{T}(~{0})",
    "shift_left": "math::shift_left({0}, {1})",
    "shift_right_logical": "math::shift_right_logical({0}, {1})",
    "shift_right_arithmetic": "math::shift_right_arithmetic({0}, {1})",
    "population_count": "math::population_count({0})",
    "clz": "math::leading_zeros({0})",
}
# These give one of their arguments, or its negative, so a narrow result needs no rounding.
_EXACT = frozenset(
    ["constant", "neg", "abs", "max", "min", "clamp", "select_n", "sign", "bitcast_convert_type"]
)


def _type(dtype: DType) -> str:
    return CPP_NAMES[computed_as(dtype)]


def print_functor(
    program: Program,
    accumulator: DType,
    products: int,
    operands: Sequence[DType],
    typical: TypicalCase | None = None,
) -> str:
    """Defines `Generated`, for an optimized program that has no index nodes."""
    sums = [f"{_type(accumulator)} product{index}" for index in range(products)]
    others = [f"{_type(dtype)} operand{index}" for index, dtype in enumerate(operands)]
    members = _function("apply", sums + others, program)
    if typical:
        members += "  static constexpr bool kHasTypicalCase = true;\n"
        members += _function("apply_typical", sums + others, typical.program)
        span = f"int32 operand{len(operands)}"
        members += _function("is_typical", [*others, span], typical.condition)
    return f"struct Generated : Functor {{\n{members}}};\n"


def print_chain_function(name: str, program: Program, tiles: int) -> str:
    """Defines a function of so many float tiles, and of the operands that it reads."""
    operands = {node.detail: node.dtype for node in program.nodes if node.operation == "operand"}
    parameters = [f"float product{index}" for index in range(tiles)]
    parameters += [f"{_type(dtype)} operand{index}" for index, dtype in operands.items()]
    reads = f"  using Reads = Indices<{', '.join(map(str, operands))}>;\n"
    return f"struct {name} {{\n{reads}{_function('apply', parameters, program)}}};\n"


def _function(name: str, parameters: Sequence[str], program: Program) -> str:
    names: list[str] = []
    lines = []
    for number, node in enumerate(program.nodes):
        if node.operation in ("product", "operand"):
            names.append(f"{node.operation}{node.detail}")
            continue
        names.append(f"value{number}")
        arguments = [names[i] for i in node.arguments]
        if node.operation == "weighted":
            pair = f"Weighted<{_type(node.dtype)}> {names[number]}{{{', '.join(arguments)}}}"
            lines.append(f"    const {pair};\n")
            continue
        expression = _expression(program, node, arguments)
        if is_narrow_float(node.dtype) and node.operation not in _EXACT:
            expression = f"round_to<{CPP_NAMES[node.dtype]}>({expression})"
        lines.append(f"    const {_type(node.dtype)} {names[number]} = {expression};\n")
    results = ", ".join(names[unrounded(program, output)] for output in program.outputs)
    return (
        f"  static JC_DEVICE auto {name}({', '.join(parameters)}) {{\n"
        f"{''.join(lines)}"
        f"    return tuple_of({results});\n"
        "  }\n"
    )


def unrounded(program: Program, output: int) -> int:
    """The node before an output's last cast to a narrow float, which the store itself performs."""
    node = program.nodes[output]
    if node.operation == "convert_element_type" and is_narrow_float(node.dtype):
        (source,) = node.arguments
        if computed_as(program.nodes[source].dtype) == FLOAT32:
            return source
    return output


def _expression(program: Program, node: Node, arguments: Sequence[str]) -> str:
    operation, result = node.operation, _type(node.dtype)
    suffix = "f" if result == "float" else ""
    if operation == "constant":
        return _constant(node)
    source = program.nodes[node.arguments[0]].dtype
    if node.detail == APPROXIMATE:
        return f"approximate::{operation}({', '.join(arguments)})"
    if node.detail == UNMERGED:
        return f"arch::rounded_product({', '.join(arguments)})"
    if operation == "mul" and result == "float":
        for number, other in zip(node.arguments, arguments[::-1], strict=True):
            factor = program.nodes[number]
            if factor.operation == "constant" and abs(factor.value) == 2:
                return f"arch::doubled({'-' if factor.value < 0 else ''}{other})"
    if operation == "convert_element_type":
        if is_float(source) and not is_float(node.dtype) and node.dtype != BOOL:
            return f"math::to_integer<{result}>({arguments[0]})"
        return f"{result}({arguments[0]})"
    if operation == "bitcast_convert_type":
        return f"math::reinterpret<{CPP_NAMES[node.dtype]}, {CPP_NAMES[source]}>({arguments[0]})"
    if operation == "select_n":
        which, *cases = arguments
        choices = [f"{which} <= {index} ? {case} : " for index, case in enumerate(cases[:-1])]
        return "".join(choices) + cases[-1]
    if operation == "round":
        to_even = node.detail == (lax.RoundingMethod.TO_NEAREST_EVEN,)
        return f"{'rint' if to_even else 'round'}{suffix}({arguments[0]})"
    if operation == "reduce_precision":
        exponent, mantissa = map(int, node.detail)
        return f"math::reduce_precision<{exponent}, {mantissa}>({arguments[0]})"
    if operation == "not" and node.dtype == BOOL:
        return f"!{arguments[0]}"
    forms = _ANY | (_FLOAT if is_float(node.dtype) else _INTEGER)
    return forms[operation].format(*arguments, f=suffix, T=result)


def _constant(node: Node) -> str:
    name = _type(node.dtype)
    if not is_float(node.dtype):
        return f"{name}({int(node.value) % 2**64}ull)"
    value = float(node.value)
    if math.isnan(value):
        return "bit_cast<float>(0x7fffffffu)"
    if math.isinf(value):
        return f"math::{'highest' if value > 0 else 'lowest'}<{name}>()"
    return f"{name}({value!r})"
