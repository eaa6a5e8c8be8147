"""Finds the top k of a long row, such as a vocabulary's logits, without sorting all of it.

    top_k(z, k)    ->    blocks = top_k(z.reshape(-1, 16).max(1), k); top_k(z[blocks], k)

Ties go to the lower index, among blocks as among elements. So an element outside the chosen blocks
comes after the maximum of each of them, and is not among the first k. Floats are compared as
integers in the total order that `top_k` uses, which gives each NaN and each zero its place.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, HALVES, bits
from jax_cutlass._base.jaxprs import aval_of, is_ordinary
from jax_cutlass._base.placement import conform, with_sharding_of
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice

_BLOCK = 16
# XLA sorts a row of this length in one kernel, in shared memory.
_LONGEST_SORT = 1024
# A shorter row is sorted in about the time of the kernels that would replace its sort.
_SHORTEST_ROW = 16384
# Up to this k, XLA has a kernel for bfloat16 and float32 that does not sort.
_MOST_SELECTED_BY_XLA = 16


def shorten_top_k(body: Body) -> Body:
    found = filter(_sorts_long_rows, body.equations if body.policy.is_tuned else ())
    return splice(
        body, [Replacement(x, functools.partial(_top_k, x), x.invars, x.outvars) for x in found]
    )


def _sorts_long_rows(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not lax.top_k_p or not (is_ordinary(eqn) and has_one_device(eqn.invars)):
        return False
    rows, k = aval_of(eqn.invars[0]), eqn.params["k"]
    if not all(isinstance(size, int) and size > 0 for size in (*rows.shape, k)):
        return False
    is_sorted = k > _MOST_SELECTED_BY_XLA or rows.dtype not in (BFLOAT16, FLOAT32)
    # It also has one for any k, if ties may come in any order.
    is_sorted = is_sorted and eqn.params.get("is_stable", True)
    is_long = rows.shape[eqn.params["axis"]] >= _SHORTEST_ROW and k * _BLOCK <= _LONGEST_SORT
    return is_sorted and is_long and rows.dtype in (*HALVES, FLOAT32)


def _top_k(eqn: JaxprEqn, array: jax.Array) -> list[jax.Array]:
    def select(array: jax.Array) -> list[jax.Array]:
        rows = jnp.moveaxis(array, eqn.params["axis"], -1)
        indices = _least(_descending_keys(rows), eqn.params["k"])
        values = jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
        return [jnp.moveaxis(result, -1, eqn.params["axis"]) for result in (values, indices)]

    # XLA could otherwise compute the array once for each reader, and round it differently.
    results = with_sharding_of(array, select)(lax.optimization_barrier(array))
    return list(map(conform, results, map(aval_of, eqn.outvars)))


def _descending_keys(floats: jax.Array) -> jax.Array:
    """Returns integers that fall as the floats rise, from -NaN through -0 and 0 to NaN."""
    codes = lax.bitcast_convert_type(floats, f"int{bits(floats.dtype)}")
    return ~jnp.where(codes < 0, codes ^ jnp.iinfo(codes.dtype).max, codes)


def _least(keys: jax.Array, k: int) -> jax.Array:
    """Returns the indices of each row's k least keys, in order. Ties go to the lower index."""
    *batch, length = keys.shape
    if length <= _LONGEST_SORT:
        indices = lax.broadcasted_iota("int32", keys.shape, len(batch))
    else:
        # The padding loses every tie, as it comes last.
        padding = [(0, 0)] * len(batch) + [(0, -length % _BLOCK)]
        padded = jnp.pad(keys, padding, constant_values=jnp.iinfo(keys.dtype).max)
        blocks = padded.reshape(*batch, -1, _BLOCK)
        chosen = _least(blocks.min(-1), k)[..., None]
        keys = jnp.take_along_axis(blocks, chosen, -2, mode="promise_in_bounds")
        indices = chosen * _BLOCK + lax.broadcasted_iota("int32", keys.shape, keys.ndim - 1)
    pairs = keys.reshape(*batch, -1), indices.reshape(*batch, -1)
    return lax.sort(pairs, is_stable=False, num_keys=2)[1][..., :k]
