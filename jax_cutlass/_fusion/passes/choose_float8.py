"""Has each product that should gain by it quantise its factors, and tells the others why not.

    z = x @ w    ->    z = cutlass_gemm(x, w), with a spec that `quantizes`

`take_dots` extends the call as it does a user's own.
"""

from dataclasses import replace

from jax_cutlass._fusion.analysis.candidates import Candidate, bare_candidate
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.float8_exceptions import EXCEPTIONS
from jax_cutlass._fusion.analysis.places import Place, with_float8_reason, with_gain
from jax_cutlass._fusion.analysis.products import only_call
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import is_too_long
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._fusion.pricing import choice
from jax_cutlass._fusion.pricing.float8 import gain_and_error
from jax_cutlass._fusion.pricing.gain import aval_as_read
from jax_cutlass._primitive.float8.products import why_not_in_float8

PRECISE = "it asks for a precision"
NO_GAIN = "quantising is expected to cost what float8 would save"
DECLINED = "float8 returned False"


def choose_float8(body: Body) -> Body:
    if body.policy.float8 is False or body.policy.device is None:
        return body
    noted = {eqn: with_float8_reason(eqn, reason) for eqn, reason in body.flow.refusals.items()}
    replacements = []
    for site in (region.site for region in body.flow.regions if not region.site.spec.quantizes):
        candidate = replace(bare_candidate(site), spec=replace(site.spec, quantizes=True))
        reason, gain = _decide(body, site, candidate)
        if reason is not None:
            noted |= {eqn: with_float8_reason(eqn, reason) for eqn in site.equations}
            continue
        dot, place = site.equations[0], body.surroundings.place
        noted[dot] = dot if gain is None else with_gain(dot, gain, place)
        inputs = [source.atom for source in site.inputs]
        replacements.append(Replacement(noted[dot], candidate.call, inputs, site.outputs))
    return splice(body.with_changed(noted), replacements)[0]


def _decide(body: Body, site: DotSite, candidate: Candidate) -> tuple[str | None, float | None]:
    """Why it is not to be in float8, or else None and the gain."""
    policy, place, dot = body.policy, body.surroundings.place, site.equations[0]
    if reason := _obstacle(body, site):
        return reason, None
    reason = _exception(site)
    if reason and not callable(policy.float8):
        return reason, None

    traced, gain = candidate.traced(), None
    if policy.is_tuned:
        gain, error = gain_and_error(body.flow, site, only_call(traced), policy)
        reason = reason or (None if gain > error else NO_GAIN)
    else:
        reason = reason or choice.NOT_TUNED
    if callable(policy.float8):
        answer = policy.ask(dot, traced, gain, place, "float8")
        reason = reason if answer is None else None if answer else DECLINED
    if not reason and policy.take and not site.is_ours:
        reason = choice.DECLINED if policy.ask(dot, traced, gain, place) is False else None
    return reason, gain


def _obstacle(body: Body, site: DotSite) -> str | None:
    """What no answer of the user's overrides."""
    if not body.flow.reranked.isdisjoint(site.outputs):
        return choice.RERANKED
    if is_too_long(site):
        return choice.TOO_LONG
    return why_not_in_float8(site.spec, list(map(aval_as_read, site.inputs)))


def _exception(site: DotSite) -> str | None:
    noted = {Place().of(eqn).float8_reason for eqn in site.equations}
    found = (reason for reason in EXCEPTIONS if reason in noted)
    return next(found, PRECISE if site.spec.is_precise else None)
