"""What the passes share that turn dots into other dots, and keep the new ones only if they pay.

Some look at a *chain*: a dot, and the elementwise equations that alone read it. If the chain ends
in an equation that no epilogue can hold, they move that equation in front of the dot.
"""

import graphlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import Atom, aval_of, read, variables
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.equations import is_move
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


def chains(flow: Dataflow) -> Iterator[list[JaxprEqn]]:
    """Those that start at one of XLA's dots on its own, and that something reads."""
    for region in flow.regions:
        dot, *others = region.site.equations
        if not (region.site.is_ours or others or is_sharded(dot) or is_too_long(region.site)):
            chain = _chain(flow, region)
            last = chain[-1].outvars[0]
            if last not in flow.outputs and flow.users[last]:
                yield chain


def is_too_long(site: DotSite) -> bool:
    """Whether a product has so many rows or so long a sum that it might fit no kernel."""
    return any(aval_of(source.atom).size > LONGEST_AXIS for source in site.inputs)


def is_sharded(eqn: JaxprEqn) -> bool:
    return any(any(aval_of(atom).sharding.spec.partitions) for atom in (*eqn.invars, *eqn.outvars))


def _chain(flow: Dataflow, region: SiteRegion) -> list[JaxprEqn]:
    """The dot, and then elementwise equations for as long as nothing else uses their values."""
    chain = [region.site.equations[0]]
    while (var := chain[-1].outvars[0]) not in flow.outputs and len(flow.users[var]) == 1:
        (eqn,) = flow.users[var]
        if not is_elementwise(eqn) or eqn.outvars[0] not in region.axes or is_sharded(eqn):
            break
        chain.append(eqn)
    return chain


def goes_on(flow: Dataflow, var: Var) -> bool:
    """Whether elementwise work follows a value."""
    pending = [var]
    while pending:
        for eqn in flow.users[pending.pop()]:
            if eqn.outvars and (element_map := flow.element_maps.get(eqn.outvars[0])):
                if not is_move(element_map):
                    return True
                pending.append(eqn.outvars[0])
    return False


def free_axes(dot: JaxprEqn, side: int) -> list[int]:
    """The axes of the left (0) or right (1) factor that are neither summed nor batch axes."""
    summed, batch = (numbers[side] for numbers in dot.params["dimension_numbers"])
    return [axis for axis in range(aval_of(dot.invars[side]).ndim) if axis not in (*summed, *batch)]


def chain_inputs(chain: Sequence[JaxprEqn]) -> list[Var]:
    own = {eqn.outvars[0] for eqn in chain}
    return list(dict.fromkeys(v for eqn in chain for v in variables(eqn.invars) if v not in own))


def replay_chain(
    chain: Sequence[JaxprEqn], product: jax.Array, values: dict[Var, Any], view: Callable[..., Any]
) -> jax.Array:
    """Runs the chain's elementwise equations on views of the product and of their inputs.

    `view` must only select or rearrange elements, alike in all of them. Each element then goes
    through the same operations in the same dtypes, whatever its value.
    """

    def argument(atom: Atom) -> Any:
        return view(read(atom, values)) if aval_of(atom).shape else read(atom, values)

    for before, eqn in itertools.pairwise(chain):
        (product,) = bind(
            eqn, [product if a is before.outvars[0] else argument(a) for a in eqn.invars]
        )
    return product
