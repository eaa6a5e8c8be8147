"""Repeats the only row of a grouped product, as when one token goes to one expert.

    ragged_dot(x, w, sizes)    ->    ragged_dot(broadcast_to(x, (2, k)), w, sizes)[:1]

An axis of size 1 has no label for groups to divide, and XLA would read every expert's weights.
"""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of, is_ordinary
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_ragged


def repeat_lone_rows(body: Body) -> Body:
    found = filter(_has_one_row, body.equations if body.policy.is_tuned else ())
    return splice(
        body, [Replacement(x, functools.partial(_repeated, x), x.invars, x.outvars) for x in found]
    )


def _has_one_row(eqn: JaxprEqn) -> bool:
    if not (is_ragged(eqn) and is_ordinary(eqn) and has_one_device([*eqn.invars, *eqn.outvars])):
        return False
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    rows, _, sizes = map(aval_of, eqn.invars)
    divides_rows = (*numbers.lhs_ragged_dimensions, *summed, *batch) == (0, 1) and rows.ndim == 2
    has_axes = any(aval.sharding.mesh.explicit_axes for aval in (rows, aval_of(eqn.outvars[0])))
    return divides_rows and rows.shape[0] == 1 and sizes.size != 1 and not has_axes


def _repeated(eqn: JaxprEqn, row: jax.Array, *others: jax.Array) -> list[jax.Array]:
    rows = jnp.broadcast_to(row, (2, row.shape[1]))
    return [eqn.primitive.bind(rows, *others, **eqn.params)[:1]]
