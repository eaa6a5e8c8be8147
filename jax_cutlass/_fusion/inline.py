"""Builds one flat list of equations, so that a dot and what follows it can see each other."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import DropVar, JaxprEqn, Literal, Var

from jax_cutlass._epilogue.graph import Atom, needed_for
from jax_cutlass._epilogue.operations import aval_of, is_elementwise
from jax_cutlass._fusion.dots import is_ragged
from jax_cutlass._fusion.equations import MOVES, is_on_host, is_ordinary, open_jaxpr


def with_body(jaxpr: Any, equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> Any:
    """A jaxpr with the same inputs and constants, and those of the equations that it needs."""
    inner = open_jaxpr(jaxpr)
    needed = needed_for(outputs, equations)
    new = inner.replace(eqns=needed, outvars=list(outputs), debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def _plain_body(eqn: JaxprEqn) -> Any:
    """The body of a call that means no more than its equations do, or None."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        plain = not (
            any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
            or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
            or params["compiler_options_kvs"]
            or getattr(params["inline"], "name", "") == "XLA_LATE"
        )
    else:
        # Differentiation has already decided what this one saves, and it asks for no barrier.
        plain = name == "remat2" and params["differentiated"] and params["prevent_cse"] is False
    if not plain or eqn.effects or eqn.ctx.xla_metadata or not is_ordinary(eqn) or is_on_host(eqn):
        return None
    return None if open_jaxpr(params["jaxpr"]).constvars else params["jaxpr"]


class Inliner:
    """Collects equations, with plain calls inlined and no dot or elementwise equation repeated.

    The outermost equations keep their variables, as effects refer to those.
    """

    def __init__(self) -> None:
        self.equations: list[JaxprEqn] = []
        self._names: dict[Var, Atom] = {}
        self._known: dict[Hashable, Var] = {}

    def renamed(self, atoms: Iterable[Atom]) -> list[Atom]:
        return _renamed(atoms, self._names)

    def add(self, eqn: JaxprEqn) -> None:
        self._add(eqn, self._names, None)

    def add_call(self, eqn: JaxprEqn, body: Any) -> None:
        """Adds `body` in place of an equation, whose inputs and outputs it has."""
        self._add_call(eqn, body, self._names, keeps_lines=False)

    def _add_call(
        self, call: JaxprEqn, body: Any, names: dict[Var, Atom], *, keeps_lines: bool
    ) -> None:
        body = open_jaxpr(body)
        inner = dict(zip(body.invars, _renamed(call.invars, names), strict=True))
        outer = call.source_info
        for eqn in body.eqns:
            own = eqn.source_info
            nested = own.replace(name_stack=outer.name_stack + own.name_stack)
            self._add(eqn, inner, nested if keeps_lines else outer)
        names.update(zip(call.outvars, _renamed(body.outvars, inner), strict=True))

    def _add(self, eqn: JaxprEqn, names: dict[Var, Atom], source: Any) -> None:
        if (body := _plain_body(eqn)) is not None:
            self._add_call(eqn.replace(source_info=source), body, names, keeps_lines=True)
            return
        inputs = _renamed(eqn.invars, names)
        key = _identity(eqn, inputs)
        if key in self._known:
            names[eqn.outvars[0]] = self._known[key]
            return
        # One body may be inlined many times.
        outputs = [
            var if source is None and not isinstance(var, DropVar) else Var(var.aval)
            for var in eqn.outvars
        ]
        names.update(zip(eqn.outvars, outputs, strict=True))
        if key is not None:
            self._known[key] = outputs[0]
        self.equations.append(eqn.replace(invars=inputs, outvars=outputs, source_info=source))


def _renamed(atoms: Iterable[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]


def _identity(eqn: JaxprEqn, inputs: Sequence[Atom]) -> Hashable:
    """Equal for equations that compute the same. Flax, say, casts an input once for each layer."""
    name = eqn.primitive.name
    is_shared = name in MOVES or name == "dot_general" or is_ragged(eqn) or is_elementwise(eqn)
    if name == "copy" or not is_ordinary(eqn) or not is_shared:
        return None
    if any(isinstance(atom, Literal) and aval_of(atom).shape for atom in inputs):
        return None
    values = tuple(
        atom if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes())
        for atom in inputs
    )
    return name, values, tuple(eqn.params.items()), eqn.ctx
