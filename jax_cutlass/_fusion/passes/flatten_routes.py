"""Gives a route one axis of indices, which is the form that the other passes follow.

y[inverse.reshape(n, k)]    ->    y[inverse].reshape(n, k, -1)
"""

import functools

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of, is_ordinary
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.analysis.routes import follows_permutation
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice


def flatten_routes(body: Body) -> Body:
    found = list(filter(_has_blocks_of_rows, body.equations if body.policy.is_tuned else ()))
    if not found:
        return body
    producers = Producers(body.equations)
    found = [eqn for eqn in found if follows_permutation(producers, eqn.invars[1])]
    return splice(
        body, [Replacement(x, functools.partial(_flat, x), x.invars, x.outvars) for x in found]
    )


def _has_blocks_of_rows(eqn: JaxprEqn) -> bool:
    """Whether it gathers or adds whole rows of a matrix, with several axes of indices."""
    if eqn.primitive not in (lax.gather_p, lax.scatter_add_p) or not is_ordinary(eqn):
        return False
    matrix, indices = (aval_of(atom).shape for atom in eqn.invars[:2])
    rows = aval_of(eqn.outvars[0] if eqn.primitive is lax.gather_p else eqn.invars[2]).shape
    if not all(isinstance(size, int) and size > 0 for size in (*matrix, *indices)):
        return False
    is_whole = tuple(eqn.params["dimension_numbers"]) == ((len(indices) - 1,), (0,), (0,), (), ())
    is_whole = is_whole and len(matrix) == 2 and rows == (*indices[:-1], matrix[1])
    return is_whole and len(indices) > 2 and has_one_device([*eqn.invars, *eqn.outvars])


def _flat(
    eqn: JaxprEqn, matrix: jax.Array, indices: jax.Array, *rows: jax.Array
) -> list[jax.Array]:
    numbers = type(eqn.params["dimension_numbers"])((1,), (0,), (0,))
    arrays = [array.reshape(-1, array.shape[-1]) for array in (indices, *rows)]
    result = eqn.primitive.bind(matrix, *arrays, **eqn.params | {"dimension_numbers": numbers})
    return [result.reshape(aval_of(eqn.outvars[0]).shape)]
