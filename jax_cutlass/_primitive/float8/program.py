"""A whole program in which products share quantisers, and the one that stands in for it.

No gradient passes through a quantiser, and the backward products need the factors from before it.
So every transformation gets the program in which each call still `quantizes` for itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var, jaxpr_as_fun, new_jaxpr_eqn
from jax.interpreters import mlir

from jax_cutlass._base.compat.equations import (
    open_jaxpr,
    replace_equations,
    with_constants_as_inputs,
)
from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._primitive.float8.quantizer import quantize_p

float8_program_p = StagedPrimitive("cutlass_float8_program")


def standing_for(fast: Any, find_plain: Callable[[], Any]) -> Any:
    """A jaxpr that runs `fast`. The plain one takes its constants as the first inputs."""
    if not any(eqn.primitive is quantize_p for eqn in equations_in(fast)):
        return fast

    def plain(*inputs: Any) -> Sequence[jax.Array]:
        return jaxpr_as_fun(find_plain())(*inputs)

    inner, outputs = open_jaxpr(fast), list(map(Var, fast.out_avals))
    params = {"jaxpr": with_constants_as_inputs(fast), "plain": plain}
    inputs = [*inner.constvars, *inner.invars]
    call = new_jaxpr_eqn(inputs, outputs, float8_program_p, params, fast.effects)
    return replace_equations(fast, [call], outputs)


def _lower(context: Any, *values: Any, jaxpr: Any, plain: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *values)


float8_program_p.spelled_out = lambda *inputs, jaxpr, plain: plain(*inputs)
float8_program_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, plain: (jaxpr.out_avals, jaxpr.effects)
)
mlir.register_lowering(float8_program_p, _lower)
