"""Puts kernels in the place of chained products, so that the large values between never exist.

s = q @ k.T; p = softmax(s); o = p @ v             ->    o, m, l = chain(q, k, v)
dp = do @ v.T; ds = p * (dp - sum(p * dp))         ->    d = sum(do * o)
dq = ds @ k; dk = ds.T @ q; dv = p.T @ do          ->    dq = chain(...); dk, dv = chain(...)
"""

import graphlib
from dataclasses import replace

from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT16, FLOAT32
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._epilogue.chains.graph import Dependencies
from jax_cutlass._epilogue.errors import EpilogueError, UnfusableError
from jax_cutlass._fusion.analysis.chain_programs import chain_passes, chain_replacement
from jax_cutlass._fusion.analysis.chain_regions import ChainRegion, ChainSearch, may_start_chain
from jax_cutlass._fusion.analysis.chain_sites import ChainSite, chain_site
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing.chains import chain_price
from jax_cutlass._fusion.pricing.choice import NO_GAIN, RERANKED, TOO_LARGE
from jax_cutlass._primitive.notes import LeftToXlaError

NOT_CHAINED = "it is not chained"


def take_chains(body: Body) -> Body:
    if not body.policy.takes_chains or not any(map(may_start_chain, body.equations)):
        return body
    search = ChainSearch(body.head_flow)
    regions, declined = [], dict[Var, str]()
    for found in search.regions():
        if found.second_products:
            regions.append(found)
        elif found.stop and found.row and found.stop.operation != "reshape":
            declined |= dict.fromkeys(found.factors, f"{NOT_CHAINED}: {found.stop}")
    dependencies = Dependencies(body.equations if regions else (), [x.items for x in regions])

    taken: dict[ChainRegion, Replacement] = {}
    claimed: set[Var] = set()
    for found in regions:
        if not claimed.isdisjoint(found.dots):
            continue
        try:
            offer = _offer(body, found, chain_site(search, found, dependencies))
        except (UnfusableError, LeftToXlaError) as error:
            declined |= dict.fromkeys(found.dots, f"{NOT_CHAINED}: {error}")
            continue
        if offer:
            taken[found] = offer
            claimed.update(found.dots)
    while True:
        try:
            noted = replace(body, declined={**declined, **body.declined})
            return splice(noted, list(taken.values()))
        except graphlib.CycleError as error:
            cycle = {var for eqn in error.args[1] for var in eqn.outvars}
            *_, stuck = (found for found, new in taken.items() if cycle.intersection(new.outputs))
            declined |= dict.fromkeys(
                stuck.dots, f"{NOT_CHAINED}: it and another wait for each other"
            )
            del taken[stuck]


def _offer(body: Body, found: ChainRegion, site: ChainSite) -> Replacement | None:
    """Returns the kernels that are to run a chain, or None if ordinary ones should.

    Raises UnfusableError or LeftToXlaError with any reason that `explain` should give.
    """
    flow, policy = body.head_flow, body.policy
    if not flow.reranked.isdisjoint([*found.region.axes, *(x.result for x in found.items)]):
        raise UnfusableError(RERANKED)
    if policy.expects_gradient and _loses_range(site):
        raise UnfusableError("its gradient would round a float32 cotangent to float16")
    try:
        passes = chain_passes(site, body.constants, is_repeated=body.outer.recomputes)
    except EpilogueError:
        raise UnfusableError(TOO_LARGE) from None
    offer = chain_replacement(site, passes, flow.differentiable)
    price = chain_price(
        site, passes, offer.jaxpr, policy.device, expects_gradient=policy.expects_gradient
    )
    objection = None if price.gain > price.error else NO_GAIN
    if objection and not found.has_softmax:
        return None
    offer = offer.in_steps(price.gain)
    if reason := policy.decide([offer], objection, body.outer.place):
        raise UnfusableError(f"{found.stop}" if objection and found.stop else reason)
    return offer


def _loses_range(site: ChainSite) -> bool:
    """Whether JAX would multiply a first product's cotangent in float32, and a chain in float16."""
    dots = (site.dtypes[var] for var in site.graph.products)
    is_named = not isinstance(site.anchor.params["precision"], tuple | None)
    return not is_named and any((x.factors, x.result) == (FLOAT16, FLOAT32) for x in dots)
