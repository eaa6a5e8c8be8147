"""Writes each row's entry for its own label into the stored exponentials, in place."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._primitive.sharding.assignment import auto_size, under_auto_axes
from jax_cutlass._primitive.sharding.row_entries import set_entries, set_entries_p
from jax_cutlass._primitive.shortcut import by_shortcut
from jax_cutlass._primitive.softmax.cotangent import as_multiplied

# An entry is at most this many times its row's largest exponential. Beyond that, the rest of the
# row is too small to matter, and a smaller scale could underflow.
_GREATEST_RATIO = 2.0**30


def with_label_column(
    axis: int,
    matrix: jax.Array,
    *,
    scale: jax.Array,
    value: jax.Array,
    position: jax.Array,
    largest: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns a matrix and scales whose product is `scale * matrix`, but `value` at `position`.

    `matrix` is zero there. The entry's rounding goes into the scale, so the row's largest term is
    exact. Only the product of the two results has a meaning, and a derivative.
    """
    mesh = jax.typeof(matrix).sharding.mesh
    is_auto = auto_size(mesh) == mesh.size > 1 and not mesh.explicit_axes
    write = functools.partial(set_entries_p.bind if is_auto else set_entries, axis=axis)

    def placed(function: Callable[..., Any], *inputs: jax.Array) -> list[jax.Array]:
        avals = list(map(jax.typeof, inputs[:2]))
        shardings = tuple(aval.sharding for aval in avals)
        return list(under_auto_axes(function, inputs, shardings))

    matrix, scale = by_shortcut(
        _opaque(functools.partial(placed, functools.partial(_scaled, write))),
        lambda _, *inputs: placed(functools.partial(_unscaled, axis), *inputs[:-1]),
        *(matrix, scale, value, position, largest),
        linear=(1, 2),
    )
    return matrix, scale


def _opaque(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """Hides a function that divides by zero and indexes beyond the edge from `checkify`."""
    hidden = jax.custom_batching.custom_vmap(function)

    @hidden.def_vmap
    def mapped(size: int, is_mapped: list[bool], *inputs: jax.Array) -> Any:
        axes = tuple(0 if flag else None for flag in is_mapped)
        return _opaque(jax.vmap(function, axes))(*inputs), [True, True]

    return hidden


def _scaled(
    write: Callable[..., list[jax.Array]],
    matrix: jax.Array,
    scale: jax.Array,
    value: jax.Array,
    position: jax.Array,
    largest: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    limit = _GREATEST_RATIO * largest
    entry = jnp.where(value == 0, 0, jnp.clip(value / scale, -limit, limit))
    entry = as_multiplied(entry, matrix.dtype)
    is_normal = ~(abs(entry) < float(jnp.finfo(matrix.dtype).tiny))
    return write(matrix, position, entry)[0], jnp.where(is_normal, value / entry, scale)


def _unscaled(
    axis: int, matrix: jax.Array, scale: jax.Array, value: jax.Array, position: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Multiplies the scales in, as a scale of 0 would hide the entry's tangent in a derivative."""
    scaled = (matrix.astype(scale.dtype) * jnp.expand_dims(scale, axis)).astype(matrix.dtype)
    return set_entries(scaled, position, value, axis=axis)[0], jnp.ones_like(scale)
