"""Chooses afresh what a forward `scan` saves for its backward one.

    scan: g = x @ w; s = sigmoid(g); save g, s, g * s    ->    scan: g = x @ w; save g
    scan: read g, s, g * s                               ->    scan: read g; s = sigmoid(g); ...

`grad` saves every intermediate of an activation or a norm, and each costs a stack.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_on_host, is_recomputation
from jax_cutlass._base.jaxprs import (
    Atom,
    aval_of,
    needed_for,
    read,
    run,
    size_in_bytes,
    trace_beside,
    variables,
    with_nested,
)
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.equations import picks_or_tests
from jax_cutlass._fusion.analysis.savings import Saving, cheapest_saving
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.passes.splice import Replacement, splice

Values = dict[Var, Any]


def choose_residuals(body: Body) -> Body:
    if not body.policy.is_tuned:
        return body
    # A rewrite replaces two loops, and can leave others dead.
    for _ in list(_pairs(_loops(body))):
        attempts = (_with_less_saved(body, *pair) for pair in _pairs(_loops(body)))
        if (rewritten := next(filter(None, attempts), None)) is None:
            break
        body = rewritten
    return body


def _loops(body: Body) -> list[Loop]:
    def has_known_sizes(eqn: JaxprEqn) -> bool:
        avals = (atom.aval for own in with_nested(eqn) for atom in (*own.invars, *own.outvars))
        return all(isinstance(size, int) for aval in avals for size in getattr(aval, "shape", ()))

    loops = filter(None, map(Loop.of, body.equations))
    return [loop for loop in loops if not is_on_host(loop.eqn) and has_known_sizes(loop.eqn)]


def _pairs(loops: Sequence[Loop]) -> Iterator[tuple[Loop, Loop]]:
    """Each loop that slices another's stacks, after that other."""
    makers = {var: i for i, loop in enumerate(loops) for var in loop.eqn.outvars[loop.carried :]}
    for loop in loops:
        stacks = variables(loop.parts(loop.eqn.invars)[2])
        for earlier in dict.fromkeys(makers[var] for var in stacks if var in makers):
            if loop.eqn.ctx == loops[earlier].eqn.ctx:
                yield loops[earlier], loop


def _with_less_saved(body: Body, forward: Loop, backward: Loop) -> Body | None:
    first, second = _inside(body, forward), _inside(body, backward)
    stacked = dict(list(zip(forward.eqn.outvars, first.outputs, strict=True))[forward.carried :])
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
    fragile = second.flow.leading_to(picks_or_tests)
    tested = variables(atom for var, atom in residuals.items() if var in fragile)
    saving = cheapest_saving(first.flow, variables(residuals.values()), tested, prices)
    if saving.saved_bytes <= 0:
        return None

    arrays = forward.given | {v: stack for stack, v in kept.items() if isinstance(v, Var)}
    new = [var for var in saving.cut if var not in arrays]
    carry = forward.eqn.outvars[: forward.carried]
    outputs = [*first.outputs[: forward.carried], *kept.values(), *new]
    saver = _scan(forward, forward.jaxpr.invars, lambda values: _results(first, values, outputs))
    avals = trace_beside(forward.eqn, saver, forward.eqn.invars).out_avals
    stacks = [Var(aval) for aval in avals[len(avals) - len(new) :]]
    arrays |= dict(zip(new, stacks, strict=True))
    replacements = [
        Replacement(forward.eqn, saver, forward.eqn.invars, [*carry, *kept, *stacks]),
        _restoring(backward, second, residuals, saving, arrays),
    ]
    rewritten = splice(body, replacements)[0]
    return replace(rewritten, surroundings=replace(body.surroundings, recomputes=True))


def _inside(body: Body, loop: Loop) -> Body:
    surroundings = body.surroundings.inside(loop.eqn)
    return inline_calls(Body(loop.jaxpr.eqns, loop.jaxpr.outvars, surroundings, body.policy))


def _results(body: Body, values: Values, outputs: Sequence[Atom]) -> list[Any]:
    run(needed_for(outputs, body.equations), values)
    return [read(atom, values) for atom in outputs]


def _restoring(
    loop: Loop,
    body: Body,
    residuals: Mapping[Var, Atom],
    saving: Saving,
    arrays: Mapping[Var, Atom],
) -> Replacement:
    """The backward loop, which starts each turn by computing `residuals` from the saving's cut."""
    # The two loops may have one body, so their variables must not meet.
    names = {var: Var(var.aval) for var in saving.cut}
    inputs = dict(zip(loop.jaxpr.invars, loop.eqn.invars, strict=True))
    inputs |= {name: arrays[var] for var, name in names.items()}
    inputs = {var: array for var, array in inputs.items() if var not in residuals}

    def turn(values: Values) -> list[Any]:
        restored = {var: values[name] for var, name in names.items()}
        run(saving.equations, restored)
        values |= {var: read(atom, restored) for var, atom in residuals.items()}
        return _results(body, values, body.outputs)

    return Replacement(
        loop.eqn, _scan(loop, list(inputs), turn), list(inputs.values()), loop.eqn.outvars
    )


def _scan(
    loop: Loop, inputs: Sequence[Var], turn: Callable[[Values], list[Any]]
) -> Callable[..., list[jax.Array]]:
    """A loop like this one, as a function of an array or a stack for each of `inputs`."""
    carried = loop.parts(loop.jaxpr.invars)[1]
    options = {name: loop.eqn.params[name] for name in ("length", "reverse", "unroll")}

    def function(*arrays: Any) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        sliced = [var for var in inputs if jax.typeof(values[var]).ndim > aval_of(var).ndim]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            own = dict(zip([*carried, *sliced], [*carry, *slices], strict=True))
            results = turn(values | own)
            return results[: len(carried)], results[len(carried) :]

        starts, stacks = ([values[var] for var in own] for own in (carried, sliced))
        carry, results = lax.scan(step, starts, stacks, **options)
        return [*carry, *results]

    return function
