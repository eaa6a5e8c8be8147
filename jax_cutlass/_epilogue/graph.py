"""A jaxpr as one flat list of equations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Var | Literal

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}


def is_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS


@dataclass
class Graph:
    inputs: list[Var] = field(default_factory=list)
    constants: dict[Var, Any] = field(default_factory=dict)
    equations: list[JaxprEqn] = field(default_factory=list)
    outputs: list[Atom] = field(default_factory=list)

    def definitions(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self.equations for var in eqn.outvars}


def flatten(jaxpr: Any, inlines: Callable[[JaxprEqn], bool] = is_call) -> Graph:
    """Inlines the calls of a jaxpr, open or closed, and drops its dead equations."""
    graph = Graph(inputs=list(getattr(jaxpr, "jaxpr", jaxpr).invars))
    graph.outputs = _inline(graph, jaxpr, graph.inputs, inlines, None)
    graph.equations = needed_for(graph.outputs, graph.equations)
    return graph


def _inline(
    graph: Graph,
    closed: Any,
    arguments: Sequence[Atom],
    inlines: Callable[[JaxprEqn], bool],
    call: JaxprEqn | None,
) -> list[Atom]:
    jaxpr = getattr(closed, "jaxpr", closed)
    names: dict[Var, Atom] = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        names[var] = var
        graph.constants[var] = value

    def renamed(atoms: Iterable[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        outputs: Sequence[Atom]
        if inlines(eqn):
            body = eqn.params[_CALLS[eqn.primitive.name]]
            outputs = _inline(graph, body, renamed(eqn.invars), inlines, call or eqn)
        else:
            # One jaxpr may be inlined twice, and its own source lines are its first caller's.
            outputs = fresh = [Var(var.aval) for var in eqn.outvars]
            graph.equations.append(
                eqn.replace(
                    invars=renamed(eqn.invars), outvars=fresh, source_info=(call or eqn).source_info
                )
            )
        names.update(zip(eqn.outvars, outputs, strict=True))
    return renamed(jaxpr.outvars)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def needed_for(atoms: Iterable[Atom], equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The equations that have effects or lead to these atoms."""
    live = set(variables(atoms))
    needed = []
    for eqn in reversed(equations):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            needed.append(eqn)
            live.update(variables(eqn.invars))
    return needed[::-1]


def read(atom: Atom, values: dict[Var, Any]) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def bind(eqn: JaxprEqn, arguments: Sequence[Any]) -> list[Any]:
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def run(equations: Iterable[JaxprEqn], values: dict[Var, Any]) -> None:
    """Evaluates equations, adding their results to `values`."""
    for eqn in equations:
        results = bind(eqn, [read(atom, values) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
