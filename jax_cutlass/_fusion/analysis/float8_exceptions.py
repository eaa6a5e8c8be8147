"""Marks the products that `float8=True` leaves as they are, for their place in the program."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import map_bodies, open_jaxpr, replace_equations
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import COMPARISONS
from jax_cutlass._fusion.analysis.equations import holds_floats
from jax_cutlass._fusion.analysis.one_hots import one_hot_products
from jax_cutlass._fusion.analysis.softmaxes import products_around_softmaxes
from jax_cutlass._fusion.analysis.whole_program import (
    Path,
    Step,
    Value,
    WholeProgram,
    reachable,
    size_of,
)
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.notes import NotInFloat8, with_note

_EXTREMA = frozenset(["reduce_max", "reduce_min", "cummax", "cummin", "pmax", "pmin"])

AROUND_A_SOFTMAX = "it leads to a softmax or comes from one"
RANKED = "it leads to a choice such as top_k, sort or argmax, or is the gradient of one that does"
ONE_HOT = "it picks rows with a one-hot factor, or is the gradient of one that does"
IN_THE_OPTIMIZER = "it works on finished gradients, as an optimizer does"


def with_exceptions_noted(jaxpr: Any) -> Any:
    """Gives each excepted product a note with the first reason that applies to it."""
    program = WholeProgram(jaxpr)
    found = {
        AROUND_A_SOFTMAX: products_around_softmaxes(program),
        RANKED: _with_gradients(program, _ranked_products(program)),
        ONE_HOT: _with_gradients(program, one_hot_products(program)),
        IN_THE_OPTIMIZER: _products_of_optimizers(program),
    }
    notes: dict[tuple[Path, JaxprEqn], NotInFloat8] = {}
    for reason, steps in found.items():
        for step in steps:
            notes.setdefault((step.path, step.eqn), NotInFloat8(reason, is_exception=True))
    return _noted(jaxpr, notes)


def _with_gradients(program: WholeProgram, products: Sequence[Step]) -> Iterable[Step]:
    """Adds the gradients of these products, their recomputations and their duplicates.

    The three products of a layer work on arrays of the same three sizes, and each shares a factor
    with the others. That also holds under a custom rule, and where only indices lead from the
    forward pass to the backward one.
    """

    def keys(step: Step) -> list[Hashable]:
        sizes = tuple(sorted(map(size_of, [*step.factors[:2], step.outputs[0]])))
        origins = tuple(map(program.origin, step.factors))
        return [origins, *((origin, sizes) for origin in origins)]

    relatives: dict[Hashable, list[Step]] = defaultdict(list)
    for step in program.products if products else ():
        for key in keys(step) if step.is_backward else keys(step)[:1]:
            relatives[key].append(step)
    return reach(products, lambda step: [x for key in keys(step) for x in relatives.pop(key, ())])


def _noted(jaxpr: Any, notes: Mapping[tuple[Path, JaxprEqn], NotInFloat8]) -> Any:
    # For each call or loop: the notes of all the products inside it.
    inside: dict[Path, list[tuple[Path, JaxprEqn, NotInFloat8]]] = defaultdict(list)
    for (path, eqn), note in notes.items():
        for length in range(len(path) + 1):
            inside[path[:length]].append((path[length:], eqn, note))
    # Layers that shared a body still do.
    known: dict[Hashable, Any] = {}

    def noted_body(body: Any, path: Path) -> Any:
        if path not in inside:
            return body
        if (key := (body, frozenset(inside[path]))) not in known:
            equations = [noted_equation(eqn, path) for eqn in open_jaxpr(body).eqns]
            known[key] = replace_equations(body, equations, open_jaxpr(body).outvars)
        return known[key]

    def noted_equation(eqn: JaxprEqn, path: Path) -> JaxprEqn:
        mapped = map_bodies(eqn, functools.partial(noted_body, path=(*path, eqn)))
        if mapped is eqn and (*path, eqn) in inside:
            # A call that `fuse` does not enter has one note for all its products.
            return with_note(eqn, inside[*path, eqn][0][2])
        return with_note(eqn, notes[path, eqn]) if (path, eqn) in notes else mapped

    return noted_body(jaxpr, ())


def _ranked_products(program: WholeProgram) -> list[Step]:
    """Returns the products that reach a ranking with no other product in between.

    A small error in a router's or a codebook's score changes which element is chosen. A statistic
    that is broadcast again does not count, as it shifts or scales all the scores of a row alike. So
    the layers before a router stay free, even if it divides by their norm.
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
    """Whether a step is a call of ours with an argmax or an argmin in its epilogue."""
    results = step.eqn.params["spec"].results if step.eqn.primitive is gemm_p else ()
    return any(result.reducer and result.reducer.locates for result in results)


def _products_of_optimizers(program: WholeProgram) -> list[Step]:
    """Returns the products outside any `grad` that read what follows from a gradient.

    An error in Muon or Shampoo goes straight into the update, and iterations such as Newton-
    Schulz's enlarge it. The search ends where an update is added to the parameters. A product of
    new parameters and data is a forward pass again, but one of parameters alone, as when they are
    made orthogonal, is not.
    """
    outside = [step for step in program.steps if not step.is_differentiated]
    gradients = {value for step in program.steps if step.is_backward for value in step.outputs}
    products = [step for step in program.products if not step.is_differentiated]
    if not gradients or not products:
        return []
    read = (value for step in program.steps if step.is_differentiated for value in step.inputs)
    parameters = set(map(program.origin, read)) - gradients

    # For each parameter, the last sum that reads it. An earlier one may be weight decay.
    last = {
        parameter: step
        for step in outside
        if step.name in ("add", "sub")
        for parameter in parameters.intersection(map(program.origin, step.inputs))
    }
    later, sums = program.edges(), set(last.values())
    for step in outside:
        if step in sums:
            continue
        # An equation may also write to a reference among its inputs.
        references = [value for value in step.inputs if type(value[1].aval) is not ShapedArray]
        for value in step.inputs:
            later[value] += [*step.outputs, *references]
    updates = reachable(gradients, later)
    updated = {step.outputs[0] for step in sums if not updates.isdisjoint(step.inputs)}
    found = [step for step in products if updated.issuperset(map(program.origin, step.factors))]
    updates |= reachable((value for step in found for value in step.outputs), later)
    return [step for step in products if not updates.isdisjoint([*step.factors, *step.outputs])]
