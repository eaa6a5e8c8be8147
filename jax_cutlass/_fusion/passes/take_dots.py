"""Puts a kernel in the place of each dot that should gain, and of the work that follows it.

    z = x @ w; u = z + b; h = gelu(u)    ->    u, h = cutlass_gemm(x, w, b)

The kernel also stores `u` here if the backward pass needs it. Every other dot gets the reason why
it stays, for `explain` to show.
"""

from jax.extend.core import JaxprEqn

from jax_cutlass._fusion.analysis.candidates import agreeing_on_rounding
from jax_cutlass._fusion.analysis.places import with_gain
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._fusion.pricing.choice import NO_GAIN, NOTHING_TO_FUSE
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.reasons import with_reason


def take_dots(body: Body) -> Body:
    flow, place = body.flow, body.surroundings.place
    noted = {eqn: _with_reason(eqn, reason) for eqn, reason in flow.refusals.items()}
    for region, choice in zip(flow.regions, body.choices, strict=True):
        for eqn in region.site.equations:
            reason = choice.reason
            if reason.startswith((NOTHING_TO_FUSE, NO_GAIN)):
                # What ends a region, such as a gather, was no obstacle to a head.
                reason = body.declined.get(eqn.outvars[0], reason)
            noted[eqn] = eqn if choice.candidate else _with_reason(eqn, reason)
            if choice.estimate is not None and (choice.candidate or not region.site.is_ours):
                # An earlier pass may have made this call, for a gain that no baseline includes.
                is_apart = region.site.is_ours and eqn.outvars[0] not in body.baselines
                earlier = place.of(eqn).gain if is_apart else None
                noted[eqn] = with_gain(noted[eqn], choice.estimate + (earlier or 0), place)
    replacements = [
        Replacement(
            noted[candidate.site.equations[0]],
            candidate.call,
            [source.atom for source in candidate.inputs],
            [output.var for output in candidate.outputs],
        )
        for candidate in agreeing_on_rounding(
            flow, [choice.candidate for choice in body.choices if choice.candidate]
        )
    ]
    return splice(body.with_changed(noted), replacements)[0]


def _with_reason(eqn: JaxprEqn, reason: str) -> JaxprEqn:
    return eqn if eqn.primitive is gemm_p else with_reason(eqn, reason)
