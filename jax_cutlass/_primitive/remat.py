"""Shows the primitive to checkpoint policies as the dot that it is."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import ad_checkpoint, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval as pe

from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.reference import dimension_numbers


def _split(
    policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """The forward and backward equations, the unknown and recomputed outputs, and residuals."""
    count = len(eqn.outvars)
    residuals = [
        var
        for var, has in zip(eqn.invars, available, strict=True)
        if isinstance(var, Var) and not has
    ]
    if any(unknown):
        return None, eqn, [True] * count, [True] * count, residuals
    verdict = policy(
        lax.dot_general_p,
        *(var.aval for var in eqn.invars[:2]),
        dimension_numbers=dimension_numbers(eqn.params["spec"]),
        precision=None,
        preferred_element_type=None,
        out_sharding=None,
    )
    if verdict is True or verdict is ad_checkpoint.Saveable:
        return eqn, None, [False] * count, [False] * count, []
    return eqn, eqn, [False] * count, [True] * count, residuals


pe.partial_eval_jaxpr_custom_rules[gemm_p] = _split
