"""Puts a kernel in the place of each dot that should gain, and of the work that follows it.

    z = x @ w; u = z + b; h = gelu(u)    ->    u, h = cutlass_gemm(x, w, b)

The kernel also stores `u` here if the backward pass needs it. Every other dot gets the reason why
it stays, for `explain` to show.
"""

from jax_cutlass._fusion.analysis.candidates import agreeing_on_rounding
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.notes import LeftToXla, with_note
from jax_cutlass._report.places import with_gain


def take_dots(body: Body) -> Body:
    flow, place = body.flow, body.outer.place
    reasons, gains, taken = dict(flow.refusals), {}, []
    for region, choice in zip(flow.regions, body.choices, strict=True):
        site, dot = region.site, region.site.equations[0]
        if choice.candidate:
            taken.append(choice.candidate)
            # An earlier pass may have made this call, for a gain that no baseline includes.
            is_apart = site.is_ours and dot.outvars[0] not in body.baselines
            earlier = place.of(dot).gain if is_apart else None
            gains[dot] = None if choice.estimate is None else choice.estimate + (earlier or 0)
        elif not site.is_ours:
            for eqn in site.equations:
                # A pass that looked beyond the region knows better why nothing was gained.
                declined = body.declined.get(eqn.outvars[0]) if choice.lacks_gain else None
                reasons[eqn], gains[eqn] = declined or choice.reason, choice.estimate
    noted = {}
    for eqn, reason in reasons.items():
        new = eqn if eqn.primitive is gemm_p else with_note(eqn, LeftToXla(reason))
        noted[eqn] = new if (gain := gains.get(eqn)) is None else with_gain(new, gain, place)
    replacements = [
        candidate.replacement(gains[candidate.site.equations[0]])
        for candidate in agreeing_on_rounding(flow, taken)
    ]
    return splice(body.with_changed(noted), replacements)
