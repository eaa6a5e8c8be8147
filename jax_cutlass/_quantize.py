"""`quantize`, which rounds an array to a `QuantizedArray`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._arguments import as_array, as_flags
from jax_cutlass._base.blocks import block_counts, refined
from jax_cutlass._base.dtypes import FLOAT32, SCALED, DType, is_float
from jax_cutlass._base.placement import with_sharding_of
from jax_cutlass._quantized import QuantizedArray
from jax_cutlass._stored_array import VALUE_NAMES, as_block, block_lengths, dtype_or_none


def quantize(
    x: ArrayLike, dtype: DTypeLike, block: tuple[int, int], *, symmetric: bool = True
) -> QuantizedArray:
    """Rounds each block of `x` to the nearest values of `dtype`, at a float32 scale that spans it.

        w = quantize(weights, "uint4", block=(128, 1), symmetric=False)

    A gradient reaches `x` only through the scales, so this is not for training its values.

    Args:
        x: `[..., R, C]`. A block that holds an infinity or a NaN becomes NaN.
        dtype: int8, uint8, int4, uint4, float8 or float4_e2m1fn.
        block: `(rows, columns)` of the values that share a scale.
        symmetric: Whether the greatest magnitude becomes 127, 7 or the largest float. Otherwise
            the integers span a block's range and zero, and there are zero points of `dtype`.
    """
    array, block, narrow = as_array("x", x), as_block(block), dtype_or_none(dtype)
    (symmetric,) = as_flags(symmetric=symmetric)
    if narrow is None or narrow not in SCALED:
        raise TypeError(f"dtype is {dtype!r}, but must be {VALUE_NAMES}.")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"x is {array.dtype}, but must be real.")
    if array.ndim < 2:
        raise ValueError(f"x has shape {array.shape}, but must have at least two axes.")
    if symmetric and jnp.issubdtype(narrow, jnp.unsignedinteger):
        signed = narrow.name.removeprefix("u")
        raise ValueError(f"{narrow} has no negative values. Pass symmetric=False, or use {signed}.")
    if not symmetric and is_float(narrow):
        raise ValueError(f"{narrow} takes no zero point. Leave symmetric=True.")

    def quantized(array: jax.Array) -> list[jax.Array]:
        return _quantized(
            array.astype(FLOAT32), narrow, block_lengths(array.shape, block), symmetric
        )

    values, scale, *zero_point = with_sharding_of(array, quantized)(array)
    return QuantizedArray(values, scale, block, *zero_point)


def _quantized(
    x: jax.Array, dtype: DType, block: Sequence[int], symmetric: bool
) -> list[jax.Array]:
    limits: Any = (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype)
    most = float(limits.max)
    least = -most if symmetric else float(limits.min)

    def spread(array: jax.Array) -> jax.Array:
        return refined(array, x.shape, block, [1] * x.ndim)

    def nearest(array: jax.Array) -> jax.Array:
        return (array if is_float(dtype) else jnp.round(array)).clip(least, most)

    # On the CPU, a maximum may lose a NaN.
    x = jnp.where(jnp.isnan(x), jnp.inf, x)
    if symmetric:
        scale = _greatest(abs(x), block) / most
    else:
        below = _greatest(-x, block)
        scale = _greatest(x, block) / (most - least) + below / (most - least)
    # A GPU flushes smaller numbers to zero.
    scale = jnp.maximum(scale, np.finfo(np.float32).tiny)
    steps = x / spread(scale)
    if symmetric:
        return [nearest(steps).astype(dtype), scale]
    zero_point = nearest(least + below / scale)
    values = nearest(jnp.round(steps) + spread(zero_point))
    return [values.astype(dtype), scale, zero_point.astype(dtype)]


def _greatest(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Returns the greatest element of each block, or zero if that is greater."""
    lengths = [own or size for own, size in zip(block, x.shape, strict=True)]
    counts = block_counts(x.shape, block)
    padding = [
        (0, n * own - size, 0) for n, own, size in zip(counts, lengths, x.shape, strict=True)
    ]
    shape = [size for pair in zip(counts, lengths, strict=True) for size in pair]
    return lax.pad(x, np.float32(0), padding).reshape(shape).max(range(1, 2 * x.ndim, 2), initial=0)
