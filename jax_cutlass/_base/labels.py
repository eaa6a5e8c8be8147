"""A label is a number that names an axis, as a letter does in einsum.

In `ab,bc->ac`, say, A has the labels (0, 1), B has (1, 2) and the product has (0, 2).
"""

import functools
from typing import Any

import jax
from jax import lax

# A label for each axis of an array.
Labels = tuple[int, ...]
# The same, with None for each axis of size 1.
Axes = tuple[int | None, ...]


def labels_of(axes: Axes) -> Labels:
    return tuple([label for label in axes if label is not None])


def is_in_order(labels: Labels, order: Labels) -> bool:
    """Whether they agree, but for the labels of size 1 that `order` lacks."""
    return tuple(label for label in labels if label in order) == order


@functools.lru_cache(maxsize=1024)
def own_axes(shape: tuple[Any, ...]) -> Axes:
    """Labels each axis with its position: the shape (4, 1, 8) gives (0, None, 2)."""
    return tuple(None if size == 1 else axis for axis, size in enumerate(shape))


def drop_unit_axes(array: Any, axes: Axes) -> Any:
    return lax.squeeze(array, [i for i, label in enumerate(axes) if label is None])


def add_unit_axes(array: Any, axes: Axes) -> Any:
    return lax.expand_dims(array, [i for i, label in enumerate(axes) if label is None])


def spread(array: Any, labels: Labels, space: Labels) -> jax.Array:
    """Transposes and adds axes of size 1, so that it broadcasts against the labels `space`.

    With the labels (2, 0) and the space (0, 1, 2), an array of shape [c, a] becomes [a, 1, c].
    """
    array = lax.transpose(array, [labels.index(label) for label in space if label in labels])
    return lax.expand_dims(array, [i for i, label in enumerate(space) if label not in labels])


def unspread(array: jax.Array, space: Labels, labels: Labels) -> jax.Array:
    """Undoes `spread`: drops the axes that `labels` lacks, and puts the rest in its order."""
    array = lax.squeeze(array, [i for i, label in enumerate(space) if label not in labels])
    kept = [label for label in space if label in labels]
    return lax.transpose(array, [kept.index(label) for label in labels])


def with_axes(array: Any, axes: Axes, wanted: Axes) -> jax.Array:
    """Moves an array's axes into another order, with other axes of size 1."""
    array = drop_unit_axes(array, axes)
    return add_unit_axes(unspread(array, labels_of(axes), labels_of(wanted)), wanted)
