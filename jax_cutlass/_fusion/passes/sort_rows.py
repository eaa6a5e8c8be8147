"""Moves the work between a token's experts and its sum into the order of the experts.

    repeat(x, k)[order]                                  ->    x[order // k]
    (shares * dy[:, None]).reshape(rows, -1)[order]      ->    shares[order] * dy[order // k]
    (dy[:, None] * y[inverse].reshape(n, k, -1)).sum(2)  ->    (dy[order // k] * y).sum(1)[inverse]

Every spelling of the sum over experts then has the same backward pass, in which kernels can gather
`dy` themselves.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of, is_ordinary
from jax_cutlass._base.placement import conform, varying_axes, varying_over
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.routes import Permutation, permuted, take_rows
from jax_cutlass._fusion.analysis.sorted_rows import (
    COLUMN,
    Roles,
    SortedRows,
    UnsortableError,
    is_gathered,
    roles_of,
)
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_ragged


def sort_rows(body: Body) -> Body:
    if not body.policy.is_tuned or not any(map(is_ragged, body.equations)):
        return body
    return splice(body, list(_replacements(body)))


def _replacements(body: Body) -> Iterator[Replacement]:
    producers, shapes = Producers(body.equations), set[tuple[int, int]]()
    for eqn in body.equations:
        if len(eqn.outvars) != 1 or not is_ordinary(eqn):
            continue
        try:
            if permuted(producers, eqn) and len(shape := aval_of(eqn.outvars[0]).shape) == 2:
                shapes.add((shape[0], shape[1]))
                new = _permuting(producers, eqn)
            elif shapes and (aval_of(eqn.outvars[0]).size, width := _summed(eqn)) in shapes:
                new = _summing(producers, eqn, width)
            else:
                continue
        except UnsortableError:
            continue
        if has_one_device([*new.inputs, *new.outputs]):
            yield new


def _summed(eqn: JaxprEqn) -> int:
    """Returns the length of the one axis that a sum or a dot sums over, or 0."""
    axes = ()
    if eqn.primitive is lax.reduce_sum_p:
        axes = eqn.params["axes"]
    elif eqn.primitive is lax.dot_general_p:
        axes = eqn.params["dimension_numbers"][0][0]
    return aval_of(eqn.invars[0]).shape[axes[0]] if len(axes) == 1 else 0


def _indices(order: Permutation, values: Values, result: Any) -> jax.Array:
    """JAX types an `argsort` as the same on every device, whatever its keys.

    A gradient would then be summed over the devices before each of them scatters it.
    """
    return varying_over(order.array(values), varying_axes([result]))


def _permuting(producers: Producers, eqn: JaxprEqn) -> Replacement:
    found, aval = permuted(producers, eqn), aval_of(eqn.outvars[0])
    assert found
    source, order = found
    search = SortedRows(producers, aval.shape[0], aval.shape[1], order)
    rows = search.of(source, (*roles_of(aval.shape[:1]), COLUMN))

    def function(values: Values) -> list[jax.Array]:
        sorted_rows = rows(values, _indices(order, values, aval))
        return [conform(jnp.broadcast_to(sorted_rows, aval.shape), aval)]

    return Replacement.on_values(eqn, function, search.atoms, eqn.outvars)


def _summing(producers: Producers, eqn: JaxprEqn, width: int) -> Replacement:
    aval = aval_of(eqn.outvars[0])
    search, roles = SortedRows(producers, aval.size, width), roles_of(aval.shape)
    if eqn.primitive is lax.dot_general_p:
        terms = search.terms_of(eqn, (*roles, COLUMN))
    else:
        (axis,) = eqn.params["axes"]
        with_column: Roles = (*roles[:axis], COLUMN, *roles[axis:])
        terms = search.of(eqn.invars[0], with_column)
    if (order := search.order) is None or not any(map(is_gathered, search.leaves)):
        raise UnsortableError

    def function(values: Values) -> list[jax.Array]:
        sums = lax.reduce_sum(terms(values, _indices(order, values, aval)), [1]).astype(aval.dtype)
        return [conform(take_rows(sums, order.inverse.array(values)).reshape(aval.shape), aval)]

    return Replacement.on_values(eqn, function, search.atoms, eqn.outvars)
