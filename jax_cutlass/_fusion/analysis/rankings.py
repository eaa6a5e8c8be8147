"""Finds the products whose results are ranked, as a router's or a codebook's scores are.

A small error in such a score changes which element is chosen, and so changes the result by a step.
"""

from collections import defaultdict
from collections.abc import Iterator

from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import COMPARISONS
from jax_cutlass._fusion.analysis.equations import holds_floats
from jax_cutlass._fusion.analysis.whole_program import Step, Value, WholeProgram, reachable, size_of
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product

_EXTREMA = frozenset(["reduce_max", "reduce_min", "cummax", "cummin", "pmax", "pmin"])


def ranked_products(program: WholeProgram) -> list[Step]:
    """Returns those that reach a ranking with no other product in between.

    A statistic that is broadcast again does not count, as it shifts or scales all the scores of a
    row alike. So the layers before a router stay free, even if it divides by their norm.
    """
    # `earlier` leads to inputs that are no smaller, and `unreduced` to those that are no larger.
    earlier: dict[Value, list[Value]] = defaultdict(list)
    unreduced: dict[Value, list[Value]] = defaultdict(list)
    for source, result in (*program.passages, *program.carries):
        earlier[result].append(source)
        unreduced[result].append(source)
    for step in program.steps:
        if is_product(step.eqn):
            continue
        reduces = step.name.startswith("reduce_") and step.name != "reduce_precision"
        for source in (value for value in step.inputs if holds_floats(value[1])):
            for result in step.outputs:
                earlier[result] += [source] * (not _spreads(step, source, result))
                unreduced[result] += [source] * (not reduces)
    scores = reachable(reachable(_ranked_values(program), earlier), unreduced)
    return [step for step in program.products if _locates(step) or scores & {*step.outputs}]


def _spreads(step: Step, source: Value, result: Value) -> bool:
    """Whether each element of an input reaches several of the result."""
    joins = traits_of(step.eqn).joins or step.name.startswith("scatter")
    return size_of(source) < size_of(result) and not joins


def _ranked_values(program: WholeProgram) -> Iterator[Value]:
    extrema = {step.outputs[0]: step for step in program.steps if step.name in _EXTREMA}
    for step in program.steps:
        if traits_of(step.eqn).ranks:
            # The other operands of a sort are only carried along.
            yield from step.values(step.eqn.invars[: step.eqn.params.get("num_keys", 1)])
        elif step.name in COMPARISONS and len(step.inputs) == 2:
            # `z == z.max(-1, keepdims=True)` is an argmax. So is the derivative of that maximum.
            origins = set(map(program.origin, step.inputs))
            for extremum in (extrema[value] for value in origins if value in extrema):
                yield from (x for x in extremum.inputs if program.origin(x) in origins)


def _locates(step: Step) -> bool:
    """Whether it is a call of ours with an argmax or an argmin in its epilogue."""
    results = step.eqn.params["spec"].results if step.eqn.primitive is gemm_p else ()
    return any(result.reducer and result.reducer.locates for result in results)
