"""Spares a `scan` around our kernels the pass that fills its stacks with zeros."""

import jax

from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._base.loops import Loop
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._fusion.analysis.equations import is_rolled, our_calls_in
from jax_cutlass._fusion.analysis.placements import has_known_shards
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._primitive.unfilled_scan import unfilled


def skip_filling(body: Body) -> Body:
    if not body.policy.works_in_place:
        return body
    least = body.policy.device.profile.xla.least_filled_bytes
    return body.with_changed({x.eqn: unfilled(x.eqn) for x in body.loops if _gains(x, least)})


def _gains(loop: Loop, least_bytes: int) -> bool:
    avals = map(aval_of, loop.eqn.outvars)
    is_plain = all(
        isinstance(x.size, int) and x.memory_space is jax.memory.Space.Device for x in avals
    )
    if not is_plain or sum(map(size_in_bytes, loop.eqn.outvars[loop.carried :])) < least_bytes:
        return False
    # Over Auto axes, bare memory takes a callback from XLA. A loop whose kernels are all inside
    # `shard_map` has none so far, and so can be exported and cached.
    calls = our_calls_in(loop.eqn)
    has_callback = any(not has_known_shards(eqn.outvars) for eqn in calls)
    is_possible = has_callback or has_known_shards(loop.eqn.outvars)
    return bool(calls) and is_possible and is_rolled(loop.eqn) and not has_pending_sum(loop.eqn)
