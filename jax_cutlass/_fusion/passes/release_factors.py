"""Runs our kernels that read the largest factor one after another, so that XLA can free it.

    dx = gemm(e, w); dw = gemm(x, e)    ->    dx, e = barrier(dx, e); dw, dx = gemm(x, e), dx

On a mesh, XLA may put off a weight's gradient to hide a later collective behind it. The logits'
exponentials would then stay in memory through the backward pass of every layer. So that gradient's
call has the other results as its `Passengers`. It comes last, so that the gathered weights are
freed before their gradient needs as much room.
"""

from dataclasses import replace

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import aval_of, size_in_bytes, variables
from jax_cutlass._base.placement import only_reshards
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.placements import fits, has_one_device, numbered
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.pieces import Call, Window, pieces_p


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
    *first, last = sorted(readers, key=lambda eqn: _keeps_the_columns(eqn, factor))
    first = [_last_placing(flow, eqn) for eqn in first]
    windows = (tuple(Window(x, aval_of(x).shape) for x in xs) for xs in (last.invars, last.outvars))
    call = Call(last.params["spec"], next(windows), (), next(windows))
    if call.spec.quantizes or not fits(call):
        return body
    changed = {eqn: eqn.replace(outvars=[Var(x.aval) for x in eqn.outvars]) for eqn in first}
    early = [var for eqn in changed.values() for var in eqn.outvars]
    outputs = [*last.outvars, *(var for eqn in first for var in eqn.outvars)]
    (tied,), read, _ = numbered([replace(call, passengers=len(early))])

    def function(shared: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        shared, passengers = lax.optimization_barrier((shared, arrays[len(read) :]))
        inputs = [shared if atom is factor else x for atom, x in zip(read, arrays, strict=False)]
        types = tuple(map(aval_of, outputs))
        return list(pieces_p.bind(*inputs, *passengers, calls=(tied,), types=types))

    new = Replacement(last, function, [factor, *read, *early], outputs)
    return splice(body.with_changed(changed), [new])


def _last_placing(flow: Dataflow, eqn: JaxprEqn) -> JaxprEqn:
    """Follows a result through its shardings, since no reduce-scatter forms across a barrier."""
    users = [x for var in eqn.outvars if flow.is_read_once(var) for x in flow.users[var]]
    is_placed = len(users) == len(eqn.outvars) == 1 and only_reshards(users[0])
    return _last_placing(flow, users[0]) if is_placed else eqn


def _keeps_the_columns(call: JaxprEqn, factor: Var) -> bool:
    """Whether a call does not sum over the factor's last axis, as a weight's gradient does not."""
    spec = call.params["spec"]
    return set(spec.inputs[call.invars[0] is not factor][-1:]) <= set(spec.space)
