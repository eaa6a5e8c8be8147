"""Recognises a factor that is `(values - zero_point) * scale`, however its blocks are spelled.

A kernel does the same subtraction and multiplication for each element, in float32, so it only skips
roundings. Arithmetic in a stored dtype wraps or rounds coarsely, so its result counts as the stored
values. A zero point after the scale, or a second scale, would need an identity that can cancel or
overflow, and is not recognised.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.blocks import WHOLE, block_counts, in_kernel_dtype, refined
from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.compat.sources import operation_name
from jax_cutlass._base.dtypes import FLOAT32, HALVES, INT32, QUANTISED, DType, is_float
from jax_cutlass._base.index import Digit, Index
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._primitive.dots import is_product

# Bounds the search before each dot. A dequantisation with its reshapes takes about half as many.
_MOST_DEPTH = 24
_FLOATS = (FLOAT32, *HALVES)


@dataclass(frozen=True)
class View:
    """A value whose elements are those of `array`, after broadcasts, reshapes and casts."""

    array: Atom
    index: Index
    casts: tuple[DType, ...] = ()

    @classmethod
    def of(cls, array: Atom) -> "View":
        return cls(array, Index.of(aval_of(array).shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    def after(self, eqn: JaxprEqn) -> "View | None":
        """Returns the result of a consumer of this value, if that is a view from its start."""
        name, result = eqn.primitive.name, aval_of(eqn.outvars[0])
        if name == "convert_element_type":
            return replace(self, casts=(*self.casts, result.dtype))
        if name == "reshard":
            # The stored arrays get the factor's sharding in its place.
            return None if has_pending_sum(eqn) else self
        if name == "slice":
            if any(eqn.params["start_indices"]) or max(eqn.params["strides"] or [1]) > 1:
                return None
            # The digits stay, so that the last block may be partial.
            return replace(self, index=replace(self.index, shape=result.shape))
        index = self.index.through(eqn) if traits_of(eqn).moves_axes or name == "pvary" else None
        return replace(self, index=index) if isinstance(index, Index) else None

    @property
    def block(self) -> tuple[int, ...] | None:
        """The number of repeats of each element along each axis, or None if they are uneven."""
        lengths = []
        for digits in self.index.digits:
            steps = [digit.stride > 0 for digit in digits]
            if steps not in ([], [False], [True], [True, False]):
                return None
            lengths.append(WHOLE if True not in steps else 1 if all(steps) else digits[1].size)
        is_whole = math.prod(digit.size for digit in self._outer) == aval_of(self.array).size
        return tuple(lengths) if is_whole else None

    @property
    def order(self) -> list[int]:
        """The view's axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self._outer[axis].stride)

    @property
    def _outer(self) -> list[Digit]:
        return [run[0] if run and run[0].stride else Digit(1, 0) for run in self.index.digits]

    def blocks_of(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """Returns one element of the viewed array for each block, with the axes in this order."""
        assert self.block is not None
        stored, counts = self.order, block_counts(self.shape, self.block)
        array = jnp.reshape(array, [self._outer[axis].size for axis in stored])
        array = lax.transpose(array, [stored.index(axis) for axis in order])
        wanted = tuple(counts[axis] for axis in order)
        return array if array.shape == wanted else lax.slice(array, [0] * len(order), wanted)


@dataclass(frozen=True)
class Dequantization:
    values: View
    zero_point: View | None = None
    scale: View | None = None
    # Whether the values are divided by the scale.
    divides: bool = False

    @property
    def views(self) -> list[View]:
        """The values, the scale and any zero point, in the order of the primitive's inputs."""
        return [view for view in (self.values, self.scale, self.zero_point) if view]

    @property
    def block(self) -> tuple[int, ...]:
        """The largest block that suits both the scale and the zero point."""
        return tuple(map(math.gcd, *(view.block or () for view in self.views[1:])))

    def after(self, eqn: JaxprEqn) -> "Dequantization | None":
        """Follows a move of the whole. A cast of the whole only rounds it, and casts no part."""
        views = {}
        for part in ("values", "zero_point", "scale"):
            if view := getattr(self, part):
                if (moved := view.after(eqn)) is None:
                    return None
                views[part] = replace(moved, casts=view.casts)
        return replace(self, **views)

    def arrays(self, values: jax.Array, *scales: jax.Array) -> list[jax.Array]:
        """Turns the arrays of `views` into the primitive's inputs, in `values.order`."""
        order = self.values.order

        def ordered(items: Sequence[int]) -> list[int]:
            return [items[axis] for axis in order]

        arrays = [self.values.blocks_of(values, order)]
        for view, array in zip(self.views[1:], scales, strict=True):
            scale = view.blocks_of(_cast(jnp.asarray(array), view.casts), order)
            # XLA too divides by a broadcast array through its reciprocal, with the same range.
            scale = 1 / scale.astype(FLOAT32) if view is self.scale and self.divides else scale
            blocks = ordered(view.block or ()), ordered(self.block)
            arrays.append(refined(scale, ordered(view.shape), *blocks))
        return arrays


def dequantization_of(flow: Dataflow, factor: Atom) -> Dequantization | None:
    """Returns a factor's values and scales, if a kernel can read them block by block."""
    found = _quantized(flow, factor, _MOST_DEPTH)
    if found is None or found.scale is None or any(view.block is None for view in found.views):
        return None
    is_dense = aval_of(found.values.array).size == aval_of(factor).size
    pairs = zip(found.values.block or (), found.values.shape, strict=True)
    return found if is_dense and all(length == 1 or size == 1 for length, size in pairs) else None


def refusal_of(flow: Dataflow, factor: Atom) -> Refusal | None:
    """Names the step that keeps a kernel from reading the values that a factor is made from."""
    size, atom, depth = aval_of(factor).size, factor, _MOST_DEPTH
    refusal = None
    while (found := _quantized(flow, atom, _MOST_DEPTH)) is None:
        eqn = _definition(flow, atom, depth := depth - 1)
        # The stored values are as many as the factor's elements, and scales are fewer.
        sources = [source for source in eqn.invars if aval_of(source).size >= size] if eqn else []
        if eqn is None or is_product(eqn) or not sources:
            return None
        parsed = (source for source in sources if _quantized(flow, source, _MOST_DEPTH))
        atom = next(parsed, sources[0])
        refusal = Refusal(operation_name(eqn), "is no step of (values - zero_point) * scale")
    if refusal is None and found.scale and dequantization_of(flow, factor) is None:
        return Refusal("the scale", "does not divide them into blocks of one size")
    return refusal


def _definition(flow: Dataflow, atom: Atom, depth: int) -> JaxprEqn | None:
    eqn = flow.producer(atom) if depth else None
    if eqn is None or not is_ordinary(eqn) or is_on_host(eqn) or not eqn.invars:
        return None
    avals = [aval_of(value) for value in (*eqn.invars, *eqn.outvars)]
    shapes = (getattr(aval, "shape", [None]) for aval in avals)
    is_plain = all(isinstance(size, int) and size for shape in shapes for size in shape)
    return eqn if is_plain and len(eqn.outvars) == 1 else None


def _view(flow: Dataflow, atom: Atom, depth: int, may_cast: bool = True) -> View:
    eqn = _definition(flow, atom, depth)
    if eqn and len(eqn.invars) == 1:
        view = _view(flow, eqn.invars[0], depth - 1, may_cast).after(eqn)
        if view and (may_cast or (eqn.primitive.name != "slice" and not view.casts)):
            return view
    return View.of(atom)


def _quantized(flow: Dataflow, atom: Atom, depth: int) -> Dequantization | None:
    """Parses a value that is anywhere on the way from stored values to dequantised ones."""
    aval = aval_of(atom)
    if aval.dtype in QUANTISED:
        return Dequantization(_view(flow, atom, depth, may_cast=False))
    eqn = _definition(flow, atom, depth)
    if eqn is None or aval.dtype not in (*_FLOATS, INT32):
        return None
    name = eqn.primitive.name
    if name not in ("sub", "mul", "div"):
        if len(eqn.invars) > 1 or (is_float(aval_of(eqn.invars[0]).dtype) and aval.dtype == INT32):
            return None
        found = _quantized(flow, eqn.invars[0], depth - 1)
        return found and found.after(eqn)

    for first, second in [eqn.invars, eqn.invars[::-1]][: 1 + (name == "mul")]:
        is_whole = aval_of(first).shape == aval.shape
        found = _quantized(flow, first, depth - 1) if is_whole else None
        if found is None or found.scale:
            continue
        other = _view(flow, second, depth - 1)
        other = replace(other, index=other.index.broadcast(aval.shape, range(len(other.shape))))
        if name == "sub":
            return None if found.zero_point else Dequantization(found.values, other)
        if is_float(aval.dtype):
            return Dequantization(found.values, found.zero_point, other, divides=name == "div")
    return None


def _cast(array: jax.Array, dtypes: Sequence[DType]) -> jax.Array:
    """Applies casts, except those that change no value: each would be a kernel of its own."""
    # A float saturates in a cast to an integer, where an integer would wrap.
    may_saturate = any(map(is_float, dtypes)) and not all(map(is_float, dtypes))
    for dtype in dtypes:
        is_narrow = array.dtype in QUANTISED or array.dtype == jnp.uint8
        is_exact = dtype == FLOAT32 and array.dtype in HALVES
        is_exact |= is_narrow and (
            dtype in _FLOATS or (dtype == INT32 and not is_float(array.dtype))
        )
        array = array if is_exact and not may_saturate else array.astype(dtype)
    return in_kernel_dtype(array)
