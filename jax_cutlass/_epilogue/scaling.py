"""The scaling by alpha and beta: its definition, and how to recognise it in a program."""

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


def _with_source(product: str, beta: str, c: str) -> str:
    return f"add({product},select_n(eq({beta},0),mul({beta},{c}),0))"


_FORMS = {
    "product0": (False, False),
    "mul(operand0,product0)": (True, False),
    _with_source("product0", "operand0", "operand1"): (False, True),
    _with_source("mul(operand0,product0)", "operand1", "operand2"): (True, True),
}
_LARGEST_FORM = 16


def as_linear_scaling(program: Program) -> tuple[bool, bool] | None:
    """Whether alpha and whether beta * c are there, if the program is only those and a cast."""
    if len(program.outputs) != 1 or len(program.nodes) > _LARGEST_FORM:
        return None
    output = unrounded(program, program.outputs[0])
    dtype = program.nodes[output].dtype

    def spell(number: int) -> str:
        node = program.nodes[number]
        if computed_as(node.dtype) != dtype and node.operation != "eq":
            return "?"
        if node.operation == "constant":
            return "0" if node.value == 0 else "?"
        if node.operation == "convert_element_type" and node.dtype == dtype:
            return spell(node.arguments[0])
        if node.arguments:
            return f"{node.operation}({','.join(map(spell, node.arguments))})"
        return f"{node.operation}{node.detail}"

    form = _FORMS.get(spell(output))
    return form if is_float(dtype) or form == (False, False) else None
