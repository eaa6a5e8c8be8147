"""Says which element of an array each element of a view of it is.

A position along each of the view's axes is a number in mixed radix, and each of its digits has a
stride in the array's elements. `jnp.repeat(scale, 128, 0)` of a `[4, 256]` has the digits
`(4, 256), (128, 0)` along its first axis, and `z[:, 1::2]` of it has the offset 1 and the digit
`(128, 2)` along its second.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._base.traits import traits_of

Shape = tuple[int, ...]


class Digit(NamedTuple):
    size: int
    # A stride of 0 repeats elements.
    stride: int


# Digits from the outermost.
Digits = tuple[Digit, ...]


@dataclass(frozen=True)
class Index:
    shape: Shape
    # For each axis. They reach beyond its size if a slice has ended it inside a digit.
    digits: tuple[Digits, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Shape) -> "Index":
        """The index of a whole array."""
        digits = (Digit(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(shape, tuple(_merged([digit]) for digit in digits))

    @classmethod
    def of_digits(cls, digits: Sequence[Sequence[Digit]], offset: int) -> "Index":
        """The index that has these digits along each axis."""
        return cls(tuple(map(_count, digits)), tuple(map(_merged, digits)), offset)

    def through(self, eqn: JaxprEqn, result: int = 0) -> "Index | Refusal":
        """The index of one of an equation's results, if this is the index of its first input."""
        name, params, shape = eqn.primitive.name, eqn.params, aval_of(eqn.outvars[result]).shape
        if not all(isinstance(size, int) and size for size in shape):
            return Refusal(name, "has an empty or symbolic shape")
        index: Index | None
        if name == "broadcast_in_dim":
            index = self.broadcast(shape, params["broadcast_dimensions"])
        elif name == "transpose":
            index = self._transposed(params["permutation"])
        elif name in ("reshape", "squeeze"):
            order = params["dimensions"] if name == "reshape" else None
            index = (self._transposed(order) if order else self)._reshaped(shape)
        elif name == "slice":
            index = self._sliced(shape, params["start_indices"], params["strides"])
        elif name in ("split", "unstack"):
            axis, sizes = params["axis"], params.get("sizes", [1] * len(eqn.outvars))
            starts = [sum(sizes[:result]) * (own == axis) for own in range(len(self.shape))]
            part = (*self.shape[:axis], int(sizes[result]), *self.shape[axis + 1 :])
            index = self._sliced(part, starts, None)
            index = index and index._reshaped(shape)
        elif traits_of(eqn).keeps_values and shape == self.shape:
            index = self
        else:
            return Refusal(name, "does more than move elements")
        return index or Refusal(name, "moves elements in a way that strides cannot describe")

    def through_pad(self, eqn: JaxprEqn) -> "Index | Refusal":
        """The index that a pad's result would have if its padding were the array's elements too."""
        starts, shape = _low_padding(eqn), aval_of(eqn.outvars[0]).shape
        index = None if starts is None else self._widened(shape, starts)
        return index or Refusal("pad", "undoes no slice")

    def back_through(self, eqn: JaxprEqn) -> "Index | Refusal":
        """The index of a reshape's, slice's or pad's input, if this is the index of its result.

        That of a slice's input may reach beyond the array, which `along_axes` finds out.
        """
        name, params, shape = eqn.primitive.name, eqn.params, aval_of(eqn.invars[0]).shape
        index = None
        if name == "reshape" and not params["dimensions"]:
            index = self._reshaped(shape)
        elif name == "slice" and set(params["strides"] or [1]) == {1}:
            index = self._widened(shape, params["start_indices"])
        elif name == "pad" and (starts := _low_padding(eqn)) is not None:
            index = self._sliced(shape, starts, None)
        return index or Refusal(name, "moves elements in a way that strides cannot undo")

    def _widened(self, shape: Shape, starts: Sequence[int]) -> "Index | None":
        """Undoes `_sliced`."""
        offset, digits = self.offset, list(self.digits)
        for axis, size in enumerate(shape):
            if size == self.shape[axis]:
                continue
            if not digits[axis] or not isinstance(size, int):
                return None
            (_, stride), *inner = digits[axis]
            if (start := int(starts[axis])) % (count := _count(inner)) or size % count:
                return None
            offset -= start // count * stride
            digits[axis] = _merged([Digit(size // count, stride), *inner])
        return Index(shape, tuple(digits), offset)

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> "Index":
        digits = [_merged([Digit(size, 0)]) for size in shape]
        for axis, size, own in zip(axes, self.shape, self.digits, strict=True):
            digits[axis] = own if size == shape[axis] else digits[axis]
        return replace(self, shape=shape, digits=tuple(digits))

    def _transposed(self, order: Sequence[int]) -> "Index":
        shape, digits = (tuple(own[axis] for axis in order) for own in (self.shape, self.digits))
        return Index(shape, digits, self.offset)  # type: ignore[arg-type]

    def _reshaped(self, shape: Shape) -> "Index | None":
        left = list(_merged(digit for own in self.digits for digit in own))
        if _count(left) != math.prod(shape):
            return None
        digits = []
        for wanted in shape:
            own = []
            while wanted > 1:
                size, stride = left.pop(0)
                if max(size, wanted) % min(size, wanted):
                    return None
                if size > wanted:
                    left.insert(0, Digit(size // wanted, stride))
                    size, stride = wanted, stride * size // wanted
                own.append(Digit(size, stride))
                wanted //= size
            digits.append(tuple(own))
        return Index(shape, tuple(digits), self.offset)

    def _sliced(
        self, shape: Shape, starts: Sequence[int], steps: Sequence[int] | None
    ) -> "Index | None":
        offset, digits = self.offset, list(self.digits)
        for axis, size in enumerate(shape):
            if size == self.shape[axis]:
                continue
            start, step = int(starts[axis]), int(steps[axis]) if steps else 1
            (_, stride), *inner = digits[axis]
            count = _count(inner)
            if start % count == size % count == 0 and (step == 1 or not inner):
                offset += start // count * stride
                digits[axis] = _merged([Digit(size // count, stride * step), *inner])
            elif start or step > 1:
                return None
        return Index(shape, tuple(digits), offset)

    def along_axes(self, shape: Shape) -> "Cut | None":
        """The same elements, axis by axis of the array, which has this shape."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        pieces = []
        for size, digits in zip(self.shape, self.digits, strict=True):
            own: list[Piece] = []
            pending = list(digits)
            while pending:
                count, stride = pending.pop()
                fitting = (i for i, n in enumerate(shape) if strides[i] <= stride < strides[i] * n)
                if (axis := next(fitting, None)) is None or stride % strides[axis]:
                    return None
                step = stride // strides[axis]
                # A digit may run on through the axes before this one.
                if (count - 1) * step >= shape[axis]:
                    if shape[axis] % step or count * step % shape[axis]:
                        return None
                    pending.append(Digit(count * step // shape[axis], strides[axis] * shape[axis]))
                    count = shape[axis] // step
                own.insert(0, Piece(axis, Digit(count, step)))
            if _count(digits) != size:
                return None
            pieces.append(tuple(own))
        starts = tuple(self.offset // stride % n for n, stride in zip(shape, strides, strict=True))
        cut = Cut(tuple(pieces), starts)
        fits = (_can_take(n, cut.digits(axis), starts[axis]) for axis, n in enumerate(shape))
        return cut if all(fits) else None


class Piece(NamedTuple):
    """A digit that lies within one axis of an array, with its stride in steps along that axis."""

    axis: int
    digit: Digit


@dataclass(frozen=True)
class Cut:
    """A view that repeats no element, as what it takes from each of the array's axes."""

    # For each of the view's axes, from the outermost.
    pieces: tuple[tuple[Piece, ...], ...]
    # For each of the array's axes.
    starts: tuple[int, ...]

    def digits(self, axis: int) -> Digits:
        """The digits along one of the array's axes, as they lie there."""
        own = (piece.digit for each in self.pieces for piece in each if piece.axis == axis)
        return tuple(sorted(own, key=lambda digit: -digit.stride))

    def is_apart_from(self, other: "Cut") -> bool:
        """Whether the two are known to share no element."""
        return any(
            _are_apart((self.digits(axis), start), (other.digits(axis), other.starts[axis]))
            for axis, start in enumerate(self.starts)
        )


def take(array: jax.Array, axis: int, digits: Digits, start: int) -> jax.Array:
    """Replaces an axis by one for each digit. The digits are in the order in which they lie."""
    size, stride = digits[0] if digits else (1, 1)
    before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    if stride > 1:
        array = lax.reshape(array, (*before, length // stride, stride, *after))
    if size < length // stride:
        array = lax.slice_in_dim(array, start // stride, start // stride + size, axis=axis)
    if stride > 1:
        return take(array, axis + 1, digits[1:], start % stride)
    return array if digits else lax.squeeze(array, [axis])


def _can_take(length: int, digits: Digits, start: int) -> bool:
    size, stride = digits[0] if digits else (1, 1)
    if length % stride or start // stride + size > length // stride:
        return False
    return _can_take(stride, digits[1:], start % stride) if stride > 1 else len(digits) < 2


def _are_apart(one: tuple[Digits, int], other: tuple[Digits, int]) -> bool:
    (digits, start), (later_digits, later_start) = sorted([one, other], key=lambda own: own[1])
    if start + sum((size - 1) * stride for size, stride in digits) < later_start:
        return True
    if not (digits and later_digits) or (stride := digits[0].stride) != later_digits[0].stride:
        return False
    return _are_apart((digits[1:], start % stride), (later_digits[1:], later_start % stride))


def _low_padding(eqn: JaxprEqn) -> list[int] | None:
    """Where a pad's input starts in its result. None if it also crops it or spreads it out."""
    config = eqn.params["padding_config"]
    is_plain = all(low >= 0 and high >= 0 and not between for low, high, between in config)
    return [low for low, _, _ in config] if is_plain else None


def _count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def _merged(digits: Iterable[Digit]) -> Digits:
    merged: list[Digit] = []
    for digit in (digit for digit in digits if digit.size > 1):
        if merged and merged[-1].stride == digit.size * digit.stride:
            digit = Digit(merged.pop().size * digit.size, digit.stride)
        merged.append(digit)
    return tuple(merged)
