"""Takes the chains that a `scan` hides, as it has only a part of them in its body.

    scan: p = softmax(q @ k.T); o = p @ v; save p    ->    scan: o, m, l = chain(...); save o, m, l
    scan: read p; dv = p.T @ do; ...                 ->    scan: read o, m, l; dk, dv = chain(...)

`grad` divides a chain between a forward loop and a backward one. It also lifts masks and constants
out of both, after they are broadcast to the size of the scores. So this pass writes one turn of
each loop and those broadcasts as one body, takes the chains of that, and divides it again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import (
    Atom,
    dependent_on,
    equations_in,
    needed_for,
    read,
    run,
    trace_beside,
    variables,
)
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.chain_regions import computed_in_kernels, may_start_chain
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import plain_call_inliner
from jax_cutlass._fusion.passes.loop_pairs import rewrite_pairs, scan_like
from jax_cutlass._fusion.passes.splice import splice, stand_in
from jax_cutlass._fusion.passes.take_chains import take_chains
from jax_cutlass._primitive.chains.core import chain_p


def take_chains_in_loops(body: Body) -> Body:
    if not body.policy.takes_chains or not any(map(_may_have_chain, body.loops)):
        return body
    body = rewrite_pairs(body, _with_chains)
    for place in range(len(body.loops)):
        # A loop that has all of a chain is rewritten like any other body.
        if place < len(loops := body.loops) and _lifted(body, loops[place : place + 1]):
            body = _with_chains(body, loops[place], None) or body
    return body


def _may_have_chain(loop: Loop) -> bool:
    return any(map(may_start_chain, equations_in(loop.jaxpr)))


def _lifted(body: Body, loops: Sequence[Loop]) -> list[JaxprEqn]:
    """Returns the equations behind the loops' constants that a kernel could run itself."""
    later = dependent_on(loops[0].eqn.outvars, body.equations)
    constants = variables(atom for loop in loops for atom in loop.parts(loop.eqn.invars)[0])
    computed = computed_in_kernels(body.head_flow, (x for x in constants if x not in later))
    return [step.eqn for step in computed.values()]


@dataclass
class _Turn:
    """One turn of a loop, in the variables of the joint body."""

    loop: Loop
    # The array outside the loop for each value that it carries, slices, or gets late.
    arrays: dict[Var, Atom]
    carried: Sequence[Var]
    outputs: Sequence[Atom]

    def replacement(
        self, equations: Sequence[JaxprEqn], outputs: Sequence[Atom], results: Sequence[Var]
    ) -> Replacement:
        """Returns a loop that runs these equations. `results` may lack the last of its stacks."""
        defined = {var for eqn in equations for var in eqn.outvars}
        used = variables([*self.carried, *outputs, *(x for eqn in equations for x in eqn.invars)])
        inputs = [var for var in dict.fromkeys(used) if var not in defined]

        def turn(values: Values) -> list[Any]:
            run(equations, values)
            return [read(atom, values) for atom in outputs]

        function = scan_like(self.loop, inputs, turn, self.carried)
        arrays = [self.arrays.get(var, var) for var in inputs]
        avals = trace_beside(self.loop.eqn, function, arrays).out_avals[len(results) :]
        return Replacement(self.loop.eqn, function, arrays, [*results, *map(Var, avals)])


def _with_chains(body: Body, forward: Loop, backward: Loop | None) -> Body | None:
    """Returns None if no chain is taken."""
    if not _may_have_chain(forward):
        return None
    lifted, inliner = _lifted(body, [forward, *filter(None, [backward])]), plain_call_inliner()
    for eqn in lifted:
        inliner.add(eqn)

    def add_turn(loop: Loop, known: Mapping[Var, Atom], late: Iterable[Var]) -> _Turn:
        """`known` has the slices of stacks. Of its constants, the turn gets those in `late`."""
        arrays, inputs, waited = dict[Var, Atom](), list[Atom](), set(late)
        for place, (own, array) in enumerate(zip(loop.jaxpr.invars, loop.eqn.invars, strict=True)):
            is_variable = isinstance(array, Var)
            if place < loop.constants and not (is_variable and array in waited):
                inputs.append(array)
            elif place >= loop.constants + loop.carried and is_variable and array in known:
                inputs.append(known[array])  # type: ignore[index]
            else:
                inputs.append(var := Var(own.aval))
                arrays[var] = array
        if loop is backward:
            # The forward kernels must not wait for anything that only the backward turn has.
            inliner.add(stand_in(forward.eqn, variables(results), list(arrays)))
        carried = variables(loop.parts(inputs)[1])
        return _Turn(loop, arrays, carried, inliner.add_body(loop.jaxpr, inputs))

    first = add_turn(forward, {}, ())
    early = {var for eqn in inliner.equations for var in eqn.outvars}
    readers = body.count_readers()
    readers.subtract(variables(backward.parts(backward.eqn.invars)[2]) if backward else ())
    pairs = list(zip(forward.eqn.outvars, first.outputs, strict=True))
    kept = [pair for i, pair in enumerate(pairs) if i < forward.carried or readers[pair[0]]]
    results = [value for _, value in kept]
    sliced = {var: array for var, array in first.arrays.items() if var not in first.carried}
    known = {array: var for var, array in sliced.items() if isinstance(array, Var)}
    late = dependent_on(forward.eqn.outvars, body.equations)
    second = backward and add_turn(backward, known | dict(pairs[forward.carried :]), late)

    outputs = [*results, *(second.outputs if second else ())]
    outer, equations = body.outer.inside(forward.eqn), needed_for(outputs, inliner.equations)
    joint = take_chains(Body(equations, outputs, outer, body.policy, body.constants))
    if joint.equations is equations:
        return None
    given = {*(eqn.outvars[0] for eqn in lifted), *(second.arrays if second else ())}
    equations = [eqn for eqn in joint.equations if given.isdisjoint(eqn.outvars)]
    results, stacks = list(joint.outputs[: len(kept)]), [stack for stack, _ in kept]
    if second is None:
        return splice(body, [first.replacement(equations, results, stacks)])

    waiting = dependent_on(second.arrays, equations)
    early.update(var for eqn in equations if eqn.primitive is chain_p for var in eqn.outvars)
    ahead = needed_for([*results, *(early - waiting)], equations)
    has_run = {*first.arrays, *(var for eqn in ahead for var in eqn.outvars)}
    ends = joint.outputs[len(kept) :]
    behind = needed_for(ends, [eqn for eqn in equations if has_run.isdisjoint(eqn.outvars)])
    wanted = variables([*ends, *(atom for eqn in behind for atom in eqn.invars)])
    stacked = dict(list(zip(map(id, results), stacks, strict=True))[forward.carried :])
    new = [
        x
        for x in dict.fromkeys(wanted)
        if x in has_run and x not in sliced and id(x) not in stacked
    ]
    saver = first.replacement(needed_for([*results, *new], ahead), [*results, *new], stacks)
    second.arrays |= sliced | {
        var: stacked[id(var)] for var in wanted if id(var) in stacked and var in has_run
    }
    second.arrays |= zip(new, saver.outputs[len(stacks) :], strict=True)
    return splice(body, [saver, second.replacement(behind, ends, second.loop.eqn.outvars)])
