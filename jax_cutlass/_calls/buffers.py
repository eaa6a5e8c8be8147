"""Keeps arrays apart that were apart before the rewrite, for a function that runs outside `jit`.

    a, b = zeros(n), zeros(n)    ->    a = zeros(n); b = copy(a)

The passes compute equal values once. A caller who donates one of them must not lose the other.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constants_of, open_jaxpr, replace_equations
from jax_cutlass._base.compat.jitted import donated_places, is_staged
from jax_cutlass._base.jaxprs import variables


def with_donations_apart(jaxpr: Any) -> Any:
    """Copies each donated value that the same call, a later equation or the caller also reads."""
    inner = open_jaxpr(jaxpr)
    if not any(map(donated_places, inner.eqns)):
        return jaxpr
    live = set(variables(inner.outvars))
    backwards: list[JaxprEqn] = []
    for eqn in reversed(inner.eqns):
        inputs, copies = list(eqn.invars), []
        for place in donated_places(eqn):
            atom = inputs[place]
            if isinstance(atom, Var) and (atom in live or sum(x is atom for x in inputs) > 1):
                inputs[place] = Var(atom.aval)
                copies.append(_copy(eqn, atom, inputs[place]))
        backwards += [eqn.replace(invars=inputs), *copies]
        live.update(variables(eqn.invars))
    return replace_equations(jaxpr, backwards[::-1], inner.outvars)


def _copy(beside: JaxprEqn, source: Var, result: Var) -> JaxprEqn:
    fields: dict[str, Any] = {"primitive": lax.copy_p, "params": {}, "effects": frozenset()}
    return beside.replace(invars=[source], outvars=[result], **fields)


def results_apart(original: Any, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The results as JAX arrays, of which two are one array only if they were in `original`."""
    inner = open_jaxpr(original)
    given = constants_of(original) | dict(zip(inner.invars, inputs, strict=True))
    owners = {id(value): var for var, value in given.items()}
    arrays: dict[int, Any] = {}
    for atom, value in zip(inner.outvars, results, strict=True):
        if id(atom) in arrays:
            continue
        is_given = isinstance(atom, Var) and atom in given
        if not isinstance(value, jax.Array):
            # A jaxpr holds its scalars and constants in NumPy. A token stays as it is.
            value = jnp.asarray(value) if isinstance(atom.aval, jax.core.ShapedArray) else value
        elif not (is_given or is_staged(value) or owners.setdefault(id(value), atom) is atom):
            value = lax.copy_p.bind(value)
        arrays[id(atom)] = value
    return [arrays[id(atom)] for atom in inner.outvars]
