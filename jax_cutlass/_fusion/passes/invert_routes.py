"""Turns the scatters around experts into gathers, through the inverse of the rows' permutation.

    zeros.at[order // k].add(rows)    ->    rows[argsort(order)].reshape(n, k, -1).sum(1)

XLA's scatter adds with atomics, in the rows' own dtype and in no fixed order. The gather sums in
float32, and gives the same bits on every run. The gradient of `x[order // k]` is such a scatter.
The gradient of each expert's bias has no permutation, and becomes a grouped product.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.dtypes import HALVES, INT32, computed_as
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, read
from jax_cutlass._base.placement import conform, varying_axes, varying_over
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.routes import Route, moves_whole_rows, route_of, take_rows
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_ragged
from jax_cutlass._primitive.linear_map import linear_map

# With fewer rows for each segment, or fewer elements in all, atomics take less time than a sort.
_LEAST_ROWS = 16
_LEAST_ELEMENTS = 1 << 22
_SUMS_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def invert_routes(body: Body) -> Body:
    """A gather stays as it is, unless it tests its indices or `grad` is to make a scatter of it."""

    def is_candidate(eqn: JaxprEqn) -> bool:
        if eqn.primitive is lax.gather_p:
            fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            return body.policy.expects_gradient or fills
        is_permuting = eqn.primitive is lax.scatter_p and eqn.invars[0].aval == eqn.invars[2].aval
        return is_permuting or eqn.primitive is lax.scatter_add_p

    found = [eqn for eqn in body.equations if is_candidate(eqn) and is_ordinary(eqn)]
    # Over a mesh axis, a gather may need other collectives than the scatter does.
    found = [eqn for eqn in found if has_one_device([*eqn.invars, *eqn.outvars])]
    if not found or not body.policy.is_tuned:
        return body
    producers = Producers(body.equations)
    has_experts, replacements = any(map(is_ragged, body.equations)), []
    for eqn in found:
        if route := route_of(producers, eqn):
            replacements.append(_replacement(eqn, route, body.policy.expects_gradient))
        elif has_experts and body.policy.works_in_place and _has_few_segments(eqn):
            function = functools.partial(_segment_sums, eqn.params["mode"])
            replacements.append(Replacement(eqn, function, eqn.invars, eqn.outvars))
    return splice(body, replacements)


def _has_few_segments(eqn: JaxprEqn) -> bool:
    """Whether an equation adds many 16-bit rows to each of a few, whatever its indices."""
    if eqn.primitive is not lax.scatter_add_p or not moves_whole_rows(eqn):
        return False
    sums, indices, rows = map(aval_of, eqn.invars)
    is_plain = sums.ndim == 2 and indices.shape[1:] == (1,) and rows.shape[1:] == sums.shape[1:]
    is_large = rows.size >= max(_LEAST_ELEMENTS, _LEAST_ROWS * sums.size)
    return is_plain and is_large and sums.shape[0] > 1 and sums.dtype in HALVES


def _segment_sums(mode: Any, start: jax.Array, indices: jax.Array, rows: jax.Array) -> list[Any]:
    """Sorts the rows by segment as a kernel loads them, and multiplies them by ones."""
    keys, count = indices[:, 0].astype(jnp.promote_types(indices.dtype, INT32)), len(start)
    keys = keys.clip(0, count - 1) if mode == lax.GatherScatterMode.CLIP else keys
    keys = jnp.where((keys >= 0) & (keys < count), keys, count).astype(INT32)
    sizes = (keys[:, None] == jnp.arange(count, dtype=INT32)[None]).sum(0, dtype=INT32)
    rows = take_rows(rows, jnp.argsort(keys))
    # A kernel reads whole vectors.
    ones = conform(jnp.ones_like(rows, shape=(len(rows), 8)), jax.typeof(rows))
    sums = lax.ragged_dot_general(
        ones, rows, varying_over(sizes, varying_axes([jax.typeof(rows)])), _SUMS_ROWS
    )
    return [start + sums[:, 0]]


def _replacement(eqn: JaxprEqn, route: Route, expects_gradient: bool) -> Replacement:
    copy, total = (functools.partial(f, route.copies, route.is_repeated) for f in (_copy, _total))
    is_gather = eqn.primitive is lax.gather_p
    source = eqn.invars[0 if is_gather else 2]

    def function(values: Values) -> list[jax.Array]:
        orders = route.permutation.array(values), route.permutation.inverse.array(values)
        directions = (copy, total) if is_gather else (total, copy)
        arrays, aval = [read(source, values)], aval_of(eqn.outvars[0])
        if is_gather and not expects_gradient:
            # Later passes look for a plain gather.
            return [conform(copy(orders, arrays)[0], aval)]
        like = conform(jnp.zeros_like(arrays[0], shape=aval.shape), aval)
        (result,) = linear_map(*directions, orders, arrays, [like])
        adds = eqn.primitive is lax.scatter_add_p
        return [lax.add(read(eqn.invars[0], values), result) if adds else result]

    atoms = [eqn.invars[0], source, route.permutation.root]
    return Replacement.on_values(eqn, function, atoms, eqn.outvars)


def _copy(copies: int, is_repeated: bool, orders: Any, arrays: Sequence[Any]) -> list[jax.Array]:
    """Gives each row its token."""
    (order, _), (tokens,) = orders, arrays
    owners = order // copies if is_repeated else order % len(tokens)
    return [take_rows(tokens, owners)]


def _total(copies: int, is_repeated: bool, orders: Any, arrays: Sequence[Any]) -> list[jax.Array]:
    """Sums each token's rows."""
    (_, inverse), (rows,) = orders, arrays
    # XLA merges gathers that share their indices, and would keep the rows of each until the last.
    inverse = lax.optimization_barrier(inverse)
    places = inverse.reshape(-1, copies) if is_repeated else inverse.reshape(copies, -1).T
    return [take_rows(rows, places).astype(computed_as(rows.dtype)).sum(1).astype(rows.dtype)]
