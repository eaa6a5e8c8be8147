"""Builds a layer's `QuantizedArray` from the parts that several methods store alike."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._base.dtypes import E2M1, E8M0, UINT8, DType, bits, from_bytes
from jax_cutlass._checkpoints.folder import FLOATS
from jax_cutlass._quantized import QuantizedArray
from jax_cutlass._stored_array import with_order

# What a method's reader yields: each weight under the name that it has in the unquantised model.
Layers = Iterator[tuple[str, QuantizedArray]]

FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
# A byte that is a scale is an exponent.
SCALES = (*FLOATS, "float8_e4m3fn", "float8_e8m0fnu", "uint8")


def layer_of(name: str, values: Any, scale: np.ndarray, *rest: Any, **more: Any) -> QuantizedArray:
    """Takes what `QuantizedArray` does, and names the layer in any error."""
    scale = scale.view(E8M0) if scale.dtype == UINT8 else scale
    try:
        return QuantizedArray(values, scale, *rest, **more)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The tensors of {name} do not fit together: {error}") from None


def in_groups(
    name: str,
    values: jax.Array,
    scale: np.ndarray,
    zero_point: Any,
    block: tuple[int, int],
    groups: np.ndarray | None,
) -> QuantizedArray:
    """Returns `[N, K]` from arrays that are `[K, N]`. `groups` may give each row's group."""
    if groups is not None and (np.sort(groups) != np.arange(len(groups)) // block[0]).any():
        raise ValueError(f"The g_idx of {name} does not make groups of {block[0]} inputs.")
    if groups is None or (np.diff(groups) >= 0).all():
        return layer_of(name, values, scale, block, zero_point).mT
    # The packed words are freed only once they have been unpacked.
    values.block_until_ready()
    order = jnp.asarray(np.argsort(groups, kind="stable").astype(np.int32))
    return with_order(layer_of(name, _rows(values, order), scale, block, zero_point), order).mT


@jax.jit
def _rows(values: jax.Array, order: jax.Array) -> jax.Array:
    return values.astype(jnp.int16)[order].astype(values.dtype)


@functools.partial(jax.jit, static_argnames=("dtype", "axis", "size", "places", "transposes"))
def unpack(
    words: Any,
    dtype: DType,
    axis: int,
    size: int,
    places: Sequence[int] | None = None,
    transposes: bool = False,
) -> jax.Array:
    """Returns the first `size` integers along an axis of a matrix, of which each word has several.

    The lowest bits come first, unless `places` says where each lies. Signed integers are stored
    with half of their range added.
    """
    width = bits(dtype)
    order = np.array(places or range(8 * words.dtype.itemsize // width), words.dtype)
    shifts = np.expand_dims(width * order, (0, 2 - axis))
    codes = (jnp.expand_dims(words, axis + 1) >> shifts).astype(jnp.int16) & (2**width - 1)
    codes = lax.slice_in_dim(lax.collapse(codes, axis, axis + 2), 0, size, axis=axis)
    values = (codes + int(jnp.iinfo(dtype).min)).astype(dtype)
    return values.T if transposes else values


@jax.jit
def as_float4(packed: Any) -> jax.Array:
    """Each byte along the last axis holds two values, the first in its low bits."""
    return from_bytes(packed, E2M1)
