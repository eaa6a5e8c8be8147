"""Puts JAX functions in the place of equations."""

import graphlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, is_ordinary, needed_for, trace_beside, variables
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import plain_call_inliner


@dataclass(frozen=True)
class Replacement:
    """Makes `function` of `inputs` the definition of `outputs`."""

    # The product that goes. The new equations take its source line, and its place if they can.
    anchor: JaxprEqn
    function: Callable[..., Sequence[jax.Array]]
    inputs: Sequence[Atom]
    outputs: Sequence[Var]


def splice(
    body: Body, replacements: Sequence[Replacement]
) -> tuple[Body, Callable[[Iterable[Atom]], list[Atom]]]:
    """The new body, and a function from the old body's variables to the new one's."""
    # An equation with a replacement's inputs and outputs stands for it until its place is known.
    stand_ins = {
        new.anchor: new.anchor.replace(invars=list(new.inputs), outvars=list(new.outputs))
        for new in replacements
    }
    functions = {
        stand_ins[new.anchor]: trace_beside(new.anchor, new.function, new.inputs)
        for new in replacements
    }
    redefined = {var for new in replacements for var in new.outputs}
    remaining = [
        stand_ins.get(eqn, eqn)
        for eqn in body.equations
        if eqn in stand_ins or redefined.isdisjoint(eqn.outvars)
    ]
    inliner = plain_call_inliner()
    for eqn in needed_for(body.outputs, list(_in_order(remaining))):
        if eqn in functions:
            inliner.add_call(eqn, functions[eqn])
        else:
            inliner.add(eqn)
    outputs = inliner.renamed(body.outputs)
    return replace(body, equations=inliner.equations, outputs=outputs), inliner.renamed


def _in_order(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Delays each equation until its inputs exist, and keeps effects in their order."""
    places: dict[Var, int] = {var: i for i, eqn in enumerate(equations) for var in eqn.outvars}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    last_effect: list[int] = []
    for place, eqn in enumerate(equations):
        sorter.add(place, *(places[var] for var in variables(eqn.invars) if var in places))
        if not is_ordinary(eqn):
            sorter.add(place, *last_effect)
            last_effect = [place]
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        place = heapq.heappop(ready)
        sorter.done(place)
        yield equations[place]
