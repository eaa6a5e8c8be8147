"""Lengthens the K of a term so that it may share an accumulator, whatever its factors hold.

A joined term takes its scale on a factor. In a gate, its activations also meet zeros in the other
half's weights. Both are harmless for ordinary numbers. The blocks of K that are added here multiply
to zero for those, and make up the difference for huge, tiny and infinite ones.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._primitive.linear_map import linear_map

# Scalars, each with the exponent 1 or -1.
Scales = Sequence[tuple[Any, int]]


def scaled_blocks(
    plain: jax.Array, scaled: jax.Array, scales: Scales
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    """Returns two blocks of each factor, whose products add up to the scaled product.

        s * (a @ b)    ->    a @ (s * b_inside) + clip(s * a) @ b_outside

    `s * (a @ b) = a @ (s * b)` needs `s * b` to stay in range. `b_outside` has the elements for
    which it does not, and zeros elsewhere. Clipping keeps `s * a` from making NaN of those zeros.
    It changes no finite result: if `s * a` and `s * b` both overflow, then so does `s * a * b`.
    """
    values, exponents = zip(*scales, strict=True)
    # Only a transposition needs to be told that these are linear, for numbers in range.
    first, second = (
        linear_map(
            functools.partial(forward, exponents),
            functools.partial(backward, exponents),
            values,
            [factor],
            [factor, factor],
        )
        for factor, forward, backward in [
            (plain, _with_clipped, _with_clipped_transposed),
            (scaled, _divided, _divided_transposed),
        ]
    )
    return first, second


def _times(x: Any, values: Sequence[Any], exponents: Sequence[int]) -> jax.Array:
    wide = lax.convert_element_type(x, FLOAT32)
    for value, exponent in zip(values, exponents, strict=True):
        scale = lax.convert_element_type(value, FLOAT32)
        wide = wide * scale if exponent > 0 else wide / scale
    return wide


def _largest(dtype: Any) -> float:
    """Returns the greatest power of two, which also stays finite when it is rounded to TF32."""
    return 2.0 ** (jnp.finfo(dtype).maxexp - 1)


def _with_clipped(exponents: Sequence[int], values: Any, factors: Sequence[Any]) -> list[jax.Array]:
    (x,) = factors
    wide, largest = _times(x, values, exponents), _largest(x.dtype)
    return [x, jnp.where(abs(wide) > largest, jnp.sign(wide) * largest, wide).astype(x.dtype)]


def _with_clipped_transposed(
    exponents: Sequence[int], values: Any, cotangents: Sequence[Any]
) -> list[jax.Array]:
    first, second = cotangents
    return [first + _times(second, values, exponents).astype(first.dtype)]


def _divided(exponents: Sequence[int], values: Any, factors: Sequence[Any]) -> list[jax.Array]:
    (x,) = factors
    wide = _times(x, values, exponents)
    is_outside = (abs(wide) > _largest(x.dtype)) | (abs(wide) < float(jnp.finfo(x.dtype).tiny))
    # An infinity or a NaN that is there already must reach the result.
    is_outside &= jnp.isfinite(x) & (x != 0) & jnp.isfinite(_times(1, values, exponents))
    return [jnp.where(is_outside, 0, wide).astype(x.dtype), jnp.where(is_outside, x, 0)]


def _divided_transposed(
    exponents: Sequence[int], values: Any, cotangents: Sequence[Any]
) -> list[jax.Array]:
    return [_times(cotangents[0], values, exponents).astype(cotangents[0].dtype)]


def without_infinities(activations: jax.Array) -> jax.Array:
    """Zeroes infinities, so that `a @ 0 = 0`. A NaN stays, as the gate's product is NaN anyway."""
    return jnp.where(jnp.isinf(activations), 0, activations)


def sign_blocks(
    activations: jax.Array, weights: jax.Array, scales: Scales
) -> tuple[jax.Array, jax.Array]:
    """Returns finite factors whose product overflows, with the same sign, where an infinity was.

    In float16 it is 2^30, which becomes infinite when it is rounded.
    """
    a, b = lax.stop_gradient((activations, weights))
    sign = _times(1, *zip(*scales, strict=True)) if scales else 1.0
    of_scale = jnp.sign(lax.stop_gradient(sign)).astype(b.dtype)
    largest = _largest(a.dtype)
    return jnp.where(jnp.isinf(a), jnp.sign(a) * largest, 0), jnp.sign(b) * of_scale * largest
