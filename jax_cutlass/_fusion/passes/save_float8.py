"""Has a forward `scan` save a value in float8, if its backward one would only quantise it.

scan: save x                           ->    scan: save quantize(x)
scan: read x; gemm(quantize(x), dy)    ->    scan: read q; gemm(q, dy)
"""

from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import is_ordinary, read, run, size_in_bytes, variables, with_nested
from jax_cutlass._base.loops import Loop
from jax_cutlass._fusion.analysis.replacement import Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.loop_pairs import rewrite_pairs, stacked_values, with_other_stacks
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.quantizer import quantize_p


def save_float8(body: Body) -> Body:
    return body if body.policy.float8 is False else rewrite_pairs(body, _with_float8_saved)


def _with_float8_saved(body: Body, forward: Loop, backward: Loop) -> Body | None:
    stacked = stacked_values(forward, forward.jaxpr.outvars)
    readers, given = body.count_readers(), backward.given
    moved: list[JaxprEqn] = []
    saved: list[Var] = []
    # Each slice that is no longer saved, and its stack.
    dropped: dict[Var, Var] = {}
    for var in backward.slices:
        if isinstance(stack := given[var], Var) and stack in stacked and readers[stack] == 1:
            equations, results = _of_it_alone(backward.jaxpr, var)
            nested = (inner for eqn in equations for inner in with_nested(eqn))
            quantizes = any(eqn.primitive is quantize_p for eqn in nested)
            if quantizes and sum(map(size_in_bytes, results)) < size_in_bytes(var):
                moved, saved, dropped[var] = moved + equations, saved + results, stack
    if not dropped:
        return None
    kept = {stack: value for stack, value in stacked.items() if stack not in dropped.values()}
    outputs = [*forward.jaxpr.outvars[: forward.carried], *kept.values()]

    def saving(values: Values) -> list[Any]:
        run(forward.jaxpr.eqns, values)
        quantized = {var: read(stacked[stack], values) for var, stack in dropped.items()}
        run(moved, quantized)
        return [*(read(atom, values) for atom in outputs), *map(quantized.get, saved)]

    def reading(values: Values) -> list[Any]:
        run((eqn for eqn in backward.jaxpr.eqns if eqn not in moved), values)
        return [read(atom, values) for atom in backward.jaxpr.outvars]

    loops, changes = (forward, backward), dict.fromkeys(dropped)
    return with_other_stacks(body, loops, (saving, reading), list(kept), changes, saved)


def _of_it_alone(jaxpr: Any, var: Var) -> tuple[list[JaxprEqn], list[Var]]:
    """Returns the equations that need only this input, and their results that others read."""
    known, equations, needed = {var}, [], variables(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        inputs = variables(eqn.invars)
        if inputs and known.issuperset(inputs) and is_ordinary(eqn) and not is_product(eqn):
            known.update(eqn.outvars)
            equations.append(eqn)
        else:
            needed += inputs
    return equations, [value for value in dict.fromkeys(needed) if value in known]
