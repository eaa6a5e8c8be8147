"""Moves the splits of products onto their factors, and the concatenations that mirror them.

A layer with packed weights has a split in its forward pass and a concatenation in its backward one.
Both kinds of rewrite are tried together, as each trial prices the whole body.
"""

from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.distribute_products import distributed_products
from jax_cutlass._fusion.passes.move_views import moved_views
from jax_cutlass._fusion.passes.regrouping import regroup_where_it_pays


def divide_products(body: Body) -> Body:
    if not body.policy.works_in_place:
        return regroup_where_it_pays(body, moved_views)
    moved, distributed = list(moved_views(body.flow)), list(distributed_products(body.flow))
    claimed = {dot for proposal in moved for dot in proposal.dots}
    if all(claimed.isdisjoint(proposal.dots) for proposal in distributed):
        return regroup_where_it_pays(body, lambda _: [*moved, *distributed])
    # A dot that is to have both rewrites gets one after the other.
    return regroup_where_it_pays(regroup_where_it_pays(body, lambda _: moved), distributed_products)
