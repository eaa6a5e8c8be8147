"""Routes a few tokens by comparing and counting, which XLA fuses. A sort or a scatter is a launch.

    order = argsort(keys)              ->    ranks[i] = (keys < keys[i]).sum(), with ties in order
    inverse = argsort(order)           ->    ranks
    zeros(groups).at[keys].add(1)      ->    (keys == arange(groups)[:, None]).sum(1)

All of it is integers, so no value changes. When decoding, these launches are a third of a layer.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of, is_ordinary
from jax_cutlass._base.placement import conform, varying_axes
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.analysis.routes import moves_whole_rows, permutation_of
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p

# The work grows with the square of this.
_MOST_KEYS = 256
_MOST_GROUPS = 1024
# XLA fuses a few additions into their consumer, but gives a reduction a kernel of its own.
_MOST_ADDITIONS = 16


def count_routes(body: Body) -> Body:
    if not any(eqn.primitive is gemm_p and eqn.params["spec"].ragged for eqn in body.equations):
        return body
    producers, readers, found = Producers(body.equations), body.count_readers(), []
    for eqn in body.equations:
        if eqn.primitive not in (lax.sort_p, lax.scatter_add_p) or not _is_small(eqn):
            continue
        if eqn.primitive is lax.sort_p:
            if len(eqn.outvars) == 2 and not readers[eqn.outvars[0]]:
                found.append(_sorting(producers, eqn))
        elif moves_whole_rows(eqn) and aval_of(eqn.invars[1]).shape[1:] == (1,):
            found.append(
                Replacement(eqn, functools.partial(_counted, eqn), eqn.invars, eqn.outvars)
            )
    return splice(body, list(filter(None, found)))


def _is_small(eqn: JaxprEqn) -> bool:
    """Whether an equation makes a short vector of integers from a few."""
    keys, result = aval_of(eqn.invars[-1]), aval_of(eqn.outvars[0])
    if result.ndim != 1 or not all(isinstance(aval.size, int) for aval in (keys, result)):
        return False
    is_short = 0 < keys.size <= _MOST_KEYS and 0 < result.size <= _MOST_GROUPS
    is_local = is_ordinary(eqn) and has_one_device(eqn.outvars)
    return is_short and result.dtype.kind in "iu" and is_local


def _sorting(producers: Producers, sort: JaxprEqn) -> Replacement | None:
    if (permutation := permutation_of(producers, var := sort.outvars[1])) is None:
        return None
    first = producers.definitions[permutation.root]
    if len(first.outvars) != 2 or first.outvars[1] is not permutation.root or not _is_small(first):
        return None
    if varying_axes([aval_of(first.invars[0])]) > varying_axes([aval_of(var)]):
        # JAX types an `argsort` as the same on every device, and a count cannot have that type.
        return None
    if not first.params["is_stable"] and first.params["num_keys"] == 1:
        # Other readers must agree with whatever order XLA gives to ties.
        return None

    def function(keys: jax.Array) -> list[jax.Array]:
        places = jnp.arange(len(keys), dtype=aval_of(var).dtype)
        own, others = keys[:, None], keys[None]
        is_before = (others < own) | ((others == own) & (places[None] < places[:, None]))
        result = _row_sums(is_before.astype(places.dtype))
        if not permutation.is_inverse:
            result = _row_sums(jnp.where(result[None] == places[:, None], places[None], 0))
        return [conform(result, aval_of(var))]

    return Replacement(sort, function, first.invars[:1], [var])


def _counted(
    scatter: JaxprEqn, start: jax.Array, indices: jax.Array, updates: jax.Array
) -> list[jax.Array]:
    keys = (indices.astype(jnp.int16) if indices.dtype.itemsize == 1 else indices).T
    if scatter.params["mode"] == lax.GatherScatterMode.CLIP:
        keys = keys.clip(0, len(start) - 1)
    is_own = keys == jnp.arange(len(start), dtype=keys.dtype)[:, None]
    counts = _row_sums(jnp.where(is_own, updates[None], 0))
    return [conform(start + counts, aval_of(scatter.outvars[0]))]


def _row_sums(matrix: jax.Array) -> jax.Array:
    if matrix.shape[1] > _MOST_ADDITIONS:
        return matrix.sum(1, dtype=matrix.dtype)
    return functools.reduce(lax.add, jnp.unstack(matrix, axis=1))
