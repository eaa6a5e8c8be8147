"""Arrays that hold one number for each block of another, as scales do."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._base.dtypes import CPP_NAMES, E4M3, E8M0, FLOAT32, NIBBLES, DType
from jax_cutlass._base.placement import with_sharding_of

# A block's length along an axis that it spans, however long that is.
WHOLE = 0

# What a factor's one array after its values and scales is, if it has one.
Extra = Literal["zero_point", "codebook", "tensor_scale"]
CODEBOOK_ENTRIES = 16
LEAST_NORMAL = np.finfo(np.float32).tiny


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


def keeps_tensor_scale(values: DType, scale: DType) -> bool:
    """Whether a kernel applies a tensor scale itself. Any other is multiplied into the scales.

    Such a value times its scale is exact in either 16-bit format, so the tensor scale can wait.
    """
    return values in NIBBLES and scale == E4M3


def dequantize(
    block: Sequence[int], dtype: DType, extra: Extra | None, *arrays: jax.Array
) -> jax.Array:
    """`(codebook[values] or values - zero_point) * scale * tensor_scale`, in float32.

    The arrays are the values, the scale and any `extra`. A tensor scale broadcasts against the
    values. So does a codebook, but for one more axis, which holds its entries.
    """
    shape = arrays[0].shape

    def spread(array: jax.Array) -> jax.Array:
        return refined(array, shape, block, [1] * len(shape))

    def dequantized(values: jax.Array, scale: jax.Array, *rest: jax.Array) -> jax.Array:
        wide = [array.astype(FLOAT32) for array in rest]
        result = _looked_up(wide[0], values) if extra == "codebook" else values.astype(FLOAT32)
        if extra == "zero_point":
            result -= spread(wide[0])
        for factor in _normal_factors(scale):
            result *= spread(factor)
        return (result * wide[0] if extra == "tensor_scale" else result).astype(dtype)

    return with_sharding_of(arrays[0], dequantized)(*arrays)


def _looked_up(codebook: jax.Array, values: jax.Array) -> jax.Array:
    batch = tuple(axis for axis in range(values.ndim) if codebook.shape[axis] != 1)
    codebook = lax.squeeze(codebook, [axis for axis in range(values.ndim) if axis not in batch])
    last = len(batch)
    numbers = lax.GatherDimensionNumbers((), (last,), (last,), tuple(range(last)), batch)
    indices = lax.expand_dims(values.astype(jnp.int32), [values.ndim])
    return lax.gather(codebook, indices, numbers, (1,) * codebook.ndim, mode="promise_in_bounds")


def _normal_factors(scale: jax.Array) -> list[jax.Array]:
    """Returns float32 arrays whose product is the scale.

    The least e8m0 is 2^-127, which a CPU takes for zero although 6 times it is a normal number.
    """
    wide = scale.astype(FLOAT32)
    if scale.dtype != E8M0:
        return [wide]
    is_least = wide < LEAST_NORMAL
    half, one, least = (lax.full_like(wide, number) for number in (0.5, 1, LEAST_NORMAL))
    return [lax.select(is_least, half, one), lax.select(is_least, least, wide)]
