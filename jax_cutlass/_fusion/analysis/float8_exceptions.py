"""Marks the products that `float8=True` leaves as they are, for their place in the program."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import map_bodies, open_jaxpr, replace_equations
from jax_cutlass._fusion.analysis.one_hots import one_hot_products
from jax_cutlass._fusion.analysis.optimizers import products_of_optimizers
from jax_cutlass._fusion.analysis.places import with_float8_reason
from jax_cutlass._fusion.analysis.rankings import ranked_products
from jax_cutlass._fusion.analysis.softmaxes import products_around_softmaxes
from jax_cutlass._fusion.analysis.whole_program import Path, Step, WholeProgram, size_of

AROUND_A_SOFTMAX = "it leads to a softmax or comes from one"
RANKED = "it leads to a choice such as top_k, sort or argmax, or is the gradient of one that does"
ONE_HOT = "it picks rows with a one-hot factor, or is the gradient of one that does"
IN_THE_OPTIMIZER = "it works on finished gradients, as an optimizer does"
EXCEPTIONS = (AROUND_A_SOFTMAX, RANKED, ONE_HOT, IN_THE_OPTIMIZER)


def with_exceptions_noted(jaxpr: Any) -> Any:
    """Gives each such product the first of `EXCEPTIONS` that applies to it."""
    program = WholeProgram(jaxpr)
    found = (
        products_around_softmaxes(program),
        _with_gradients(program, ranked_products(program)),
        _with_gradients(program, one_hot_products(program)),
        products_of_optimizers(program),
    )
    reasons: dict[tuple[Path, JaxprEqn], str] = {}
    for reason, steps in zip(EXCEPTIONS, found, strict=True):
        for step in steps:
            reasons.setdefault((step.path, step.eqn), reason)
    return _noted(jaxpr, reasons)


def _with_gradients(program: WholeProgram, products: Sequence[Step]) -> set[Step]:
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
    found, pending = set(), list(products)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += (other for key in keys(step) for other in relatives.pop(key, ()))
    return found


def _noted(jaxpr: Any, reasons: Mapping[tuple[Path, JaxprEqn], str]) -> Any:
    # For each call or loop: the reasons of all the products inside it.
    inside: dict[Path, list[tuple[Path, JaxprEqn, str]]] = defaultdict(list)
    for (path, eqn), reason in reasons.items():
        for length in range(len(path) + 1):
            inside[path[:length]].append((path[length:], eqn, reason))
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
            return with_float8_reason(eqn, inside[*path, eqn][0][2])
        return with_float8_reason(eqn, reasons[path, eqn]) if (path, eqn) in reasons else mapped

    return noted_body(jaxpr, ())
