"""Puts a kernel in the place of each dot that should gain, and of the work that follows it.

    z = x @ w; u = z + b; h = gelu(u)    ->    u, h = cutlass_gemm(x, w, b)

The kernel also stores `u` here if the backward pass needs it. Every other dot gets the reason why
it stays, for `explain` to show.
"""

from jax_cutlass._fusion.analysis.candidates import Candidate, agreeing_on_rounding
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.reasons import with_reason


def take_dots(body: Body) -> Body:
    flow = body.flow
    reasons = dict(flow.refusals)
    for region, choice in zip(flow.regions, body.choices, strict=True):
        if choice.candidate is None:
            reasons |= dict.fromkeys(region.site.equations, choice.reason)
    equations = [
        with_reason(eqn, reasons[eqn]) if eqn in reasons and eqn.primitive is not gemm_p else eqn
        for eqn in body.equations
    ]
    taken = agreeing_on_rounding(flow, [c.candidate for c in body.choices if c.candidate])
    return splice(body.with_equations(equations), list(map(_replacement, taken)))[0]


def _replacement(candidate: Candidate) -> Replacement:
    return Replacement(
        candidate.site.equations[0],
        candidate.call,
        [source.atom for source in candidate.inputs],
        [output.var for output in candidate.outputs],
    )
