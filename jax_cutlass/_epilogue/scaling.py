"""The scaling by alpha and beta: its definition, and how to recognise it in a program."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_cutlass._base.dtypes import computed_as, is_float
from jax_cutlass._epilogue.printer import unrounded
from jax_cutlass._epilogue.program import Program


@jax.custom_jvp
def scale_source(beta: jax.Array, c: jax.Array) -> jax.Array:
    """beta * c by the BLAS rule: zero for beta = 0, even where c is NaN."""
    return jnp.where(beta == 0, jnp.zeros((), c.dtype), beta * c)


def _scale_source_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (beta, c), (beta_dot, c_dot) = primals, tangents
    # Symbolic zeros keep a NaN in c out of every derivative but that in beta.
    terms = [] if isinstance(beta_dot, SymbolicZero) else [beta_dot * c]
    terms += [] if isinstance(c_dot, SymbolicZero) else [beta * c_dot]
    return scale_source(beta, c), sum(terms[1:], terms[0])


scale_source.defjvp(_scale_source_jvp, symbolic_zeros=True)


@dataclass(frozen=True)
class LinearScaling:
    """Which terms of `alpha * product + beta * c` a program has. Its operands are in that order."""

    has_alpha: bool
    has_source: bool

    @property
    def scalars(self) -> int:
        return self.has_alpha + self.has_source

    @property
    def operands(self) -> int:
        return self.scalars + self.has_source


def as_linear_scaling(program: Program) -> LinearScaling | None:
    """None unless the program is only that scaling, in the accumulator's dtype, and a cast."""
    if len(program.outputs) != 1:
        return None
    output = unrounded(program, program.outputs[0])
    dtype = program.nodes[output].dtype

    def matches(number: int, pattern: "_Pattern") -> bool:
        node = program.nodes[number]
        if node.operation != "eq" and computed_as(node.dtype) != dtype:
            return False
        if node.operation == "convert_element_type" and node.dtype == dtype:
            # The ports widen a 16-bit operand themselves.
            return matches(node.arguments[0], pattern)
        detail = node.value if node.operation == "constant" else node.detail
        return (
            (node.operation, detail) == (pattern.operation, pattern.detail)
            and len(node.arguments) == len(pattern.arguments)
            and all(map(matches, node.arguments, pattern.arguments))
        )

    terms = (False, True) if is_float(dtype) else (False,)
    forms = (LinearScaling(alpha, source) for alpha in terms for source in terms)
    return next((form for form in forms if matches(output, _pattern(form))), None)


@dataclass(frozen=True)
class _Pattern:
    operation: str
    arguments: tuple["_Pattern", ...] = ()
    detail: int | None = None


def _pattern(form: LinearScaling) -> _Pattern:
    """What `alpha * product + scale_source(beta, c)` becomes in a program."""
    operands = (_Pattern("operand", detail=index) for index in range(form.operands))
    total, zero = _Pattern("product", detail=0), _Pattern("constant", detail=0)
    if form.has_alpha:
        total = _Pattern("mul", (next(operands), total))
    if form.has_source:
        beta, c = operands
        cases = _Pattern("mul", (beta, c)), zero
        source = _Pattern("select_n", (_Pattern("eq", (beta, zero)), *cases))
        total = _Pattern("add", (total, source))
    return total
