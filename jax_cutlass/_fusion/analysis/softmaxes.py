"""Finds the products around a softmax, in a whole program: attention's and an output layer's.

It follows the logits element by element, both ways and through loops and calls. The products of a
backward pass meet the same values, so it finds those too.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import map_bodies, open_jaxpr, replace_equations
from jax_cutlass._base.jaxprs import aval_of, bodies_of, variables
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.equations import MOVES, REARRANGEMENTS, holds_floats
from jax_cutlass._fusion.analysis.places import with_float8_reason
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product

AROUND_A_SOFTMAX = "it leads to a softmax or comes from one"

# The calls and loops that a jaxpr is inside. One jaxpr may be the body of several.
_Path = tuple[JaxprEqn, ...]
_Value = tuple[_Path, Var]
_Edges = Mapping[_Value, list[_Value]]

_REARRANGING = REARRANGEMENTS - {"argmax", "argmin", "random_bits", "reduce_prod"}
# What may stand between an exponential and its sum.
_BEFORE_A_SUM = MOVES | {"convert_element_type", "select_n"}


def with_softmaxes_noted(jaxpr: Any) -> Any:
    """Gives each such product the reason why float8 should leave it."""
    graph = _Graph()
    graph.add(jaxpr, ())
    summed = [x for x in graph.exponentials if not graph.sums.isdisjoint(_reach([x], graph.plain))]
    shifted = graph.maxima & _reach(graph.exponentials, graph.earlier)
    # A backward pass may compute `exp(z - logsumexp)` afresh, with no sum of its own.
    shifted |= {x for x in _reach(graph.differences, graph.plain) if x in graph.exponents}
    after = _reach(_reach([*summed, *shifted, *graph.fused], graph.earlier), graph.later)
    before = _reach(after, graph.earlier)
    found = {
        (path, eqn)
        for path, eqn in graph.products
        if any((path, var) in after for var in eqn.invars[:2] if isinstance(var, Var))
        or any((path, var) in before for var in eqn.outvars)
    }
    paths = {path[:length] for path, _ in found for length in range(len(path) + 1)}
    # Layers that shared a body still do.
    known: dict[Any, Any] = {}

    def noted(body: Any, path: _Path) -> Any:
        if path not in paths:
            return body
        key = body, frozenset((p[len(path) :], eqn) for p, eqn in found if p[: len(path)] == path)
        if key not in known:
            equations = [noted_equation(eqn, path) for eqn in open_jaxpr(body).eqns]
            known[key] = replace_equations(body, equations, open_jaxpr(body).outvars)
        return known[key]

    def noted_equation(eqn: JaxprEqn, path: _Path) -> JaxprEqn:
        mapped = map_bodies(eqn, functools.partial(noted, path=(*path, eqn)))
        # A call that `fuse` does not enter has the note for all its products.
        is_closed = mapped is eqn and (*path, eqn) in paths
        return (
            with_float8_reason(eqn, AROUND_A_SOFTMAX)
            if is_closed or (path, eqn) in found
            else mapped
        )

    return noted(jaxpr, ())


class _Graph:
    """Which values are computed from which, with an element for each element."""

    def __init__(self) -> None:
        self.earlier: dict[_Value, list[_Value]] = defaultdict(list)
        self.later: dict[_Value, list[_Value]] = defaultdict(list)
        # The part of `later` that does no arithmetic.
        self.plain: dict[_Value, list[_Value]] = defaultdict(list)
        self.exponentials: list[_Value] = []
        self.exponents: set[_Value] = set()
        # The arrays less a vector.
        self.differences: list[_Value] = []
        self.sums: set[_Value] = set()
        self.maxima: set[_Value] = set()
        # The results of our own calls that hold a softmax.
        self.fused: list[_Value] = []
        self.products: list[tuple[_Path, JaxprEqn]] = []

    def add(self, jaxpr: Any, path: _Path) -> None:
        for eqn in open_jaxpr(jaxpr).eqns:
            name = eqn.primitive.name
            inputs, outputs = ([(path, v) for v in variables(x)] for x in (eqn.invars, eqn.outvars))
            if is_product(eqn):
                self.products.append((path, eqn))
                self.fused += outputs if _holds_a_softmax(eqn) else []
            elif name in ("reduce_sum", "reduce_max"):
                (self.sums if name == "reduce_sum" else self.maxima).update(inputs)
            elif name in ("optimization_barrier", "cutlass_shortcut"):
                self._link(zip(eqn.invars, eqn.outvars, strict=False), path, path)
            elif name in _REARRANGING or name.startswith("scatter"):
                self._link(((x, y) for x in eqn.invars for y in eqn.outvars), path, path)
            elif name in MOVES or is_elementwise(eqn):
                var = eqn.outvars[0]
                pairs = ((x, var) for x in eqn.invars if aval_of(x).size == aval_of(var).size)
                self._link(pairs, path, path, is_plain=name in _BEFORE_A_SUM)
                if name in ("exp", "exp2"):
                    self.exponentials += outputs
                    self.exponents.update(inputs)
                if name == "sub" and 1 < aval_of(eqn.invars[1]).size < aval_of(var).size:
                    self.differences += outputs
            for body in map(open_jaxpr, bodies_of(eqn)):
                # Only a predicate or another body's constants come before a body's own inputs.
                inside = (*path, eqn)
                self._link(zip(eqn.invars[::-1], body.invars[::-1], strict=False), path, inside)
                self._link(zip(body.outvars, eqn.outvars, strict=False), inside, path)
                self.add(body, inside)

    def _link(
        self, pairs: Iterable[tuple[Any, Any]], first: _Path, second: _Path, is_plain: bool = True
    ) -> None:
        for source, result in pairs:
            if isinstance(source, Var) and holds_floats(source) and holds_floats(result):
                if not aval_of(source).shape:
                    continue
                self.later[first, source].append((second, result))
                self.earlier[second, result].append((first, source))
                self.plain[first, source] += [(second, result)] * is_plain


def _holds_a_softmax(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not gemm_p:
        return False
    spec = eqn.params["spec"]
    has_sum = any(
        own.reducer and own.reducer.companions and not own.reducer.locates for own in spec.results
    )
    return has_sum or any(node.operation == "exp_difference" for node in spec.program.nodes)


def _reach(starts: Iterable[_Value], edges: _Edges) -> set[_Value]:
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += edges.get(value, ())
    return found
