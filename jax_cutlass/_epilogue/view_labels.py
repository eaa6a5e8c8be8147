"""Gives labels to the axes of a product's views, such as `logits[:, :-1].reshape(-1, v)`.

There the first axis has a new label, which stands for all of b and a range of t. `Index` says which
elements a view holds. A kernel still computes the whole product, with the product's labels. Only
the arrays around the kernel are converted to those labels, or from them.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jax_cutlass._base.index import Digit, Index
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Axes, Labels, labels_of, spread, unspread
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._base.traits import traits_of


def is_view(eqn: JaxprEqn) -> bool:
    """Whether it reshapes, cuts or pads its first input."""
    return traits_of(eqn).cuts or eqn.primitive.name in ("reshape", "pad")


class Span(NamedTuple):
    """The part of one digit of the product's positions that a view holds.

    With p as the position along `labels`, flattened, the digit is `p // stride % length`. The view
    holds `size` of its values, from `start` on.
    """

    # One of the product's labels, or several neighbours whose boundaries the view ignores.
    labels: Labels
    stride: int
    length: int
    start: int
    size: int

    @property
    def is_partial(self) -> bool:
        return self.size != self.length


class ViewLabels:
    """The labels of one product and of its views. Equal axes of two views have the same label."""

    def __init__(self, product: Any, axes: Axes) -> None:
        """`product` is the product's type, and `axes` its labels."""
        self.space = labels_of(axes)
        self._sharding: NamedSharding = product.sharding
        self._mesh_axes = dict(zip(axes, product.sharding.spec, strict=False))
        self.sizes = {label: product.shape[axes.index(label)] for label in self.space}
        # For each label, from the outermost.
        self._spans: dict[int, tuple[Span, ...]] = {
            label: (Span((label,), 1, n, 0, n),) for label, n in self.sizes.items()
        }

    def through(self, eqn: JaxprEqn, axes: Axes, result: int) -> Axes | Refusal:
        """The labels of one of a view's results, given those of its input."""
        if eqn.primitive.name == "pad":
            return self._moved(eqn, axes, lambda index: index.through_pad(eqn))
        return self._moved(eqn, axes, lambda index: index.through(eqn, result))

    def back_through(self, eqn: JaxprEqn, axes: Axes) -> Axes | Refusal:
        """The labels of a view's input, given those of its result."""
        return self._moved(eqn, axes, lambda index: index.back_through(eqn))

    def _moved(
        self, eqn: JaxprEqn, axes: Axes, move: Callable[[Index], Index | Refusal]
    ) -> Axes | Refusal:
        name, labels = eqn.primitive.name, labels_of(axes)
        sizes = (*self.sizes.values(), *aval_of(eqn.invars[0]).shape)
        if not all(isinstance(size, int) and size for size in sizes):
            return Refusal(name, "has an empty or symbolic shape")
        if len(self._digits(labels)) != len(self.spans(labels)):
            return Refusal(name, "repeats along a part of one of the product's axes")
        if isinstance(index := move(self._index(axes)), Refusal):
            return index
        if (moved := self._axes(index)) is None:
            return Refusal(name, "gives no evenly spaced part of the product")
        if set(self.product_labels(labels_of(moved))) != set(self.product_labels(labels)):
            return Refusal(name, "keeps a single position along one of the product's axes")
        return moved

    def _index(self, axes: Axes) -> Index:
        def stride(span: Span) -> int:
            return span.stride * self._count(self.space[self.space.index(span.labels[-1]) + 1 :])

        spans = [() if label is None else self._spans[label] for label in axes]
        digits = [[Digit(span.size, stride(span)) for span in own] for own in spans]
        return Index.of_digits(digits, sum(s.start * stride(s) for own in spans for s in own))

    def _axes(self, index: Index) -> Axes | None:
        """Undoes `_index`, and makes new labels where they are needed."""
        space = self.space
        boundaries = [
            place
            for place in range(1, len(space))
            if index.along_axes((self._count(space[:place]), self._count(space[place:])))
        ]
        groups = [space[i:j] for i, j in itertools.pairwise([0, *boundaries, len(space)])]
        if (cut := index.along_axes(tuple(map(self._count, groups)))) is None:
            return None
        spans: dict[tuple[int, Digit], list[Span]] = {}
        for axis, group in enumerate(groups):
            period, start, own = self._count(group), cut.starts[axis], []
            for digit in cut.digits(axis):
                size, stride = digit
                spans[axis, digit] = own = [
                    Span(group, stride, period // stride, start // stride, size)
                ]
                period, start = stride, start % stride
            if period > 1:
                # `z[:, 1::2]` holds one of the two values of a last digit.
                own.append(Span(group, 1, period, start, 1))
        return tuple(
            self._label(span for piece in pieces for span in spans[piece]) if pieces else None
            for pieces in cut.pieces
        )

    def _label(self, spans: Iterable[Span]) -> int:
        wanted = tuple(spans)
        known = (label for label, own in self._spans.items() if own == wanted)
        label = next(known, max(self._spans) + 1)
        self._spans[label], self.sizes[label] = wanted, math.prod(span.size for span in wanted)
        return label

    def _count(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def spans(self, labels: Iterable[int]) -> list[Span]:
        return [span for label in labels for span in self._spans[label]]

    def has_views(self, labels: Iterable[int]) -> bool:
        """Whether any of these labels is not the product's."""
        return not set(labels) <= set(self.space)

    def product_labels(self, labels: Iterable[int]) -> Labels:
        """The product's labels that these come from."""
        return tuple(dict.fromkeys(own for span in self.spans(labels) for own in span.labels))

    def label_of_digit(self, span: Span) -> int:
        """The label that counts through all the values of a span's digit."""
        return self._label([span._replace(start=0, size=span.length)])

    def counts_as(self, label: int) -> int | None:
        """The product's label that has the same positions, as t has those of `z[:, :-1]`."""
        span, *others = self._spans[label]
        is_prefix = not others and span.start == 0 and span.length == self.sizes[span.labels[0]]
        return span.labels[0] if is_prefix and len(span.labels) == 1 else None

    def outermost(self, label: int) -> int | None:
        """The product's label whose blocks are this one's: b for the b * t of a reshape."""
        span = self._spans[label][0]
        return span.labels[0] if span.stride * span.length == self._count(span.labels) else None

    def sharding_for(self, labels: Labels) -> NamedSharding:
        """The sharding of an array that has these of the product's labels, and lies as it does."""
        return self._sharding.update(spec=jax.P(*map(self._mesh_axes.get, labels)))

    def to_product(self, array: jax.Array, labels: Labels) -> jax.Array:
        """Gives an array the labels `product_labels(labels)`.

        Beyond a slice it repeats its edge, as a zero there could make a gradient NaN.
        """
        if not self.has_views(labels):
            return array
        spans, digits, own = self.spans(labels), self._digits(labels), self.product_labels(labels)

        def convert(array: jax.Array) -> jax.Array:
            array = array.reshape([span.size for span in spans])
            if any(span.is_partial for span in spans):
                widths = [(span.start, span.length - span.start - span.size) for span in spans]
                array = jnp.pad(array, widths, "edge")
            array = spread(array, tuple(map(digits.index, spans)), tuple(range(len(digits))))
            array = jnp.broadcast_to(array, [digit.length for digit in digits])
            return array.reshape([self.sizes[label] for label in own])

        return self._placed(convert, array, self.sharding_for(own).spec)

    def from_product(self, array: jax.Array, axes: Axes, aval: Any) -> jax.Array:
        """Undoes `to_product`, for an array that will have these labels and the type `aval`."""
        if not self.has_views(labels := labels_of(axes)):
            return array
        spans, digits = self.spans(labels), self._digits(labels)

        def convert(array: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(array, [self.sizes[i] for i in self.product_labels(labels)])
            array = array.reshape([digit.length for digit in digits])
            if any(digit.is_partial for digit in digits):
                starts = [digit.start for digit in digits]
                array = lax.slice(array, starts, [digit.start + digit.size for digit in digits])
            array = unspread(array, tuple(range(len(digits))), tuple(map(digits.index, spans)))
            return array.reshape([self.sizes[label] for label in labels])

        mesh_axes = dict(zip(axes, aval.sharding.spec, strict=False))
        return self._placed(convert, array, jax.P(*map(mesh_axes.get, labels)))

    def _digits(self, labels: Labels) -> list[Span]:
        """These labels' spans in the product's order, with the first value of any digit between."""
        spans, digits = self.spans(labels), []
        for group in dict.fromkeys(span.labels for span in spans):
            period = self._count(group)
            for span in sorted((s for s in spans if s.labels == group), key=lambda s: -s.stride):
                if (covered := span.stride * span.length) < period:
                    digits.append(Span(group, covered, period // covered, 0, 1))
                digits.append(span)
                period = span.stride
            if period > 1:
                digits.append(Span(group, 1, period, 0, 1))
        return digits

    def _placed(
        self, convert: Callable[[jax.Array], jax.Array], array: jax.Array, spec: jax.P
    ) -> jax.Array:
        """Leaves a conversion's Explicit axes to XLA, as JAX refuses many sharded reshapes."""
        mesh = self._sharding.mesh
        if not mesh.explicit_axes:
            return convert(array)
        sharding = self._sharding.update(spec=spec)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            placed = jax.sharding.auto_axes(convert, axes=mesh.explicit_axes, out_sharding=sharding)
            return placed(array)
