"""A rewritten program that is only for lowering, and the one that transformations get instead.

Two rewrites are right only if no `grad` follows. No gradient passes through a quantiser that
products share, and a checkpoint's policy looks for the names that would stop an epilogue.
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

final_program_p = StagedPrimitive("cutlass_final_program")


def standing_for(fast: Any, find_plain: Callable[[], Any]) -> Any:
    """A jaxpr that runs `fast`. The plain one takes its constants as the first inputs."""

    def plain(*inputs: Any) -> Sequence[jax.Array]:
        return jaxpr_as_fun(find_plain())(*inputs)

    inner, outputs = open_jaxpr(fast), list(map(Var, fast.out_avals))
    params = {"jaxpr": with_constants_as_inputs(fast), "plain": plain}
    inputs = [*inner.constvars, *inner.invars]
    call = new_jaxpr_eqn(inputs, outputs, final_program_p, params, fast.effects)
    return replace_equations(fast, [call], outputs)


def _lower(context: Any, *values: Any, jaxpr: Any, plain: Any) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *values)


final_program_p.spelled_out = lambda *inputs, jaxpr, plain: plain(*inputs)
final_program_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, plain: (jaxpr.out_avals, jaxpr.effects)
)
mlir.register_lowering(final_program_p, _lower)
