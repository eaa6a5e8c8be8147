"""Turns a split of a product into a split of its weights, so that an epilogue can continue.

g, u = split(x @ w, 2, axis=-1)    ->    g, u = x @ w[:, :n], x @ w[:, n:]
"""

import functools
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import aval_of, read, size_in_bytes
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import (
    Regrouping,
    chain_inputs,
    free_axes,
    regroup_where_it_pays,
    replay_chain,
)
from jax_cutlass._fusion.passes.splice import Replacement


def split_weights(body: Body) -> Body:
    return regroup_where_it_pays(body, _halving)


def _halving(chain: Sequence[JaxprEqn], users: Sequence[JaxprEqn]) -> Regrouping | None:
    """None unless the readers cut the product in two along an axis of just one factor."""
    dot = chain[0]
    if (halves := _halves(users)) is None:
        return None
    axis, outputs = halves
    free = [(side, own) for side in (0, 1) for own in free_axes(dot, side)]
    position = axis - aval_of(dot.outvars[0]).ndim + len(free)
    if position < 0:
        return None
    side, factor_axis = free[position]
    inputs = chain_inputs(chain)

    def half(index: int, along: int, array: jax.Array) -> jax.Array:
        size = array.shape[along] // 2
        return (
            lax.slice_in_dim(array, index * size, (index + 1) * size, axis=along) if size else array
        )

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        results = []
        for index in (0, 1):
            factors = [read(atom, values) for atom in dot.invars]
            factors[side] = half(index, factor_axis, factors[side])
            (product,) = bind(dot, factors)
            results.append(
                replay_chain(chain, product, values, functools.partial(half, index, axis))
            )
        return results

    return Regrouping(Replacement(dot, function, inputs, outputs), size_in_bytes(dot.invars[side]))


def _halves(users: Sequence[JaxprEqn]) -> tuple[int, list[Var]] | None:
    """The axis along which these equations cut their input into two equal parts, and the parts."""
    shape = aval_of(users[0].invars[0]).shape
    names = [eqn.primitive.name for eqn in users]
    if names == ["split"]:
        axis, parts = users[0].params["axis"], users[0].outvars
    elif names == ["slice", "slice"] and not any(
        max(e.params["strides"] or [1]) > 1 for e in users
    ):
        first, second = sorted(users, key=lambda eqn: eqn.params["start_indices"])
        starts = list(second.params["start_indices"])
        axis, parts = starts.index(max(starts)), first.outvars + second.outvars
        if any(first.params["start_indices"]) or 2 * sum(starts) != shape[axis]:
            return None
    else:
        return None
    half = (*shape[:axis], shape[axis] / 2, *shape[axis + 1 :])
    return (axis, parts) if [aval_of(part).shape for part in parts] == [half, half] else None
