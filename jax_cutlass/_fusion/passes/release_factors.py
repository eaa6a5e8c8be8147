"""Runs our kernels that read the largest factor one after another, so that XLA can free it.

    dx = gemm(e, w); dw = gemm(x, e)    ->    dx, e = barrier(dx, e); dx, dw = barrier(dx, dw)

On a mesh, XLA may put off a weight's gradient to hide a later collective behind it. The logits'
exponentials would then stay in memory through the backward pass of every layer. The smallest result
comes first, so the gathered weights are freed before their gradient needs as much room.
"""

from jax import lax
from jax.extend.core import Var

from jax_cutlass._base.jaxprs import size_in_bytes, variables
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p


def release_factors(body: Body) -> Body:
    calls = [eqn for eqn in body.equations if eqn.primitive is gemm_p]
    if body.policy.expects_gradient or all(has_one_device(eqn.outvars) for eqn in calls):
        return body
    factors = (var for eqn in calls for var in variables(eqn.invars[:2]))
    flow, factor = body.flow, max(factors, key=size_in_bytes, default=None)
    readers = [eqn for eqn in calls if any(atom is factor for atom in eqn.invars)]
    results = [var for eqn in readers for var in eqn.outvars]
    if len(readers) < 2 or factor not in flow.definitions or factor in flow.outputs:
        return body
    inputs = variables(atom for eqn in readers for atom in eqn.invars)
    if size_in_bytes(factor) <= sum(map(size_in_bytes, results)) or flow.needs_any(inputs, results):
        return body
    readers.sort(key=lambda eqn: sum(map(size_in_bytes, eqn.outvars)))
    changed, barriers, held = {}, [], [factor]
    for eqn in readers:
        invars = [held[0] if atom is factor else atom for atom in eqn.invars]
        changed[eqn] = new = eqn.replace(invars=invars, outvars=[Var(x.aval) for x in eqn.outvars])
        given, held = [*held, *new.outvars], [Var(x.aval) for x in (*held, *new.outvars)]
        if eqn is readers[-1]:
            given, held = given[1:], [var for each in readers for var in each.outvars]
            if body.outer.slices:
                barriers.append(Replacement(new, lambda *x: x, given, held))
                break
        barriers.append(Replacement(new, lambda *x: lax.optimization_barrier(x), given, held))
    return splice(body.with_changed(changed), barriers)
