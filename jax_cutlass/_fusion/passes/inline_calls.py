"""Inlines plain `jit` calls and merges repeats, so that a dot and what follows it see each other.

z = x @ w; y = jit(gelu)(z); t = tanh(x @ w)    ->    z = x @ w; y = gelu(z); t = tanh(z)
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.compat.equations import (
    as_part_of,
    body_of_plain_call,
    constants_of,
    open_jaxpr,
)
from jax_cutlass._base.inlining import Inliner
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary, needed_for, read, run
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._epilogue.reducers import reducer_for
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._primitive.dots import is_product, is_ragged


def inline_calls(body: Body) -> Body:
    # A lone call has no neighbours to meet, and its body is rewritten by itself.
    if len(body.equations) == 1 and not is_product(body.equations[0]):
        return body
    inliner = plain_call_inliner()
    for eqn in body.equations:
        inliner.add(eqn)
    outputs = inliner.renamed(body.outputs)
    return replace(body, equations=needed_for(outputs, inliner.equations), outputs=outputs)


def _identity(eqn: JaxprEqn, inputs: Sequence[Atom]) -> Hashable:
    """Returns a key that is equal for repeats. Flax, say, casts an input once for each layer."""
    name = eqn.primitive.name
    is_view = traits_of(eqn).moves_axes or name in (
        "slice",
        "gather",
        "reshard",
        "sharding_constraint",
    )
    is_dot = name == "dot_general" or is_ragged(eqn)
    is_shared = is_view or is_dot or is_elementwise(eqn) or reducer_for(eqn) is not None
    if name == "copy" or not is_ordinary(eqn) or not is_shared:
        return None
    if any(isinstance(atom, Literal) and aval_of(atom).shape for atom in inputs):
        return None
    values = tuple(
        atom if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes())
        for atom in inputs
    )
    return name, values, tuple(eqn.params.items()), eqn.ctx


def plain_call_inliner() -> Inliner:
    return Inliner(_plain_body, _identity, keeps_lines=True)


def _plain_body(eqn: JaxprEqn) -> Any:
    """Returns a plain call's body, unless it has constants, for which a `Body` has no room."""
    body = _body_with_constants(eqn) if "jaxpr" in eqn.params else None
    return None if body is None or open_jaxpr(body).constvars else body


def _body_with_constants(eqn: JaxprEqn) -> Any:
    body = body_of_plain_call(eqn)
    return body if body is not None and is_ordinary(eqn) else None


def with_constants_hoisted(jaxpr: Any) -> Any:
    """Inlines the calls that close over NumPy arrays, by tracing a whole program again."""

    def holds_constants(eqn: JaxprEqn) -> bool:
        if (body := _body_with_constants(eqn)) is None:
            return False
        return bool(open_jaxpr(body).constvars) or any(map(holds_constants, open_jaxpr(body).eqns))

    def evaluate(jaxpr: Any, *arguments: Any) -> list[Any]:
        inner = open_jaxpr(jaxpr)
        values = constants_of(jaxpr) | dict(zip(inner.invars, arguments, strict=True))
        for eqn in inner.eqns:
            if holds_constants(eqn):
                with as_part_of(eqn):
                    results = evaluate(
                        _body_with_constants(eqn), *(read(x, values) for x in eqn.invars)
                    )
                values.update(zip(eqn.outvars, results, strict=True))
            else:
                run([eqn], values)
        return [read(atom, values) for atom in inner.outvars]

    equations = open_jaxpr(jaxpr).eqns
    if len(equations) == 1 or not any(map(holds_constants, equations)):
        return jaxpr
    return jax.make_jaxpr(functools.partial(evaluate, jaxpr))(*jaxpr.in_avals)
