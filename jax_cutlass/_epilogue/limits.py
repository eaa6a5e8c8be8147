"""Gives an epilogue the limits of its results' dtype, where it asks for those of `z.dtype`.

    where(mask, z, finfo(z.dtype).min)

An epilogue sees the product in float32, whose lowest value would round to -inf in a 16-bit result.
It is also traced with the product that plain JAX would have, so the constants that depend on the
dtype are those in which the two traces differ.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jax_cutlass._base.compat.equations import map_bodies, open_jaxpr, replace_equations
from jax_cutlass._base.dtypes import DType, is_float
from jax_cutlass._base.jaxprs import Atom, aval_of

# What rounding makes of `finfo.min` and `max`, of `tiny`, and of `1 - eps`.
_EDGES = (np.inf, 0.0, 1.0)


def with_limits_of(nominal: Any, wide: Any, dtype: DType) -> Any:
    """The jaxpr `wide`, with the constants of `nominal` in place of those that `dtype` ruins."""
    others, limits = _constants(nominal), {}
    for place, constants in _constants(wide).items():
        # A function such as `sinc` has other constants in each dtype, and none of those is a limit.
        if [own.shape for own in constants] == [other.shape for other in others[place]]:
            limits[place] = [
                _limit(*pair, dtype) for pair in zip(constants, others[place], strict=True)
            ]
    if all(limit is None for own in limits.values() for limit in own):
        return wide

    def replaced(own: Any, place: str) -> Any:
        limit = limits[place].pop(0) if place in limits else None
        return own if limit is None else limit

    return _map_constants(wide, replaced)


def _limit(own: np.ndarray, other: np.ndarray, dtype: DType) -> np.ndarray | None:
    """What takes the place of a constant, or None if it stays."""
    if own.size > 1 and np.may_share_memory(own, other):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        rounded, plain = (value.astype(dtype).astype(own.dtype) for value in (own, other))
    is_ruined = np.isin(abs(rounded), _EDGES) & (rounded != own) & (rounded != plain)
    return np.where(is_ruined, plain, own) if is_ruined.any() else None


def _constants(jaxpr: Any) -> dict[str, list[np.ndarray]]:
    found = defaultdict(list)

    def note(value: Any, place: str) -> Any:
        found[place].append(np.asarray(value))
        return value

    _map_constants(jaxpr, note)
    return found


def _map_constants(jaxpr: Any, function: Callable[[Any, str], Any], caller: str = "") -> Any:
    """Replaces, in order, each float that is written in a jaxpr or that NumPy computed for it.

    The function also gets the line and column of the user's expression that reads the float.
    """

    def atom_for(atom: Atom, place: str) -> Atom:
        if not isinstance(atom, Literal) or not is_float(aval_of(atom).dtype):
            return atom
        value = function(atom.val, place)
        return atom if value is atom.val else Literal(value, atom.aval)

    def equation_for(eqn: JaxprEqn) -> JaxprEqn:
        # A sampler's constants belong to the dtype that it draws.
        dtypes = (getattr(atom.aval, "dtype", bool) for atom in eqn.invars)
        if any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes):
            return eqn
        place = caller or source_info_util.summarize(eqn.source_info)
        eqn = eqn.replace(invars=[atom_for(atom, place) for atom in eqn.invars])
        return map_bodies(eqn, lambda body: _map_constants(body, function, place))

    inner = open_jaxpr(jaxpr)
    jaxpr = replace_equations(jaxpr, list(map(equation_for, inner.eqns)), inner.outvars)
    if not getattr(jaxpr, "consts", None):
        return jaxpr
    return jaxpr.replace(
        consts=[
            function(own, caller) if isinstance(own, np.ndarray) and is_float(own.dtype) else own
            for own in jaxpr.consts
        ]
    )
