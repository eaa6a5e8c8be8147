"""Follows a product's elements through reshapes, slices and pads, by giving those axes new labels.

In `logits[:, :-1].reshape(-1, v)`, the slice turns the label t into a window w, and the reshape
regroups b and w as one label. A kernel still computes the whole product, with its own labels. Only
the small arrays around it are converted to those labels, or from them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Axes, Labels, spread, unspread
from jax_cutlass._epilogue.errors import UnfusableError

CHANGES = frozenset(["reshape", "slice", "pad"])


@dataclass(frozen=True)
class Step:
    """Regroups the labels `old` as `new`. With a start, the new one is a window into the old."""

    old: Labels
    new: Labels
    start: int | None = None


class Frames:
    """Its methods raise UnfusableError."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        """`sizes` has those of the product's labels, and of the summed ones."""
        self.sizes = dict(sizes)
        self._steps: list[Step] = []

    def forward(self, eqn: JaxprEqn, axes: Axes) -> Axes:
        """The labels of a reshape's, slice's or pad's output, given those of its input."""
        return self._across(eqn, axes, aval_of(eqn.outvars[0]).shape)

    def backward(self, eqn: JaxprEqn, axes: Axes) -> Axes:
        return self._across(eqn, axes, aval_of(eqn.invars[0]).shape)

    def _across(self, eqn: JaxprEqn, axes: Axes, shape: Sequence[int]) -> Axes:
        params = eqn.params
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise UnfusableError
        if eqn.primitive.name == "reshape" and not params["dimensions"]:
            return self._reshaped(axes, shape)
        if eqn.primitive.name == "slice" and set(params["strides"] or [1]) == {1}:
            starts = params["start_indices"]
        elif eqn.primitive.name == "pad" and all(
            low >= 0 and high >= 0 and not between
            for low, high, between in params["padding_config"]
        ):
            starts = [low for low, _, _ in params["padding_config"]]
        else:
            raise UnfusableError
        return tuple(map(self._resized, axes, starts, shape))

    def _resized(self, label: int | None, start: int, size: int) -> int | None:
        """A window into a label, or the label that it is a window into."""
        before = 1 if label is None else self.sizes[label]
        if size == before:
            return label
        if 1 in (size, before) or label is None:
            raise UnfusableError
        if size < before:
            return self._step((label,), [size], int(start))[0]
        for step in self._steps:
            if (step.new, step.start) == ((label,), start) and self.sizes[step.old[0]] == size:
                return step.old[0]
        raise UnfusableError

    def _reshaped(self, axes: Axes, shape: Sequence[int]) -> Axes:
        pending = [size for size in shape if size != 1]
        labels: list[int] = []
        old: Labels = ()
        sizes: list[int] = []
        for label in (label for label in axes if label is not None):
            old += (label,)
            count = math.prod(self.sizes[own] for own in old)
            while math.prod(sizes) < count:
                sizes.append(pending.pop(0))
            if math.prod(sizes) == count:
                labels += old if len(old) == len(sizes) == 1 else self._regrouped(old, sizes)
                old, sizes = (), []
        return tuple(None if size == 1 else labels.pop(0) for size in shape)

    def _regrouped(self, old: Labels, sizes: list[int]) -> Labels:
        for step in self._steps:
            if step.new == old and [self.sizes[label] for label in step.old] == sizes:
                return step.old
        return self._step(old, sizes, None)

    def _step(self, old: Labels, sizes: list[int], start: int | None) -> Labels:
        for step in self._steps:
            if (step.old, step.start, [self.sizes[i] for i in step.new]) == (old, start, sizes):
                return step.new
        new = tuple(range(max(self.sizes) + 1, max(self.sizes) + 1 + len(sizes)))
        self.sizes.update(zip(new, sizes, strict=True))
        self._steps.append(Step(old, new, start))
        return new

    def steps_to(self, labels: Collection[int]) -> list[Step]:
        """Those that lead from the product's labels to these, in order."""
        wanted, steps = set(labels), []
        for step in reversed(self._steps):
            if not wanted.isdisjoint(step.new):
                wanted.update(step.old)
                steps.append(step)
        return steps[::-1]

    def own_labels(self, labels: Labels) -> Labels:
        """The product's labels that these come from."""
        for step in reversed(self.steps_to(labels)):
            labels = (*(label for label in labels if label not in step.new), *step.old)
        return labels

    def outermost(self, label: int) -> int:
        """The product's label whose blocks are this one's: b for the b * t of a reshape."""
        for step in reversed(self._steps):
            if label in step.new[1:]:
                raise UnfusableError
            label = step.old[0] if label == step.new[0] else label
        return label

    def to_product(self, array: jax.Array, labels: Labels) -> jax.Array:
        """Gives an array the labels `own_labels(labels)`.

        Beyond a window it repeats its edge, as a zero there could make a gradient NaN.
        """
        for step in reversed(self.steps_to(labels)):
            others = tuple(label for label in labels if label not in step.new)
            array = spread(array, labels, others + step.new)
            array, labels = (
                jnp.broadcast_to(array, self._shape(others + step.new)),
                others + step.old,
            )
            if step.start is None:
                array = array.reshape(self._shape(labels))
            else:
                after = self.sizes[step.old[0]] - step.start - array.shape[-1]
                array = jnp.pad(array, [(0, 0)] * len(others) + [(step.start, after)], "edge")
        return array

    def from_product(self, array: jax.Array, labels: Labels) -> jax.Array:
        """Undoes `to_product`, for labels that have all or none of what a regrouping made."""
        own = self.own_labels(labels)
        for step in self.steps_to(labels):
            others = tuple(label for label in own if label not in step.old)
            array, own = unspread(array, own, others + step.old), others + step.new
            if step.start is None:
                array = array.reshape(self._shape(own))
            else:
                array = lax.slice_in_dim(array, step.start, step.start + self.sizes[own[-1]], 1, -1)
        return unspread(array, own, labels)

    def _shape(self, labels: Labels) -> list[Any]:
        return [self.sizes[label] for label in labels]
