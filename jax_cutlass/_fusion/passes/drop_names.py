"""Drops each `checkpoint_name` that no policy can look for any more, so that an epilogue continues.

g = checkpoint_name(x @ w, "gate"); h = silu(g)    ->    g = x @ w; h = silu(g)
"""

import functools
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import (
    awaits_policy,
    map_bodies,
    open_jaxpr,
    replace_equations,
    was_differentiated,
)
from jax_cutlass._base.inlining import Inliner
from jax_cutlass._base.jaxprs import equations_in, is_ordinary, once_for_each_jaxpr, trace_beside


def has_names(jaxpr: Any) -> bool:
    return any(map(_is_name, equations_in(jaxpr)))


@once_for_each_jaxpr
def without_names(jaxpr: Any, *, is_differentiated: bool, is_final: bool = False) -> Any:
    """Drops the names that no policy needs any more. A policy chooses while JAX differentiates.

    `is_differentiated` says that this has happened to the jaxpr, or happens with no checkpoint
    around it. `is_final` says that no transformation will see the result.
    """
    if not has_names(jaxpr):
        return jaxpr
    inner, inliner = open_jaxpr(jaxpr), Inliner(lambda _: None, keeps_lines=True)
    for eqn in inner.eqns:
        is_past = is_final or is_differentiated or was_differentiated(eqn)
        if is_past and _is_name(eqn):
            inliner.add_call(eqn, trace_beside(eqn, lambda array: array, eqn.invars))
        elif awaits_policy(eqn) and not is_final:
            inliner.add(eqn)
        else:
            drop = functools.partial(without_names, is_differentiated=is_past, is_final=is_final)
            inliner.add(map_bodies(eqn, drop))
    return replace_equations(jaxpr, inliner.equations, inliner.renamed(inner.outvars))


def _is_name(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "name" and is_ordinary(eqn)
