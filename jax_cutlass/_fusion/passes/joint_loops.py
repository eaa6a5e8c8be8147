"""Rewrites one turn of a forward `scan` and one of its backward `scan` as a single body.

`grad` divides a layer between the two loops. It also lifts masks and constants out of both, after
they are broadcast. The joint body has all three, and is divided again once it is rewritten.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import (
    Atom,
    dependent_on,
    needed_for,
    read,
    run,
    trace_beside,
    variables,
)
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.chain_regions import computed_in_kernels
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import plain_call_inliner
from jax_cutlass._fusion.passes.loop_pairs import scan_like, stacked_values
from jax_cutlass._fusion.passes.splice import splice, stand_in
from jax_cutlass._fusion.passes.take_chains import chain_results


def lifted_from(body: Body, loops: Sequence[Loop]) -> list[JaxprEqn]:
    """Returns the equations behind the loops' constants that a kernel could run itself."""
    later = dependent_on(loops[0].eqn.outvars, body.equations)
    constants = variables(atom for loop in loops for atom in loop.parts(loop.eqn.invars)[0])
    computed = computed_in_kernels(body.graph, (x for x in constants if x not in later))
    return [step.eqn for step in computed.values()]


@dataclass(frozen=True)
class _Turn:
    """One turn of a loop, in the variables of the joint body."""

    loop: Loop
    # Stand for the inputs of the loop's body. A constant is the variable outside the loop itself.
    inputs: Sequence[Atom]
    # The array outside the loop for each of those that is new.
    arrays: Mapping[Var, Atom]

    @classmethod
    def of(cls, loop: Loop, slices: Mapping[Var, Atom], late: Collection[Var]) -> "_Turn":
        """`slices` has the known slice of some stacks. Constants in `late` get new variables."""
        inputs, arrays = list[Atom](), dict[Var, Atom]()
        for place, (own, array) in enumerate(zip(loop.jaxpr.invars, loop.eqn.invars, strict=True)):
            is_stack = place >= loop.constants + loop.carried
            if place < loop.constants and not (isinstance(array, Var) and array in late):
                inputs.append(array)
            elif is_stack and isinstance(array, Var) and array in slices:
                inputs.append(slices[array])
            else:
                inputs.append(var := Var(own.aval))
                arrays[var] = array
        return cls(loop, inputs, arrays)

    @property
    def stacks(self) -> dict[Var, Atom]:
        """The stack that each of its new slices comes from."""
        slices = variables(self.loop.parts(self.inputs)[2])
        return {var: self.arrays[var] for var in slices if var in self.arrays}

    def replacement(
        self,
        equations: Sequence[JaxprEqn],
        outputs: Sequence[Atom],
        results: Sequence[Var],
        stacks: Mapping[Var, Atom],
    ) -> Replacement:
        """Returns a loop that runs these equations, and may also slice these stacks.

        Any outputs beyond `results` go to new stacks.
        """
        equations, carried = needed_for(outputs, equations), self.loop.parts(self.inputs)[1]
        defined = _results(equations)
        used = variables([*carried, *outputs, *(x for eqn in equations for x in eqn.invars)])
        inputs = [var for var in dict.fromkeys(used) if var not in defined]

        def turn(values: Values) -> list[Any]:
            run(equations, values)
            return [read(atom, values) for atom in outputs]

        function = scan_like(self.loop, inputs, turn, variables(carried))
        outside = {**self.arrays, **stacks}
        arrays = [outside.get(var, var) for var in inputs]
        avals = trace_beside(self.loop.eqn, function, arrays).out_avals[len(results) :]
        return Replacement(self.loop.eqn, function, arrays, [*results, *map(Var, avals)])


def _results(equations: Iterable[JaxprEqn]) -> set[Var]:
    return {var for eqn in equations for var in eqn.outvars}


def rewritten_jointly(
    body: Body, forward: Loop, backward: Loop | None, rewrite: Callable[[Body], Body | None]
) -> Body | None:
    """Returns None if `rewrite` does, for a joint body that it leaves alone."""
    lifted, inliner = lifted_from(body, [forward, *filter(None, [backward])]), plain_call_inliner()
    for eqn in lifted:
        inliner.add(eqn)
    first, second = _Turn.of(forward, {}, ()), None
    values = inliner.add_body(forward.jaxpr, first.inputs)
    early, readers = _results(inliner.equations), body.count_readers()
    readers.subtract(variables(backward.parts(backward.eqn.invars)[2]) if backward else ())
    pairs = enumerate(zip(forward.eqn.outvars, values, strict=True))
    kept = {var: value for place, (var, value) in pairs if place < forward.carried or readers[var]}
    outputs, outside = list(kept.values()), _results(lifted)
    if backward:
        slices = {stack: var for var, stack in first.stacks.items() if isinstance(stack, Var)}
        late = dependent_on(forward.eqn.outvars, body.equations)
        second = _Turn.of(backward, {**slices, **stacked_values(forward, values)}, late)
        # The forward kernels must not wait for anything that only the backward turn has.
        inliner.add(stand_in(forward.eqn, variables(outputs), list(second.arrays)))
        outputs += inliner.add_body(backward.jaxpr, second.inputs)
        outside.update(second.arrays)

    equations, outer = needed_for(outputs, inliner.equations), body.outer.inside(forward.eqn)
    if (joint := rewrite(Body(equations, outputs, outer, body.policy, body.constants))) is None:
        return None
    equations = [eqn for eqn in joint.equations if outside.isdisjoint(eqn.outvars)]
    kept, ends = dict(zip(kept, joint.outputs, strict=False)), joint.outputs[len(kept) :]
    if second is None:
        return splice(body, [first.replacement(equations, [*kept.values()], [*kept], {})])
    return splice(body, _divided(equations, (first, second), early, kept, ends))


def _divided(
    equations: Sequence[JaxprEqn],
    turns: tuple[_Turn, _Turn],
    early: set[Var],
    kept: Mapping[Var, Atom],
    ends: Sequence[Atom],
) -> list[Replacement]:
    """Returns the two loops that run a joint body.

    The forward one gives the results in `kept`, and the backward one's turn returns `ends`. The
    values in `early` stay in the forward turn, with every kernel that can run there.
    """
    first, second = turns
    early = early | chain_results(equations)
    early -= dependent_on(second.arrays, equations)
    known = {*first.arrays, *_results(needed_for([*kept.values(), *early], equations))}
    later = needed_for(ends, [eqn for eqn in equations if known.isdisjoint(eqn.outvars)])
    wanted = variables([*ends, *(atom for eqn in later for atom in eqn.invars)])
    stacked = list(kept.items())[first.loop.carried :]
    stacks = {x: stack for stack, x in stacked if isinstance(x, Var) and x in known} | first.stacks
    new = [var for var in dict.fromkeys(wanted) if var in known and var not in stacks]
    saver = first.replacement(equations, [*kept.values(), *new], [*kept], {})
    stacks.update(zip(new, saver.outputs[len(kept) :], strict=True))
    return [saver, second.replacement(later, ends, second.loop.eqn.outvars, stacks)]
