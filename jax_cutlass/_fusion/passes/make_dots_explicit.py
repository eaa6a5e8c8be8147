"""Gives a dot that runs by itself under `auto_axes` the Explicit types of the values around it.

    auto_axes(dot, out_sharding=spec)(a, b)    ->    dot(a, b, out_sharding=spec)

XLA partitions both alike. In the second form its shards are known, and an epilogue can follow it.
"""

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import current_mesh_of
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice


def make_dots_explicit(body: Body) -> Body:
    exits = [eqn for eqn in body.equations if _leaves_auto_axes(eqn)]
    return splice(body, [new for eqn in exits if (new := _explicit_dot(body.flow, eqn))])


def _leaves_auto_axes(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "reshard" or has_pending_sum(eqn):
        return False
    before, after = (aval_of(atom).sharding.mesh for atom in (*eqn.invars, *eqn.outvars))
    is_typed = after.explicit_axes and not after.auto_axes and current_mesh_of(eqn) == after
    return bool(before.auto_axes and is_typed)


def _explicit_dot(flow: Dataflow, reshard: JaxprEqn) -> Replacement | None:
    """Returns None unless a dot, or its transpose, is all that happens under `auto_axes`."""

    def producer(atom: Atom, name: str) -> JaxprEqn | None:
        return eqn if (eqn := flow.producer(atom)) and eqn.primitive.name == name else None

    (value,), sharding = reshard.invars, aval_of(reshard.outvars[0]).sharding
    order = tuple(range(aval_of(value).ndim))
    while flow.is_read_once(value) and (eqn := producer(value, "transpose")):
        value, order = eqn.invars[0], tuple(eqn.params["permutation"][axis] for axis in order)
    if not flow.is_read_once(value) or (dot := producer(value, "dot_general")) is None:
        return None
    factors = [entry.invars[0] for atom in dot.invars if (entry := producer(atom, "reshard"))]
    if len(factors) < 2 or any(aval_of(atom).sharding.mesh != sharding.mesh for atom in factors):
        return None
    spec = jax.P(*(sharding.spec[order.index(axis)] for axis in range(len(order))))
    params = dot.params | {"out_sharding": sharding.update(spec=spec)}

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return [lax.transpose(lax.dot_general_p.bind(*arrays, **params), order)]

    return Replacement(reshard, function, factors, reshard.outvars)
