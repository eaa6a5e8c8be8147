"""Prices rewrites that turn dots into other dots, and keeps those that pay."""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.placement import divided_axes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._fusion.pricing.choice import replaceable_seconds
from jax_cutlass._fusion.pricing.gain import bare_seconds
from jax_cutlass._fusion.pricing.xla import memory_seconds, pass_seconds
from jax_cutlass._kernels.device import Device
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.lowering.folding import LONGEST_AXIS


@dataclass(frozen=True)
class Regrouping:
    """A proposed rewrite."""

    replacement: Replacement
    # Those that it replaces.
    dots: Sequence[JaxprEqn]
    # The traffic that XLA's own passes are spared, and that of each pass which they gain.
    saved_bytes: int = 0
    added_passes: Sequence[int] = ()


def regroup_where_it_pays(body: Body, propose: Callable[[Dataflow], Iterable[Regrouping]]) -> Body:
    """Tries all proposals at once, and keeps those of which every new dot is taken."""
    device = body.policy.device
    if device is None or not body.policy.is_tuned or not (proposals := list(propose(body.flow))):
        return body
    dots = {dot for proposal in proposals for dot in proposal.dots}
    seconds = replaceable_seconds(body.flow, body.policy, dots, body.baselines)
    while proposals:
        try:
            trial, renamed = splice(body, [proposal.replacement for proposal in proposals])
        except graphlib.CycleError:
            # Two rewrites of several values each can come to wait for one another.
            proposals.pop()
            continue
        definitions = {var: eqn for eqn in trial.equations for var in eqn.outvars}
        made = [
            _dots_made(definitions, renamed, proposal.replacement, device) for proposal in proposals
        ]
        baselines = dict(body.baselines)
        for proposal, work in zip(proposals, made, strict=True):
            total = sum(map(seconds.__getitem__, proposal.dots))
            total += memory_seconds(proposal.saved_bytes, device)
            total -= sum(pass_seconds(traffic, device) for traffic in proposal.added_passes)
            baselines |= {var: total * own / sum(work.values()) for var, own in work.items()}
        trial = replace(trial, baselines=baselines)
        paying = [
            proposal
            for proposal, work in zip(proposals, made, strict=True)
            if all(trial.choices[trial.flow.stage(var)].candidate for var in work)
        ]
        if len(paying) == len(proposals):
            return trial
        proposals = paying
    return body


def _dots_made(
    definitions: Mapping[Var, JaxprEqn],
    renamed: Callable[..., list[Atom]],
    new: Replacement,
    device: Device,
) -> dict[Var, float]:
    """Their outputs, each with the time that a bare kernel would take."""
    found: dict[Var, float] = {}
    seen, pending = set(variables(renamed(new.inputs))), variables(renamed(new.outputs))
    while pending:
        if (var := pending.pop()) not in seen and (eqn := definitions.get(var)):
            seen.add(var)
            if is_product(eqn):
                found[var] = bare_seconds(eqn, device)
            else:
                pending += variables(eqn.invars)
    return found


def is_too_long(site: DotSite) -> bool:
    """Whether a product has so many rows or so long a sum that it might fit no kernel."""
    return any(aval_of(source.atom).size > LONGEST_AXIS for source in site.inputs)


def is_sharded(eqn: JaxprEqn) -> bool:
    return any(divided_axes(aval_of(atom)) for atom in (*eqn.invars, *eqn.outvars))
