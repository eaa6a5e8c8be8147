"""Marks the products that `float8=True` leaves as they are, for their place in the program."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import map_bodies, open_jaxpr, replace_equations
from jax_cutlass._base.graphs import reach
from jax_cutlass._fusion.analysis.one_hots import one_hot_products
from jax_cutlass._fusion.analysis.optimizers import products_of_optimizers
from jax_cutlass._fusion.analysis.rankings import ranked_products
from jax_cutlass._fusion.analysis.softmaxes import products_around_softmaxes
from jax_cutlass._fusion.analysis.whole_program import Path, Step, WholeProgram, size_of
from jax_cutlass._primitive.notes import NotInFloat8, with_note

AROUND_A_SOFTMAX = "it leads to a softmax or comes from one"
RANKED = "it leads to a choice such as top_k, sort or argmax, or is the gradient of one that does"
ONE_HOT = "it picks rows with a one-hot factor, or is the gradient of one that does"
IN_THE_OPTIMIZER = "it works on finished gradients, as an optimizer does"


def with_exceptions_noted(jaxpr: Any) -> Any:
    """Gives each such product a note with the first reason that applies to it."""
    program = WholeProgram(jaxpr)
    found = {
        AROUND_A_SOFTMAX: products_around_softmaxes(program),
        RANKED: _with_gradients(program, ranked_products(program)),
        ONE_HOT: _with_gradients(program, one_hot_products(program)),
        IN_THE_OPTIMIZER: products_of_optimizers(program),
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
