"""Maps a chain's labels to its kernel's rows, columns and batch axes, and its arrays to buffers."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64, INT32, DType, bits
from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._base.labels import Labels, spread
from jax_cutlass._kernels.problem import VECTOR_BITS, Tensor
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum

# With fewer rows than this, and four times as many columns, heads that share keys share a tile.
_FEW_ROWS = 128
# The rows and the columns of an efficient tile.
_USUAL_TILE = 128
# TF32 instructions sum so many columns.
_TF32_DEPTH = 8


@dataclass(frozen=True)
class Buffer:
    """An array as the kernel reads or writes it."""

    labels: Labels
    shape: tuple[int, ...]
    dtype: DType
    # The input that it is made from.
    source: int | None = None
    # Or else the label that it counts along. A result has neither.
    counted: int | None = None
    # Whether each eight of its last axis lie in the order that chain/results.h wants for TF32.
    is_interleaved: bool = False

    def stride(self, label: int | None) -> int:
        return math.prod(self.shape[self.labels.index(label) + 1 :]) if label in self.labels else 0

    def padded_to(self, unit: int) -> "Buffer":
        """With a multiple of so many elements along its last axis."""
        return replace(self, shape=(*self.shape[:-1], round_up(self.shape[-1], unit)))

    def made_from(self, spec: ChainSpec, inputs: Sequence[jax.Array]) -> jax.Array:
        """XLA does nothing for this, unless the input must be transposed, broadcast or padded."""
        if self.source is None:
            return lax.broadcasted_iota(INT32, self.shape, self.labels.index(self.counted))
        sizes = spec.sizes(inputs)
        array = spread(inputs[self.source], spec.inputs[self.source], self.labels)
        array = jnp.broadcast_to(array, [sizes[label] for label in self.labels])
        if array.shape != self.shape:
            array = jnp.pad(
                array, [(0, x - y) for x, y in zip(self.shape, array.shape, strict=True)]
            )
        if self.is_interleaved:
            array = array.reshape(*self.shape[:-1], -1, _TF32_DEPTH // 2, 2).mT.reshape(self.shape)
        return array


@dataclass(frozen=True)
class Arrangement:
    spec: ChainSpec
    # They include the labels of the parts and of the slabs.
    sizes: Mapping[int, int]
    # The columns are split into parts, and the longest inner axis into slabs. XLA adds up both.
    part: int
    slab: int

    @classmethod
    def of(
        cls, spec: ChainSpec, arrays: Sequence[Any], parts: int = 1, slabs: int = 1
    ) -> "Arrangement":
        part, slab = spec.unused_label, spec.unused_label + 1
        return cls(spec, spec.sizes(arrays) | {part: parts, slab: slabs}, part, slab)

    @functools.cached_property
    def rows(self) -> Labels:
        """The labels that make up the rows. When decoding, a group's query heads are among them."""
        spec, count = self.spec, self.sizes[self.spec.row]
        if count >= _FEW_ROWS or 4 * count > self.sizes[spec.column]:
            return (spec.row,)
        everywhere = [spec.inputs[a] for pairs in spec.products for a, _ in pairs]
        everywhere += [labels for labels, _ in spec.results]
        by_column = [own for own in spec.inputs if spec.column in own and spec.row not in own]
        shared = set(spec.space).intersection(*everywhere).difference(*by_column, [spec.column])
        if self.size(*shared | {spec.row}) > _FEW_ROWS:
            # A bias or a mask would be copied along each of these labels that it lacks.
            matrices = (own for own in spec.inputs if spec.row in own and spec.column in own)
            shared.intersection_update(*matrices)
        return tuple(x for x in everywhere[0] if x in shared or x == spec.row)

    @functools.cached_property
    def _batch(self) -> Labels:
        return tuple(x for x in self.spec.row_labels if x not in self.rows)

    @functools.cached_property
    def outer(self) -> Labels:
        kept = set().union(*(labels for labels, _ in self.spec.results))
        slabs = [self.slab] * (self.sizes[self.slab] > 1)
        return (*(label for label in self._batch if label in kept), *slabs, self.part)

    @functools.cached_property
    def inner(self) -> Labels:
        return tuple(label for label in self._batch if label not in self.outer)

    @functools.cached_property
    def _longest(self) -> int:
        return max(self.inner, key=self.size)

    @property
    def visits(self) -> tuple[int, ...]:
        """The sizes of the inner axes, in one slab."""
        slabs = self.sizes[self.slab]
        return tuple(self.sizes[x] // (slabs if x == self._longest else 1) for x in self.inner)

    def slabs_for(self, multiprocessors: int) -> int:
        """The gradient of a bias that the batch shares may have too few tiles for the card."""
        spec = self.spec
        if not self.inner or not any(spec.column in own.labels for own in spec.sums):
            return 1
        tiles = (divide_up(self.size(*own), _USUAL_TILE) for own in (self.rows, [spec.column]))
        room = max(1, multiprocessors // (self.size(*self.outer) * math.prod(tiles)))
        return max(count for count in range(1, room + 1) if self.sizes[self._longest] % count == 0)

    def batch_strides(self, strides: Mapping[int, int]) -> tuple[int, ...]:
        """The strides of the kernel's batch axes, given those of the labels that an array has."""
        own = {label: stride for label, stride in strides.items() if self.sizes[label] > 1}
        if self.slab in self.outer and self.slab not in own:
            length = self.sizes[self._longest] // self.sizes[self.slab]
            own[self.slab] = own.get(self._longest, 0) * length
        return tuple(own.get(label, 0) for label in (*self.outer, *self.inner))

    def size(self, *labels: int) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def buffer(
        self, labels: Labels, last: int | None, dtype: DType, source: int | None = None
    ) -> Buffer:
        """Keeps the order of the labels, but for `last` and for rows of several labels."""
        tail = self.rows if len(self.rows) > 1 and not set(self.rows).isdisjoint(labels) else ()
        tail += () if last is None else (last,)
        order = (*(label for label in labels if label not in tail), *tail)
        return Buffer(order, tuple(self.sizes[label] for label in order), dtype, source)

    def factor(self, place: int, dtype: DType, *, is_transposed: bool = False) -> Buffer:
        """TMA needs lines of whole vectors."""
        last = self.spec.column if is_transposed else self.spec.width_of(place)
        plain = self.buffer(self.spec.inputs[place], last, dtype, place)
        unit = _TF32_DEPTH if is_transposed else VECTOR_BITS // 8 // dtype.itemsize
        return replace(plain.padded_to(unit), is_interleaved=is_transposed)

    def vector(self, place: int, dtype: DType) -> Buffer:
        """An operand with one value for each column, which TMA loads as it does a factor."""
        plain = self.buffer(self.spec.inputs[place], self.spec.column, dtype, place)
        return plain.padded_to(VECTOR_BITS // bits(dtype))

    def operand(self, labels: Labels, dtype: DType, source: int | None) -> Buffer:
        is_moved = len(self.rows) > 1 and self.spec.column in labels
        return self.buffer(labels, self.spec.column if is_moved else None, dtype, source)

    def _missing(self, own: Sum) -> Labels:
        is_split = self.sizes[self.part] > 1 and self.spec.column not in own.labels
        wanted = (*[self.part] * is_split, *self.outer[:-1], *self.rows)
        return tuple(label for label in wanted if label not in own.labels)

    def completes(self, own: Sum) -> bool:
        """Whether the kernel leaves nothing of a sum for XLA to add up."""
        return self.size(*self._missing(own)) == 1

    def result(self, own: Sum) -> Buffer:
        """It has every outer label and the rows, and XLA sums over those that the result lacks."""
        factor, has_columns = own.terms[0].factor, self.spec.column in own.labels
        missing = self._missing(own)
        last = self.spec.column if has_columns else None
        last = last if factor is None else self.spec.width_of(factor)
        # The kernel sums in float32, so XLA widens a gradient of float64.
        dtype = own.dtype if self.completes(own) and own.dtype != FLOAT64 else FLOAT32
        return self.buffer((*missing, *own.labels), last, dtype)

    def statistic(self) -> Buffer:
        return self.buffer((self.part, *self.spec.row_labels), None, FLOAT32)

    def tensor(self, number: int, buffer: Buffer, rows: Labels, column: int | None) -> Tensor:
        """A buffer as a batch of matrices, whose rows and columns have these labels."""
        lengths = dict(zip(buffer.labels, buffer.shape, strict=True))
        return Tensor(
            number,
            buffer.dtype,
            self.size(*rows),
            1 if column is None else lengths.get(column, self.sizes[column]),
            buffer.stride(rows[-1]),
            buffer.stride(column),
            self.batch_strides({label: buffer.stride(label) for label in buffer.labels}),
        )
