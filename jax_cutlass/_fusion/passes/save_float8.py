"""Has a forward `scan` save a value in float8, if its backward one would only quantise it.

scan: save x                           ->    scan: save quantize(x)
scan: read x; gemm(quantize(x), dy)    ->    scan: read q; gemm(q, dy)
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import (
    is_ordinary,
    read,
    run,
    size_in_bytes,
    trace_beside,
    variables,
    with_nested,
)
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.loop_pairs import Values, results_of, rewrite_pairs, scan_like
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.quantizer import quantize_p


def save_float8(body: Body) -> Body:
    return body if body.policy.float8 is False else rewrite_pairs(body, _with_float8_saved)


def _with_float8_saved(body: Body, forward: Loop, backward: Loop) -> Body | None:
    stacked = dict(
        list(zip(forward.eqn.outvars, forward.jaxpr.outvars, strict=True))[forward.carried :]
    )
    readers, given = body.count_readers(), backward.given
    moved: list[JaxprEqn] = []
    saved: list[Var] = []
    # Each slice that is no longer saved, and its stack.
    dropped: dict[Var, Var] = {}
    for var in backward.slices:
        if isinstance(stack := given[var], Var) and stack in stacked and readers[stack] == 1:
            equations, results = _of_it_alone(backward.jaxpr, var)
            quantizes = any(
                e.primitive is quantize_p for own in equations for e in with_nested(own)
            )
            if quantizes and sum(map(size_in_bytes, results)) < size_in_bytes(var):
                moved, saved, dropped[var] = moved + equations, saved + results, stack
    if not dropped:
        return None

    def inside(loop: Loop, equations: Sequence[JaxprEqn]) -> Body:
        return Body(equations, loop.jaxpr.outvars, body.outer, body.policy)

    first = inside(forward, forward.jaxpr.eqns)
    second = inside(backward, [eqn for eqn in backward.jaxpr.eqns if eqn not in moved])
    outputs = dict(zip(forward.eqn.outvars, first.outputs, strict=True))
    kept = {stack: value for stack, value in outputs.items() if stack not in dropped.values()}

    def saving(values: Values) -> list[Any]:
        results = results_of(first, values, first.outputs)
        own = {var: read(stacked[stack], values) for var, stack in dropped.items()}
        run(moved, own)
        pairs = zip(outputs, results, strict=True)
        return [*(result for stack, result in pairs if stack in kept), *map(own.get, saved)]

    saver = scan_like(forward, forward.jaxpr.invars, saving)
    stacks = list(
        map(Var, trace_beside(forward.eqn, saver, forward.eqn.invars).out_avals[len(kept) :])
    )
    inputs = dict(
        zip([*backward.jaxpr.invars, *saved], [*backward.eqn.invars, *stacks], strict=True)
    )
    inputs = {var: array for var, array in inputs.items() if var not in dropped}
    reader = scan_like(backward, list(inputs), lambda own: results_of(second, own, second.outputs))
    replacements = [
        Replacement(forward.eqn, saver, forward.eqn.invars, [*kept, *stacks]),
        Replacement(backward.eqn, reader, list(inputs.values()), backward.eqn.outvars),
    ]
    return splice(body, replacements)


def _of_it_alone(jaxpr: Any, var: Var) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations that need only this input, and those of their values that others read."""
    known, equations, needed = {var}, [], variables(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        inputs = variables(eqn.invars)
        if inputs and known.issuperset(inputs) and is_ordinary(eqn) and not is_product(eqn):
            known.update(eqn.outvars)
            equations.append(eqn)
        else:
            needed += inputs
    return equations, [own for own in dict.fromkeys(needed) if own in known]
