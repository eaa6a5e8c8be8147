"""Makes the rewrites that need a forward and a backward pass together, where a call parts them.

scan: p = softmax(q @ k.T); o = p @ v; save p    ->    scan: o, m, l = chain(...); save o, m, l
scan: read p; dv = p.T @ do; ...                 ->    scan: read o, m, l; dk, dv = chain(...)

Around experts, the backward loop cannot see by itself that its indices are a permutation. `grad`
divides a `shard_map` in the same way.
"""

from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import with_nested
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.chain_regions import may_start_chain
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.flatten_routes import flatten_routes
from jax_cutlass._fusion.passes.invert_routes import invert_routes
from jax_cutlass._fusion.passes.joint_loops import lifted_from, rewritten_jointly
from jax_cutlass._fusion.passes.joint_shard_maps import rewrite_shard_map_pairs
from jax_cutlass._fusion.passes.loop_pairs import rewrite_pairs
from jax_cutlass._fusion.passes.move_row_scales import move_row_scales
from jax_cutlass._fusion.passes.sort_rows import sort_rows
from jax_cutlass._fusion.passes.take_chains import chain_results, take_chains
from jax_cutlass._primitive.dots import is_ragged


def rewrite_across_calls(body: Body) -> Body:
    if not body.policy.is_tuned:
        return body
    body = rewrite_shard_map_pairs(body, _may_gain, _rewrite)
    if not any(_may_gain(loop.eqn) for loop in body.loops):
        return body
    body = rewrite_pairs(body, _rewritten)
    for place in range(len(body.loops)):
        # A loop that has all of its work is rewritten like any other body.
        if place < len(loops := body.loops) and lifted_from(body, loops[place : place + 1]):
            body = _rewritten(body, loops[place], None) or body
    return body


def follow_routes(body: Body) -> Body:
    return move_row_scales(invert_routes(sort_rows(flatten_routes(body))))


def _may_gain(call: JaxprEqn) -> bool:
    return any(may_start_chain(eqn) or is_ragged(eqn) for eqn in with_nested(call))


def _rewritten(body: Body, forward: Loop, backward: Loop | None) -> Body | None:
    return rewritten_jointly(body, forward, backward, _rewrite) if _may_gain(forward.eqn) else None


def _rewrite(body: Body) -> Body | None:
    routed = follow_routes(body)
    chained = take_chains(routed)
    has_new_chain = not chain_results(chained.equations) <= chain_results(routed.equations)
    return chained if has_new_chain else None if routed is body else routed
