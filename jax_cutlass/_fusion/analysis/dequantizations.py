"""Recognises a factor that is `(values - zero_point) * scale`, however its blocks are spelled.

A kernel does the same subtraction and multiplication for each element, in float32, so it only skips
roundings. Arithmetic in a stored dtype wraps or rounds coarsely, so its result counts as the stored
values. A zero point after the scale, or a second scale, would need an identity that can cancel or
overflow, and is not recognised. The exception is a tensor scale that a kernel applies itself.
`codebook[values]` may stand in the place of the subtraction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_cutlass._base.blocks import (
    CODEBOOK_ENTRIES,
    LEAST_NORMAL,
    WHOLE,
    Extra,
    block_counts,
    in_kernel_dtype,
    keeps_tensor_scale,
    refined,
)
from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.compat.sources import operation_name
from jax_cutlass._base.dtypes import (
    BFLOAT16,
    E8M0,
    FLOAT32,
    HALVES,
    INT32,
    SCALED,
    UINT4,
    UINT8,
    DType,
    bits,
    is_float,
)
from jax_cutlass._base.index import Digit, Index
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.dataflow import Producers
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
    # Whether the values are divided by it.
    divides: bool = False
    # The shape of what the index counts as one element. A codebook's has its entries.
    element: tuple[int, ...] = ()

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
        size = math.prod([*(digit.size for digit in self._outer), *self.element])
        return tuple(lengths) if size == aval_of(self.array).size else None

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
        array = jnp.reshape(array, [*(self._outer[axis].size for axis in stored), *self.element])
        array = lax.transpose(array, [*map(stored.index, order), *range(len(order), array.ndim)])
        wanted = (*(counts[axis] for axis in order), *self.element)
        return array if array.shape == wanted else lax.slice(array, [0] * len(wanted), wanted)


@dataclass(frozen=True)
class Dequantization:
    values: View
    scale: View | None = None
    # A zero point, a codebook or a tensor scale, and which of them it is.
    second: View | None = None
    extra: Extra | None = None

    @property
    def views(self) -> list[View]:
        """In the order of the primitive's inputs."""
        return [view for view in (self.values, self.scale, self.second) if view]

    @property
    def block(self) -> tuple[int, ...]:
        """The largest block that suits both the scale and any zero point."""
        return tuple(map(math.gcd, *(view.block or () for view in self._blocked)))

    @property
    def shared_axes(self) -> list[int]:
        """The axes along which a codebook or a tensor scale stays the same, in memory's order."""
        if self.second is None or self.extra == "zero_point":
            return []
        block, shape = self.second.block or (), self.values.shape
        return [axis for axis in self.values.order if block[axis] == WHOLE and shape[axis] > 1]

    @property
    def has_whole_matrices(self) -> bool:
        """Whether any codebook or tensor scale is the same within each matrix."""
        if self.second is None or self.extra == "zero_point":
            return True
        matrix = [axis for axis in self.values.order if self.values.shape[axis] > 1][-2:]
        is_regular = set(self.second.block or ()) <= {WHOLE, 1}
        return is_regular and bool(matrix) and set(matrix) <= set(self.shared_axes)

    @property
    def _blocked(self) -> list[View]:
        return self.views[1 : 3 if self.extra == "zero_point" else 2]

    def after(self, eqn: JaxprEqn) -> "Dequantization | None":
        """Follows a move of the whole. A cast of the whole only rounds it, and casts no part."""
        views: dict[str, Any] = {}
        for part in ("values", "scale", "second"):
            if view := getattr(self, part):
                if (moved := view.after(eqn)) is None:
                    return None
                views[part] = replace(moved, casts=view.casts)
        return replace(self, **views)

    def arrays(self, values: jax.Array, *scales: jax.Array) -> list[jax.Array]:
        """Turns the arrays of `views` into those that `dequantize` takes, in `values.order`."""
        order = self.values.order

        def ordered(items: Sequence[int]) -> list[int]:
            return [items[axis] for axis in order]

        arrays = [self.values.blocks_of(values, order)]
        for view, array in zip(self.views[1:], scales, strict=True):
            scale = view.blocks_of(_cast(jnp.asarray(array), view.casts), order)
            # XLA too divides by a broadcast array through its reciprocal, with the same range.
            scale = 1 / scale.astype(FLOAT32) if view.divides else scale
            if len(arrays) <= len(self._blocked):
                blocks = ordered(view.block or ()), ordered(self.block)
                scale = refined(scale, ordered(view.shape), *blocks)
            arrays.append(scale)
        return arrays


def dequantization_of(flow: Producers, factor: Atom) -> Dequantization | None:
    """Returns a factor's values and scales, if a kernel can read them block by block."""
    found = _quantized(flow, factor, _MOST_DEPTH)
    if found is None or found.scale is None or any(view.block is None for view in found.views):
        return None
    is_dense = aval_of(found.values.array).size == aval_of(factor).size
    pairs = zip(found.values.block or (), found.values.shape, strict=True)
    is_dense = is_dense and all(length == 1 or size == 1 for length, size in pairs)
    return found if is_dense and found.has_whole_matrices else None


def refusal_of(flow: Producers, factor: Atom) -> Refusal | None:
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
    if aval_of(found.values.array).dtype == UINT8:
        # These are more often pixels or masks than weights.
        return None
    if refusal is None and found.scale and dequantization_of(flow, factor) is None:
        return Refusal("the scale", "does not divide them into blocks of one size")
    return refusal


def _definition(flow: Producers, atom: Atom, depth: int) -> JaxprEqn | None:
    eqn = flow.producer(atom) if depth else None
    if eqn is None or not is_ordinary(eqn) or is_on_host(eqn) or not eqn.invars:
        return None
    avals = [aval_of(value) for value in (*eqn.invars, *eqn.outvars)]
    shapes = (getattr(aval, "shape", [None]) for aval in avals)
    is_plain = all(isinstance(size, int) and size for shape in shapes for size in shape)
    return eqn if is_plain and len(eqn.outvars) == 1 else None


def _view(flow: Producers, atom: Atom, depth: int, may_cast: bool = True) -> View:
    eqn = _definition(flow, atom, depth)
    if eqn and len(eqn.invars) == 1:
        view = _view(flow, eqn.invars[0], depth - 1, may_cast).after(eqn)
        if view and (may_cast or (eqn.primitive.name != "slice" and not view.casts)):
            return view
    return View.of(atom)


def _quantized(flow: Producers, atom: Atom, depth: int) -> Dequantization | None:
    """Parses a value that is anywhere on the way from stored values to dequantised ones."""
    aval = aval_of(atom)
    if aval.dtype in SCALED:
        return Dequantization(_view(flow, atom, depth, may_cast=False))
    eqn = _definition(flow, atom, depth)
    if eqn is None or aval.dtype not in (*_FLOATS, INT32):
        return None
    name = eqn.primitive.name
    if name == "gather":
        return _looked_up(flow, eqn, depth)
    if name not in ("sub", "mul", "div"):
        if len(eqn.invars) > 1 or (is_float(aval_of(eqn.invars[0]).dtype) and aval.dtype == INT32):
            return None
        found = _quantized(flow, eqn.invars[0], depth - 1)
        return found and found.after(eqn)

    for first, second in [eqn.invars, eqn.invars[::-1]][: 1 + (name == "mul")]:
        is_whole = aval_of(first).shape == aval.shape
        found = _quantized(flow, first, depth - 1) if is_whole else None
        if found is None:
            continue
        other = _operand(flow, second, aval.shape, depth - 1, divides=name == "div")
        if name == "sub":
            is_first = len(found.views) == 1
            return replace(found, second=other, extra="zero_point") if is_first else None
        if is_float(aval.dtype) and (scaled := _scaled(flow, found, other, depth - 1)):
            return scaled
    return None


def _operand(
    flow: Producers, atom: Atom, shape: tuple[int, ...], depth: int, divides: bool = False
) -> View:
    """The view of one input of an elementwise equation that has this shape."""
    view = _view(flow, atom, depth)
    return replace(view, index=view.index.broadcast(shape, range(len(view.shape))), divides=divides)


def _scaled(flow: Producers, found: Dequantization, by: View, depth: int) -> Dequantization | None:
    """Adds a scale, which may be the second."""
    if found.scale is None:
        return _with_tensor_scale_apart(flow, replace(found, scale=by), depth)
    if whole := _joined_e8m0(flow, found.scale, by):
        return replace(found, scale=whole)
    return replace(found, second=by, extra="tensor_scale") if _takes_tensor_scale(found) else None


def _takes_tensor_scale(found: Dequantization) -> bool:
    if (scale := found.scale) is None or found.extra or scale.divides:
        return False
    dtypes = (aval_of(view.array).dtype for view in found.views)
    return keeps_tensor_scale(*dtypes) and set(scale.casts) <= set(_FLOATS)


def _with_tensor_scale_apart(flow: Producers, found: Dequantization, depth: int) -> Dequantization:
    """Reads `values * (scale * number)` as stored too, which skips the rounding of that product."""
    assert found.scale
    eqn = _definition(flow, found.scale.array, depth)
    if eqn is None or eqn.primitive.name not in ("mul", "div") or found.scale.divides:
        return found
    if aval_of(eqn.outvars[0]).dtype not in _FLOATS:
        # A product in float8 rounds coarsely, so its result counts as the scale.
        return found
    divides, shape = eqn.primitive.name == "div", aval_of(eqn.outvars[0]).shape
    for first, second in [eqn.invars, eqn.invars[::-1]][: 2 - divides]:
        scale, number = (_view(flow, atom, depth - 1) for atom in (first, second))
        is_whole = scale.index == Index.of(shape) and aval_of(scale.array).size == math.prod(shape)
        casts = (*scale.casts, *found.scale.casts)
        apart = replace(found, scale=View(scale.array, found.scale.index, casts))
        if is_whole and aval_of(number.array).size == 1 and _takes_tensor_scale(apart):
            index = Index.of(()).broadcast(found.values.shape, ())
            number = replace(number, index=index, divides=divides)
            return replace(apart, second=number, extra="tensor_scale")
    return found


def _joined_e8m0(flow: Producers, first: View, second: View) -> View | None:
    """Returns the scale whose two factors these are, if `blocks.dequantize` has split it so."""
    one, other = (_inputs(flow, view.array, "select_n") for view in (first, second))
    if len(one) != 3 or len(other) != 3 or one[0] is not other[0] or first.index != second.index:
        return None
    test, wide = _inputs(flow, one[0], "lt"), other[1]
    numbers = [_number(flow, atom) for atom in (*one[1:], other[2], *test[1:])]
    if numbers != [1, 0.5, LEAST_NORMAL, LEAST_NORMAL] or test[0] is not wide:
        return None
    is_plain = not any(view.casts or view.divides for view in (first, second))
    sources = _inputs(flow, wide, "convert_element_type")
    is_e8m0 = [aval_of(atom).dtype for atom in (*sources, wide)] == [E8M0, FLOAT32]
    return View(sources[0], first.index) if is_plain and is_e8m0 else None


def _inputs(flow: Producers, atom: Atom, name: str) -> Sequence[Atom]:
    """The inputs of a value's producer, if that has this name."""
    eqn = _definition(flow, atom, 1)
    return eqn.invars if eqn and eqn.primitive.name == name else ()


def _number(flow: Producers, atom: Atom) -> Any:
    """The number that fills an array, or None."""
    view = _view(flow, atom, _MOST_DEPTH)
    is_number = isinstance(view.array, Literal) and not (aval_of(view.array).shape or view.casts)
    return getattr(view.array, "val", None) if is_number else None


def _looked_up(flow: Producers, gather: JaxprEqn, depth: int) -> Dequantization | None:
    """Parses `codebook[values]`, also with a codebook for each matrix."""
    (table, indices), numbers = gather.invars, gather.params["dimension_numbers"]
    *batch, entries = aval_of(table).shape or (0,)
    last, axes = (len(batch),), tuple(range(len(batch)))
    found = numbers.offset_dims, numbers.start_index_map, numbers.operand_batching_dims
    if entries != CODEBOOK_ENTRIES or tuple(map(tuple, found)) != ((), last, axes):
        return None
    codes = _codes(flow, indices, depth - 1)
    if codes is None or not is_float(aval_of(table).dtype):
        return None
    shape = codes.shape[:-1]
    values = View(codes.array, replace(codes.index, shape=shape, digits=codes.index.digits[:-1]))
    index = Index.of(tuple(batch)).broadcast(shape, numbers.start_indices_batching_dims)
    return Dequantization(values, second=View(table, index, element=(entries,)), extra="codebook")


def _codes(flow: Producers, atom: Atom, depth: int) -> View | None:
    """Returns the uint4 values that these integers are, which cannot lie outside a codebook."""
    dtype = aval_of(atom).dtype
    if dtype == UINT4:
        return _view(flow, atom, depth, may_cast=False)
    eqn = _definition(flow, atom, depth)
    if eqn is None or not jnp.issubdtype(dtype, jnp.integer) or bits(dtype) < 8:
        return None
    if eqn.primitive.name == "select_n":
        # Indexing wraps negative numbers round, and there are none.
        test = _inputs(flow, eqn.invars[0], "lt")
        is_idle = bool(test) and test[0] is eqn.invars[1] and _number(flow, test[1]) == 0
        return _codes(flow, eqn.invars[1], depth - 1) if is_idle else None
    view = _codes(flow, eqn.invars[0], depth - 1) if len(eqn.invars) == 1 else None
    return view and view.after(eqn)


def _cast(array: jax.Array, dtypes: Sequence[DType]) -> jax.Array:
    """Applies casts, except those that change no value: each would be a kernel of its own."""
    # A float saturates in a cast to an integer, where an integer would wrap.
    may_saturate = any(map(is_float, dtypes)) and not all(map(is_float, dtypes))
    for dtype in dtypes:
        is_narrow = array.dtype in SCALED
        is_exact = dtype == FLOAT32 and array.dtype in HALVES
        is_exact |= array.dtype == E8M0 and dtype in (FLOAT32, BFLOAT16)
        is_exact |= is_narrow and (
            dtype in _FLOATS or (dtype == INT32 and not is_float(array.dtype))
        )
        array = array if is_exact and not may_saturate else array.astype(dtype)
    return in_kernel_dtype(array)
