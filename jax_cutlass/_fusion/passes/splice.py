"""Puts JAX functions in the place of equations."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, needed_for, trace_beside
from jax_cutlass._fusion.analysis.dataflow import Facts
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
    for eqn in needed_for(body.outputs, list(_in_order(remaining, body.facts))):
        if eqn in functions:
            inliner.add_call(eqn, functions[eqn])
        else:
            inliner.add(eqn)
    outputs = inliner.renamed(body.outputs)
    return replace(body, equations=inliner.equations, outputs=outputs), inliner.renamed


def _in_order(equations: Sequence[JaxprEqn], facts: Facts) -> Iterator[JaxprEqn]:
    """Delays each equation until its inputs exist, and keeps effects in their order.

    Raises a CycleError with the equations of a cycle, if there is one.
    """
    places: dict[Var, int] = {var: i for i, eqn in enumerate(equations) for var in eqn.outvars}
    # For each delayed equation, the places of those that it still waits for, and the reverse.
    awaited: dict[int, set[int]] = {}
    waiting: dict[int, list[int]] = defaultdict(list)
    last_effect: list[int] = []
    for place, eqn in enumerate(equations):
        earlier = [places[var] for var in facts[eqn].variables if var in places]
        if not facts[eqn].is_ordinary:
            earlier, last_effect = earlier + last_effect, [place]
        if missing := {own for own in earlier if own >= place or own in awaited}:
            awaited[place] = missing
            for own in missing:
                waiting[own].append(place)
            continue
        ready = [place]
        while ready:
            done = heapq.heappop(ready)
            yield equations[done]
            for own in waiting.pop(done, ()):
                awaited[own].remove(done)
                if not awaited[own]:
                    del awaited[own]
                    heapq.heappush(ready, own)
    stuck = {equations[own]: [equations[i] for i in others] for own, others in awaited.items()}
    graphlib.TopologicalSorter(stuck).prepare()
