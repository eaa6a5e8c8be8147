"""Drops the sharding constraints that leave XLA no choice, as on a mesh of one device.

z = with_sharding_constraint(x @ w, spec); h = gelu(z)    ->    z = x @ w; h = gelu(z)
"""

from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.inlining import Inliner
from jax_cutlass._base.jaxprs import aval_of, trace_beside, variables
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._primitive.sharding.assignment import auto_size


def drop_constraints(body: Body) -> Body:
    # A result's constraint stops no epilogue, and names the sharding that the caller gets.
    results = set(variables(body.outputs))
    idle = {eqn for eqn in body.equations if _is_idle(eqn) and eqn.outvars[0] not in results}
    if not idle:
        return body

    def identity(eqn: JaxprEqn) -> Any:
        return trace_beside(eqn, lambda array: array, eqn.invars) if eqn in idle else None

    inliner = Inliner(identity, keeps_lines=True)
    for eqn in body.equations:
        inliner.add(eqn)
    outputs = inliner.renamed(body.outputs)
    # Equations that read a value and its constrained copy are now repeats.
    return inline_calls(replace(body, equations=inliner.equations, outputs=outputs))


def _is_idle(eqn: JaxprEqn) -> bool:
    """One that first brings a value onto its mesh is not: it may choose the program's device."""
    if (sharding := constrained_sharding(eqn)) is None or auto_size(sharding.mesh) > 1:
        return False
    return bool(aval_of(eqn.invars[0]).sharding.mesh == sharding.mesh.abstract_mesh)
