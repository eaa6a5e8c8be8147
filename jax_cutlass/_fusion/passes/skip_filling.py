"""Spares a `scan` around our kernels the pass that fills its stacks with zeros."""

import jax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.equations import runs_our_products
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._primitive.unfilled_scan import unfilled


def skip_filling(body: Body) -> Body:
    if not body.policy.works_in_place:
        return body
    least = body.policy.device.profile.xla.least_filled_bytes
    return body.with_changed({eqn: unfilled(eqn) for eqn in body.equations if _gains(eqn, least)})


def _gains(eqn: JaxprEqn, least_bytes: int) -> bool:
    loop = Loop.of(eqn)
    if loop is None or is_on_host(eqn) or eqn.params["unroll"] != 1:
        return False
    stacks = eqn.outvars[loop.carried :]
    is_plain = all(
        isinstance(aval.size, int)
        and aval.sharding.mesh.empty
        and aval.memory_space is jax.memory.Space.Device
        for aval in map(aval_of, eqn.outvars)
    )
    if not is_plain or loop.length < 2 or sum(map(size_in_bytes, stacks)) < least_bytes:
        return False
    return runs_our_products(eqn)
