"""Puts kernels in the place of chained products, so that the large values between never exist.

s = q @ k.T; p = softmax(s); o = p @ v             ->    o, m, l = chain(q, k, v)
dp = do @ v.T; ds = p * (dp - sum(p * dp))         ->    d = sum(do * o)
dq = ds @ k; dk = ds.T @ q; dv = p.T @ do          ->    dq = chain(...); dk, dv = chain(...)
"""

import functools
import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_own_softmax
from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import aval_of, needed_for, variables
from jax_cutlass._base.placement import divided_axes
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._epilogue.chains.graph import Dependencies
from jax_cutlass._epilogue.errors import EpilogueError, UnfusableError
from jax_cutlass._epilogue.picks import without_rule
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes, is_reshape
from jax_cutlass._fusion.analysis.chain_concatenations import InParts
from jax_cutlass._fusion.analysis.chain_programs import chain_passes, chain_replacement
from jax_cutlass._fusion.analysis.chain_regions import (
    ChainRegion,
    chain_regions,
    cut_short,
    is_batched,
    large_values,
    may_start_chain,
)
from jax_cutlass._fusion.analysis.chain_reshapes import is_step_or_reshape, without_reshapes
from jax_cutlass._fusion.analysis.chain_sites import ChainSite, chain_site
from jax_cutlass._fusion.analysis.dataflow import Graph, Producers
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.simplify import simplify
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing.chains import chain_price
from jax_cutlass._fusion.pricing.choice import NO_GAIN, RERANKED, TOO_LARGE
from jax_cutlass._primitive.chains.core import chain_p
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.notes import LeftToXlaError, NotChained, note_on, with_note


def take_batched_chains(body: Body) -> Body:
    """Runs before the search for heads, which then need not look at attention."""
    return take_chains(body, is_batched)


def take_other_chains(body: Body) -> Body:
    """Runs after the search for heads. A chain's price does not know what one of those saves."""
    return take_chains(body, lambda dot: not is_batched(dot))


def take_chains(body: Body, may_lead: Callable[[JaxprEqn], bool] = lambda dot: True) -> Body:
    """`may_lead` says which dots the search starts from."""
    starts = (eqn for eqn in body.equations if may_start_chain(eqn))
    if not body.policy.takes_chains or not any(map(may_lead, starts)):
        return body
    regions = list(chain_regions(body.graph, may_lead))
    if not (softmaxes := _inlined_softmaxes(body.graph, regions)):
        return _take_respelled(body, regions, may_lead)
    result = take_chains(splice(body, softmaxes), may_lead)
    if chain_results(result.equations) - chain_results(body.equations):
        return result
    return _with_notes(body, _notes_in(result))


def chain_results(equations: Iterable[JaxprEqn]) -> set[Var]:
    return {var for eqn in equations if eqn.primitive is chain_p for var in eqn.outvars}


def _inlined_softmaxes(graph: Graph, regions: Sequence[ChainRegion]) -> list[Replacement]:
    """Inlines the softmaxes that follow the regions' stored values with no product between.

    JAX's own softmax may be a call with a rule, which gives the same derivative as its body.
    """

    def is_passed(eqn: JaxprEqn) -> bool:
        is_step = any(var in graph.element_maps for var in eqn.outvars)
        return is_step or eqn.primitive in (lax.concatenate_p, lax.reshape_p)

    def successors(var: Var) -> list[Var]:
        return [x for eqn in graph.readers[var] if is_passed(eqn) for x in eqn.outvars]

    stored = (var for found in regions for var in found.stored)
    readers = dict.fromkeys(eqn for var in reach(stored, successors) for eqn in graph.readers[var])
    return [
        Replacement(eqn, functools.partial(without_rule, eqn), eqn.invars, eqn.outvars)
        for eqn in filter(is_own_softmax, readers)
    ]


def _respellings(graph: Graph, regions: Sequence[ChainRegion]) -> dict[Var, Replacement]:
    """Returns an edit for each region that stops at a concatenation or a reshape, by its product.

    That of a forward pass also covers the backward pass, whose own region then needs none.
    """
    # Attention's result may look like the start of a chain, but it already ends one.
    ends = {product.result for found in regions for product in found.second_products}
    edits, redefined = {}, set[Var]()
    passes = functools.partial(is_step_or_reshape, graph)
    large = functools.cache(lambda: large_values(graph, passes))
    for found in regions:
        if found.dots[0] in ends or found.dots[0] in redefined:
            continue
        readers = [eqn for var in found.stored for eqn in graph.readers[var]]
        joins = [eqn for eqn in readers if eqn.primitive is lax.concatenate_p]
        new: Replacement | Refusal | None = None
        if joins and not divided_axes(aval_of(joins[0].outvars[0])):
            new = InParts(graph, joins[0]).replacement()
        elif any(is_reshape(eqn) and eqn.outvars[0] not in graph.element_maps for eqn in readers):
            new = without_reshapes(graph, found, large())
        if isinstance(new, Refusal):
            found.stop = new
        elif new and redefined.isdisjoint(new.outputs):
            edits[found.dots[0]] = new
            redefined.update(new.outputs)
    return edits


def _take_respelled(
    body: Body, regions: Sequence[ChainRegion], may_lead: Callable[[JaxprEqn], bool]
) -> Body:
    """A concatenation or a reshape stays as it is, unless its chain is then taken."""
    edits, notes = _respellings(body.graph, regions), dict[Var, NotChained]()
    while edits:
        trial, products = _respelled(body, edits)
        result, taken = _take(trial, list(chain_regions(trial.graph, may_lead)))
        if taken.issuperset(products.values()):
            return _with_notes(result, notes)
        reasons = _notes_in(result)
        for var in (var for var in edits if products[var] in reasons):
            notes |= dict.fromkeys([var, *edits[var].outputs], reasons[products[var]])
        edits = {var: edit for var, edit in edits.items() if products[var] in taken}
    return _with_notes(_take(body, regions)[0], notes)


def _respelled(body: Body, edits: Mapping[Var, Replacement]) -> tuple[Body, dict[Var, Var]]:
    """Makes the edits. It also returns the product that now stands for each of their first ones."""
    count = len(body.outputs)
    trial = splice(replace(body, outputs=[*body.outputs, *edits]), list(edits.values()))
    outputs, producers = trial.outputs[:count], Producers(trial.equations)
    products = variables(behind_reshapes(producers, atom) for atom in trial.outputs[count:])
    trial = replace(trial, equations=needed_for(outputs, trial.equations), outputs=outputs)
    # The new reshapes of factors and results often undo the program's own.
    return simplify(trial), dict(zip(edits, products, strict=True))


def _notes_in(body: Body) -> dict[Var, NotChained]:
    notes = ((eqn, note_on(eqn, NotChained)) for eqn in filter(is_product, body.equations))
    return {eqn.outvars[0]: note for eqn, note in notes if note}


def _with_notes(body: Body, notes: Mapping[Var, NotChained]) -> Body:
    """Leaves each note on the dot that has this result."""
    if not notes:
        return body
    dots = (eqn for eqn in filter(is_product, body.equations) if eqn.outvars[0] in notes)
    return body.with_changed({dot: with_note(dot, notes[dot.outvars[0]]) for dot in dots})


def _take(body: Body, regions: Sequence[ChainRegion]) -> tuple[Body, set[Var]]:
    """Also returns the first products of the chains that it takes."""
    reasons = {found: str(found.stop) for found in cut_short(body.graph, regions)}
    regions = [found for found in regions if found.second_products]
    dependencies = Dependencies(body.equations if regions else (), [x.items for x in regions])
    taken: dict[ChainRegion, Replacement] = {}
    claimed: set[Var] = set()
    for place, found in enumerate(regions):
        if not claimed.isdisjoint(found.dots):
            continue
        try:
            site = chain_site(body.graph, found, functools.partial(dependencies.needs, place))
            taken[found] = _offer(body, found, site)
            claimed.update(found.dots)
        except (UnfusableError, LeftToXlaError) as error:
            if found.is_worth_a_reason or found in reasons:
                reasons[found] = str(error)
    while True:
        notes = {
            var: NotChained(reason)
            for found, reason in reasons.items()
            for var in found.dots
            if var not in claimed
        }
        try:
            result = splice(_with_notes(body, notes), list(taken.values()))
            return result, {var for found in taken for var in found.factors}
        except graphlib.CycleError as error:
            cycle = {var for eqn in error.args[1] for var in eqn.outvars}
            *_, stuck = (found for found, new in taken.items() if cycle.intersection(new.outputs))
            reasons[stuck] = "its kernels and another chain's would wait for each other"
            claimed.difference_update(stuck.dots)
            del taken[stuck]


def _offer(body: Body, found: ChainRegion, site: ChainSite) -> Replacement:
    """Returns the kernels for a chain. Raises UnfusableError or LeftToXlaError if it is refused."""
    flow, policy = body.graph, body.policy
    if not flow.reranked.isdisjoint([*found.region.axes, *(x.result for x in found.items)]):
        raise UnfusableError(RERANKED)
    try:
        passes = chain_passes(site, body.constants, flow)
    except EpilogueError:
        raise UnfusableError(TOO_LARGE) from None
    # A `grad` around a `jit` does not show. A backward pass has at least two first products.
    may_get_gradient = policy.expects_gradient or len(found.factors) == 1
    if may_get_gradient and passes.has_cancelling_gradients:
        wide = {var: replace(site.dtypes[var], factors=FLOAT32) for var in found.factors}
        site = replace(site, dtypes={**site.dtypes, **wide})
    offer = chain_replacement(site, passes, flow.differentiable)
    price = chain_price(
        site, passes, body.traces.of(offer), policy.device, expects_gradient=policy.expects_gradient
    )
    objection = None if price.gain > price.error else NO_GAIN
    if objection and not found.has_softmax:
        # Ordinary kernels can fuse the same work, so `take` is asked about those.
        raise UnfusableError(objection)
    offer = replace(offer, gain=price.gain)
    if reason := policy.decide([offer], objection, body.outer.place):
        raise UnfusableError(f"{found.stop}" if reason == NO_GAIN and found.stop else reason)
    return offer
