"""Shows the primitive to checkpoint policies as the dot that it is."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.rules import define_checkpointing
from jax_cutlass._base.jaxprs import Atom, variables
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.reference import dimension_numbers
from jax_cutlass._primitive.rules.dead_code import equation_for
from jax_cutlass._primitive.rules.partial_evaluation import known_and_unknown


def saves_dot(policy: Callable[..., Any], factors: Sequence[Atom], numbers: Any) -> bool:
    """Whether a policy would save a `dot_general` that has these dimension numbers."""
    verdict = policy(
        lax.dot_general_p,
        *(atom.aval for atom in factors),
        dimension_numbers=numbers,
        precision=None,
        preferred_element_type=None,
        out_sharding=None,
    )
    return verdict is True or verdict is ad_checkpoint.Saveable


def _split(
    policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Decides which pass of a `checkpoint` runs the call.

    Returns its equation in the forward pass and in the backward one, or None; which results depend
    on a tangent; which results the backward pass computes itself; and the inputs to save for that.
    """
    count = len(eqn.outvars)
    missing = [var for var, has in zip(eqn.invars, available, strict=True) if not has]
    residuals = variables(missing)
    if any(unknown):
        avals = [var.aval for var in eqn.invars]
        known, others = known_and_unknown(eqn.params["spec"], avals, unknown)
        forward = equation_for(eqn, known)[0] if known else None
        return forward, eqn, [index in others for index in range(count)], [True] * count, residuals
    if saves_dot(policy, eqn.invars[:2], dimension_numbers(eqn.params["spec"])):
        return eqn, None, [False] * count, [False] * count, []
    return eqn, eqn, [False] * count, [True] * count, residuals


define_checkpointing(gemm_p, _split)
