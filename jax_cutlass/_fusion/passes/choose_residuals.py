"""Chooses afresh what a forward `scan` saves for its backward one.

    scan: g = x @ w; s = sigmoid(g); save g, s, g * s    ->    scan: g = x @ w; save g
    scan: read g, s, g * s                               ->    scan: read g; s = sigmoid(g); ...

`grad` saves every intermediate of an activation or a norm, and each costs a stack. This pass
saves the fewest bytes from which the rest follows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Var

from jax_cutlass._base.compat.equations import is_recomputation
from jax_cutlass._base.jaxprs import Atom, needed_for, read, run, size_in_bytes, variables
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.replacement import Values
from jax_cutlass._fusion.analysis.savings import cheapest_saving
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.passes.loop_pairs import rewrite_pairs, stacked_values, with_other_stacks


def choose_residuals(body: Body) -> Body:
    return rewrite_pairs(body, _with_less_saved) if body.policy.is_tuned else body


def _body_of(body: Body, loop: Loop) -> Body:
    outer = body.outer.inside(loop.eqn)
    return inline_calls(Body(loop.jaxpr.eqns, loop.jaxpr.outvars, outer, body.policy))


def _results_of(body: Body, values: Values, outputs: Sequence[Atom]) -> list[Any]:
    run(needed_for(outputs, body.equations), values)
    return [read(atom, values) for atom in outputs]


def _with_less_saved(body: Body, forward: Loop, backward: Loop) -> Body | None:
    first, second = _body_of(body, forward), _body_of(body, backward)
    stacked = stacked_values(forward, first.outputs)
    # What a checkpoint reads is its policy's to decide.
    pinned = {v for e in backward.jaxpr.eqns if is_recomputation(e) for v in variables(e.invars)}
    given = backward.given
    residuals = {
        var: stacked[stack]
        for var in backward.slices
        if isinstance(stack := given[var], Var) and stack in stacked and var not in pinned
    }
    readers = body.count_readers()
    readers.subtract(variables(given[var] for var in residuals))
    kept = {stack: value for stack, value in stacked.items() if readers[stack]}

    prices = dict.fromkeys(variables(kept.values()), 0)
    for var, array in forward.given.items():
        # The program's own inputs stay in memory, as do the arrays that the backward loop reads.
        is_held = not isinstance(array, Var) or array not in body.flow.definitions
        if is_held or any(array is other for other in given.values()):
            prices[var] = 0
        elif var not in forward.slices:
            prices[var] = size_in_bytes(var) // forward.length
    tested = variables(
        atom for var, atom in residuals.items() if var in second.flow.rounding_sensitive
    )
    saving = cheapest_saving(first.flow, variables(residuals.values()), tested, prices)
    if saving.saved_bytes <= 0:
        return None

    arrays = forward.given | {v: stack for stack, v in kept.items() if isinstance(v, Var)}
    new = [var for var in saving.cut if var not in arrays]
    outputs = [*first.outputs[: forward.carried], *kept.values(), *new]
    # The two loops may have one body, so their variables must not meet.
    names = {var: Var(var.aval) for var in saving.cut}

    def restoring(values: Values) -> list[Any]:
        restored = {var: values[name] for var, name in names.items()}
        run(saving.equations, restored)
        values |= {var: read(atom, restored) for var, atom in residuals.items()}
        return _results_of(second, values, second.outputs)

    turns = (lambda values: _results_of(first, values, outputs)), restoring
    changes: dict[Var, Atom | None] = dict.fromkeys(residuals)
    changes |= {name: arrays[var] for var, name in names.items() if var in arrays}
    rewritten = with_other_stacks(
        body, (forward, backward), turns, list(kept), changes, [names[var] for var in new]
    )
    return replace(rewritten, outer=replace(body.outer, recomputes=True))
