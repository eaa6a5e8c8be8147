"""Finds each forward `scan` with its backward one, and builds new loops in their place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, trace_beside, variables, with_nested
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice


def rewrite_pairs(body: Body, rewrite: Callable[[Body, Loop, Loop], Body | None]) -> Body:
    """Applies `rewrite` to each pair of loops. It returns None for a pair that it leaves alone."""
    # A rewrite replaces two loops, and can leave others dead.
    for _ in list(_pairs(body)):
        attempts = (rewrite(body, *pair) for pair in _pairs(body))
        if (rewritten := next(filter(None, attempts), None)) is None:
            break
        body = rewritten
    return body


def _has_known_sizes(loop: JaxprEqn) -> bool:
    avals = (atom.aval for eqn in with_nested(loop) for atom in (*eqn.invars, *eqn.outvars))
    return all(isinstance(size, int) for aval in avals for size in getattr(aval, "shape", ()))


def _pairs(body: Body) -> Iterator[tuple[Loop, Loop]]:
    """Yields each pair of a loop that makes stacks and a later loop that slices them."""
    loops = [loop for loop in body.loops if _has_known_sizes(loop.eqn)]
    makers = {var: i for i, loop in enumerate(loops) for var in loop.eqn.outvars[loop.carried :]}
    for loop in loops:
        stacks = variables(loop.parts(loop.eqn.invars)[2])
        for earlier in dict.fromkeys(makers[var] for var in stacks if var in makers):
            if loop.eqn.ctx == loops[earlier].eqn.ctx:
                yield loops[earlier], loop


def stacked_values(loop: Loop, outputs: Sequence[Atom]) -> dict[Var, Atom]:
    """Returns, for each stack that a loop makes, the output of its body that goes there."""
    return dict(list(zip(loop.eqn.outvars, outputs, strict=True))[loop.carried :])


def with_other_stacks(
    body: Body,
    loops: tuple[Loop, Loop],
    turns: tuple[Callable[[Values], list[Any]], Callable[[Values], list[Any]]],
    kept: Sequence[Var],
    changes: Mapping[Var, Atom | None],
    new: Sequence[Var],
) -> Body:
    """Replaces a forward loop and its backward one by loops that run these turns.

    The forward turn returns the carry, the values for the stacks in `kept`, and then the values
    that the backward turn finds under `new`. `changes` gives the backward loop's other inputs that
    are added, each with its array, and those that are dropped, with None.
    """
    forward, backward = loops
    saver = scan_like(forward, forward.jaxpr.invars, turns[0])
    avals = trace_beside(forward.eqn, saver, forward.eqn.invars).out_avals
    stacks = [Var(aval) for aval in avals[len(avals) - len(new) :]]
    given = zip([*backward.jaxpr.invars, *new], [*backward.eqn.invars, *stacks], strict=True)
    inputs = {var: array for var, array in {**dict(given), **changes}.items() if array is not None}
    outputs = [*forward.eqn.outvars[: forward.carried], *kept, *stacks]
    reader = scan_like(backward, list(inputs), turns[1])
    replacements = [
        Replacement(forward.eqn, saver, forward.eqn.invars, outputs),
        Replacement(backward.eqn, reader, list(inputs.values()), backward.eqn.outvars),
    ]
    return splice(body, replacements)


def scan_like(
    loop: Loop,
    inputs: Sequence[Var],
    turn: Callable[[Values], list[Any]],
    carry: Sequence[Var] | None = None,
) -> Callable[..., list[jax.Array]]:
    """Returns a loop like this one, as a function of an array or a stack for each of `inputs`.

    `carry` says which of those it carries, if they are not the variables of the loop's own body.
    """
    carried = loop.parts(loop.jaxpr.invars)[1] if carry is None else carry
    options = {name: loop.eqn.params[name] for name in ("length", "reverse", "unroll")}

    def function(*arrays: Any) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        sliced = [var for var in inputs if jax.typeof(values[var]).ndim > aval_of(var).ndim]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            given = dict(zip([*carried, *sliced], [*carry, *slices], strict=True))
            results = turn(values | given)
            return results[: len(carried)], results[len(carried) :]

        starts, stacks = ([values[var] for var in names] for names in (carried, sliced))
        carry, results = lax.scan(step, starts, stacks, **options)
        return [*carry, *results]

    return function
