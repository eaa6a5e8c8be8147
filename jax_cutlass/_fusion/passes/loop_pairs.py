"""Finds each forward `scan` with its backward one, and builds new loops in their place."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.jaxprs import (
    Atom,
    aval_of,
    needed_for,
    read,
    run,
    variables,
    with_nested,
)
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls

Values = dict[Var, Any]


def rewrite_pairs(body: Body, rewrite: Callable[[Body, Loop, Loop], Body | None]) -> Body:
    """`rewrite` gives None for a pair that it leaves alone."""
    # A rewrite replaces two loops, and can leave others dead.
    for _ in list(_pairs(_loops(body))):
        attempts = (rewrite(body, *pair) for pair in _pairs(_loops(body)))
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


def body_of(body: Body, loop: Loop) -> Body:
    outer = body.outer.inside(loop.eqn)
    return inline_calls(Body(loop.jaxpr.eqns, loop.jaxpr.outvars, outer, body.policy))


def results_of(body: Body, values: Values, outputs: Sequence[Atom]) -> list[Any]:
    run(needed_for(outputs, body.equations), values)
    return [read(atom, values) for atom in outputs]


def scan_like(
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
