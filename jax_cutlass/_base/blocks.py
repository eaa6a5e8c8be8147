"""Arrays that hold one number for each block of another, as scales do."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import CPP_NAMES, FLOAT32, DType
from jax_cutlass._base.placement import with_sharding_of

# A block's length along an axis that it spans, however long that is.
WHOLE = 0


def block_counts(shape: Sequence[Any], block: Sequence[int]) -> tuple[Any, ...]:
    """The last block of an axis may be partial."""
    pairs = zip(shape, block, strict=True)
    return tuple(1 if length == WHOLE else (size + length - 1) // length for size, length in pairs)


def refined(
    array: jax.Array, shape: Sequence[Any], block: Sequence[int], finer: Sequence[int]
) -> jax.Array:
    """Repeats its numbers, for blocks of an array of `shape` that divide the present ones."""
    counts = block_counts(shape, finer)
    for axis, (length, wanted) in enumerate(zip(block, finer, strict=True)):
        if wanted not in (length, WHOLE):
            repeats = counts[axis] if length == WHOLE else length // wanted
            before, count, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
            array = jnp.broadcast_to(
                lax.expand_dims(array, [axis + 1]), (*before, count, repeats, *after)
            ).reshape(*before, count * repeats, *after)
    return array if array.shape == counts else lax.slice(array, [0] * array.ndim, counts)


def in_kernel_dtype(array: jax.Array) -> jax.Array:
    """In float32, unless a main loop can read its dtype."""
    is_known = array.dtype in CPP_NAMES and array.dtype.itemsize <= 4
    return array if is_known else array.astype(FLOAT32)


def dequantize(
    block: Sequence[int], dtype: DType, values: jax.Array, *scales: jax.Array
) -> jax.Array:
    """`(values - zero_point) * scale` in float32. `scales` is the scale, then any zero point."""

    def spread(array: jax.Array) -> jax.Array:
        return refined(array.astype(jnp.float32), values.shape, block, [1] * values.ndim)

    def dequantized(values: jax.Array, scale: jax.Array, *zero_point: jax.Array) -> jax.Array:
        centred = values.astype(jnp.float32)
        centred = functools.reduce(jnp.subtract, map(spread, zero_point), centred)
        return (centred * spread(scale)).astype(dtype)

    return with_sharding_of(values, dequantized)(values, *scales)
