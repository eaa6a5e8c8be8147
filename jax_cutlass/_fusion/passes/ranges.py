"""Cuts ranges out of an axis, and puts them back together, where the ranges may repeat.

An axis of `H * 3 * K` that holds q, k and v for one head after another has H repeats of three
ranges. Each part then has `H * K` along it.
"""

from collections.abc import Sequence

import jax
from jax import lax


def cut_range(array: jax.Array, axis: int, repeats: int, start: int, size: int) -> jax.Array:
    """`start` and `size` count within one repeat."""
    if repeats == 1:
        return lax.slice_in_dim(array, start, start + size, axis=axis)
    part = cut_range(_divided(array, axis, repeats), axis + 1, 1, start, size)
    return lax.collapse(part, axis, axis + 2)


def join_ranges(parts: Sequence[jax.Array], axis: int, repeats: int) -> jax.Array:
    if repeats == 1:
        return lax.concatenate(parts, axis)
    whole = lax.concatenate([_divided(part, axis, repeats) for part in parts], axis + 1)
    return lax.collapse(whole, axis, axis + 2)


def _divided(array: jax.Array, axis: int, repeats: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], repeats, -1, *array.shape[axis + 1 :])
