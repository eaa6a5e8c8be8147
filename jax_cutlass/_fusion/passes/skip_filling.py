"""Spares a `scan` around our kernels the zeros in its stacks, and some copies of its slices."""

import jax

from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._base.loops import Loop, updates_of_slices
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._fusion.analysis.equations import is_rolled, our_calls_in
from jax_cutlass._fusion.analysis.placements import has_known_shards, has_one_device
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._primitive.unfilled_scan import is_sliced_as_bytes, unfilled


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
    if not is_plain:
        return False
    has_large_stacks = sum(map(size_in_bytes, loop.eqn.outvars[loop.carried :])) >= least_bytes
    has_nibbles = any(is_sliced_as_bytes(loop.jaxpr, part) for part in loop.slices)
    updates = updates_of_slices(loop.jaxpr, loop.constants + loop.carried, loop.carried)
    if not (has_large_stacks or (updates and has_one_device(loop.eqn.outvars)) or has_nibbles):
        return False
    # Over Auto axes, bare memory takes a callback from XLA. A loop whose kernels are all inside
    # `shard_map` has none so far, and so can be exported and cached.
    calls = our_calls_in(loop.eqn)
    has_callback = any(not has_known_shards(eqn.outvars) for eqn in calls)
    is_possible = has_callback or has_known_shards(loop.eqn.outvars)
    return bool(calls) and is_possible and is_rolled(loop.eqn) and not has_pending_sum(loop.eqn)
