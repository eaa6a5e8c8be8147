"""Puts kernels in the place of a head: a product, its statistics of rows, and their gradient.

z = x @ w; m = max(z); s = sum(exp(z - m))    ->    m, s, e = cutlass_gemm(x, w)
dz = g * exp(z - m) / s; dx = dz @ w.T        ->    dx = g / s * (e @ w.T)
"""

import graphlib
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.inlining import FlatJaxpr
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes, trace_beside
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.picks import with_dense_picks
from jax_cutlass._fusion.analysis.head_plans import head_plans
from jax_cutlass._fusion.analysis.head_programs import head_program
from jax_cutlass._fusion.analysis.heads import Head, head_of
from jax_cutlass._fusion.analysis.places import with_gain
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.head_replacements import replacements_for
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._fusion.pricing.choice import DECLINED, MORE_MEMORY, NO_GAIN
from jax_cutlass._fusion.pricing.heads import HeadOffer, best_offer


def take_statistics(body: Body) -> Body:
    policy = body.policy
    if policy.device is None or not (policy.is_tuned or policy.take):
        return body
    for product in [region.site.outputs[0] for region in body.head_flow.regions]:
        body = _with_head_taken(body, product) or body
    return body


def _head(body: Body, product: Var) -> Head | None:
    return None if product in body.head_flow.reranked else head_of(body.head_flow, product)


def _with_head_taken(body: Body, product: Var) -> Body | None:
    """If the head is declined, the body only gains the reason. None if it cannot be taken."""
    given, head, scattered = body, _head(body, product), 0
    # Under `grad` alone, only the gradient of a pick is left.
    if head and (head.needs_respelling or (head.has_exponential and head.gradients)):
        sizes = {aval_of(var).size for var in head.axes}
        flat = FlatJaxpr([], body.constants, list(body.equations), list(body.outputs))
        flat = with_dense_picks(flat, [product], lambda aval: getattr(aval, "size", 0) in sizes)
        # The gradient of a gather is a scatter.
        name = "scatter-add" if head.gradients else "gather"
        scattered = _indexed_bytes(body.equations, name) - _indexed_bytes(flat.equations, name)
        body = inline_calls(replace(body, equations=flat.equations, outputs=flat.outputs))
        head = _head(body, product)
    elif head and not (head.has_exponential or head.has_positions):
        return None
    if head is None or not head.reductions:
        return None
    try:
        plans = list(head_plans(head_program(body.head_flow, head)))
    except UnfusableError:
        return None
    policy = body.policy
    if not plans or not (offer := best_offer(body.head_flow, plans, scattered, policy)):
        return None
    reason = MORE_MEMORY if offer.gain > offer.error else NO_GAIN
    if not (policy.take or offer.pays):
        return given.with_declined(product, reason)

    forward, *others = replacements = replacements_for(body.head_flow, offer)
    answers = _answers(body, offer, replacements)
    if False in answers or not (any(answers) or (policy.is_tuned and offer.pays)):
        return given.with_declined(product, DECLINED if False in answers else reason)
    if policy.is_tuned:
        noted = with_gain(forward.anchor, offer.gain, body.surroundings.place)
        body = body.with_equations([noted if e is forward.anchor else e for e in body.equations])
        forward = replace(forward, anchor=noted)
    try:
        return splice(body, [forward, *others])[0]
    except graphlib.CycleError:
        # The cotangent needs one of its own sums.
        return None


def _indexed_bytes(equations: Sequence[JaxprEqn], primitive: str) -> int:
    """Of the arrays that gathers read from, or that scatters add to."""
    arrays = (eqn.invars[0] for eqn in equations if eqn.primitive.name == primitive)
    return sum(size for array in arrays if isinstance(size := size_in_bytes(array), int))


def _answers(body: Body, offer: HeadOffer, replacements: list[Replacement]) -> list[bool | None]:
    """`take` is asked about each of the head's dots, and they are taken together or not at all."""
    policy, head = body.policy, offer.plan.source.head
    sites = [head.site, *(gradient.site for gradient in head.gradients)]
    gains = {
        site.equations[0]: offer.gain if site is head.site else None
        for site in sites
        if not site.is_ours
    }
    return [
        policy.ask(
            new.anchor,
            trace_beside(new.anchor, new.function, new.inputs),
            gains[new.anchor] if policy.is_tuned else None,
            body.surroundings.place,
        )
        for new in replacements
        if policy.take and new.anchor in gains
    ]
