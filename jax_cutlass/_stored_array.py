"""How a quantised array is stored and checked. `QuantizedArray` adds the products to this."""

import json
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._arguments import as_array
from jax_cutlass._base.blocks import (
    CODEBOOK_ENTRIES,
    WHOLE,
    Extra,
    block_counts,
    dequantize,
    keeps_tensor_scale,
)
from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, SCALED, UINT4, DType, is_float
from jax_cutlass._base.placement import with_sharding_of

VALUE_NAMES = "int8, uint8, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn"
# Every array has these children as a pytree, even if its zero point is None.
_CHILDREN = ("values", "scale", "zero_point")

Stored = TypeVar("Stored", bound="StoredArray")


@dataclass(frozen=True, eq=False)
class Format:
    """The static part of a QuantizedArray.

    `shard_map` divides values and scales into equal parts, each by itself. A part can look like a
    valid array although it starts within a block, so the format remembers the whole's size.
    """

    block: tuple[int, int]
    is_transposed: bool = False
    # The last two sizes of the values that the scales were made for. None for a tree of shardings.
    sizes: tuple[int, ...] | None = None
    # Whether the values have since been divided or joined within a block.
    is_cut: bool = False
    # The names of any further children.
    optional: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Arrays of any size have one tree structure, but `jit` must trace a cut one afresh."""
        if not isinstance(other, Format):
            return NotImplemented
        is_known = self.sizes is not None and other.sizes is not None
        cuts = {own.sizes if own.is_cut else None for own in (self, other)}
        return self._structure == other._structure and (len(cuts) == 1 or not is_known)

    def __hash__(self) -> int:
        return hash(self._structure)

    def __repr__(self) -> str:
        return repr((*self._structure, *[self.sizes] * self.is_cut))

    @property
    def _structure(self) -> tuple[Any, ...]:
        return (self.block, self.is_transposed, *self.optional)

    def serialize(self) -> bytes:
        return json.dumps([*self._structure, *[self.sizes] * self.is_cut]).encode()

    @classmethod
    def deserialize(cls, text: bytes) -> "Format":
        (rows, columns), is_transposed, *rest = json.loads(text)
        sizes = next((tuple(item) for item in rest if isinstance(item, list)), None)
        optional = tuple(item for item in rest if isinstance(item, str))
        return cls((rows, columns), is_transposed, sizes, sizes is not None, optional)


def _cut_axis(
    block: tuple[int, int], before: tuple[int, ...] | None, now: tuple[int, ...] | None
) -> int | None:
    """Returns which of the last two axes was split or joined inside a block, if either was."""
    for axis, sizes in enumerate(zip(before or (), now or (), strict=False)):
        (part, whole), length = sorted(sizes), block[axis]
        if part % length and whole % part == 0 and part < whole:
            counts = block_counts([part, whole], [length, length])
            # With any other counts, the scales were not divided as the values were.
            if counts[0] * (whole // part) == counts[1]:
                return axis
    return None


def _matrix_sizes(values: Any) -> tuple[int, ...] | None:
    """None for a leaf that is no array. A symbolic size counts as 0, which no block cuts."""
    shape = getattr(values, "shape", None)
    if not isinstance(shape, tuple) or len(shape) < 2:
        return None
    return tuple(size if isinstance(size, int) else 0 for size in shape[-2:])


@dataclass(frozen=True)
class Parts:
    """A checked array, as `blocks.dequantize` takes it."""

    # The values, the scale and any extra.
    arrays: tuple[jax.Array, ...]
    # A block's length along each axis of the values.
    block: tuple[int, ...]
    extra: Extra | None
    # Whether the array is the transpose of these.
    is_transposed: bool
    # For each row of the values, which row of the array it is.
    order: jax.Array | None


class StoredArray:
    """Narrow values with their scales."""

    # See `Format.sizes`. None stands for the present sizes.
    _made_for: tuple[int, ...] | None = None
    # See `Format.optional`.
    _optional: tuple[str, ...] = ()

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block: tuple[int, int],
        zero_point: ArrayLike | None = None,
        *,
        codebook: ArrayLike | Sequence[float] | None = None,
        tensor_scale: ArrayLike | None = None,
    ) -> None:
        self._block, self._is_transposed = as_block(block), False
        optional = {"codebook": codebook, "tensor_scale": tensor_scale}
        children: dict[str, Any] = dict(zip(_CHILDREN, (values, scale, zero_point), strict=True))
        children |= {name: child for name, child in optional.items() if child is not None}
        if not isinstance(values, jax.P | jax.sharding.Sharding):
            children = _checked(self._block, children)
        self._optional, self._stored = tuple(children)[len(_CHILDREN) :], tuple(children.values())

    @property
    def values(self) -> jax.Array:
        return self._oriented(self._stored[0])

    @property
    def scale(self) -> jax.Array:
        return self._oriented(self._stored[1])

    @property
    def zero_point(self) -> jax.Array | None:
        return None if self._stored[2] is None else self._oriented(self._stored[2])

    @property
    def codebook(self) -> jax.Array | None:
        """`[..., 16]`, with the batch axes of the values."""
        return self._children.get("codebook")

    @property
    def tensor_scale(self) -> jax.Array | None:
        """One number for each matrix."""
        return self._children.get("tensor_scale")

    @property
    def order(self) -> jax.Array | None:
        """For a checkpoint's layer with act-order, the input that each place along K belongs to."""
        return self._children.get("order")

    @property
    def block(self) -> tuple[int, int]:
        return self._block[::-1] if self._is_transposed else self._block

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self._stored[0].shape)
        return shape[:-2] + shape[-2:][:: -1 if self._is_transposed else 1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The dtype that `dequantize()` returns by default."""
        return BFLOAT16

    @property
    def mT(self) -> Self:
        """With its last two axes swapped. No data moves."""
        return self.tree_unflatten(
            replace(self._format, is_transposed=not self._is_transposed), self._stored
        )

    @property
    def T(self) -> Self:
        """The transpose of a matrix. No data moves."""
        if self.ndim != 2:
            raise ValueError(
                f".T would reverse all axes of a QuantizedArray of shape {self.shape}, but its "
                "blocks must stay in the last two. To swap those, use .mT."
            )
        return self.mT

    def dequantize(self, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
        """The array that it stands for. All its floats but the values get gradients."""
        wanted = as_float_dtype(dtype)
        parts = parts_of(self)
        dense = dequantize(parts.block, wanted, parts.extra, *parts.arrays)
        if parts.order is not None:
            dense = with_sharding_of(dense, _unsorted)(dense, parts.order)
        return self._oriented(dense)

    @property
    def _children(self) -> dict[str, Any]:
        return dict(zip((*_CHILDREN, *self._optional), self._stored, strict=True))

    @property
    def _format(self) -> Format:
        sizes = _matrix_sizes(self._stored[0])
        is_cut = _cut_axis(self._block, self._made_for, sizes) is not None
        is_cut = is_cut or _cuts_order(self._optional, self._made_for, sizes)
        sizes = self._made_for if is_cut else sizes
        return Format(self._block, self._is_transposed, sizes, is_cut, self._optional)

    def _oriented(self, array: jax.Array) -> jax.Array:
        return array.mT if self._is_transposed else array

    def __repr__(self) -> str:
        arguments = [f"{name}={child!r}" for name, child in self._children.items()]
        arguments.insert(2, f"block={self._block}")
        return f"QuantizedArray({', '.join(arguments)})" + ".mT" * self._is_transposed

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = self._children.items()
        return [(jax.tree_util.GetAttrKey(name), child) for name, child in children], self._format

    @classmethod
    def tree_unflatten(cls, static: Format, leaves: Sequence[Any]) -> Self:
        """Checks nothing, as JAX passes any objects for leaves."""
        array = object.__new__(cls)
        array._block, array._is_transposed = static.block, static.is_transposed
        array._made_for, array._optional = static.sizes, static.optional
        array._stored = tuple(leaves)
        return array


def with_order(array: Stored, order: jax.Array) -> Stored:
    """Says that stored row `i` is row `order[i]` of the array. `order` must be a permutation."""
    static = replace(array._format, optional=(*array._optional, "order"))
    return array.tree_unflatten(static, (*array._stored, order))


def _cuts_order(
    optional: Sequence[str], before: tuple[int, ...] | None, now: tuple[int, ...] | None
) -> bool:
    """Whether the rows that an order counts were divided or joined."""
    return "order" in optional and before is not None and now is not None and before[0] != now[0]


def _unsorted(dense: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.take_along_axis(dense, jnp.argsort(order)[..., None], -2)


def parts_of(array: StoredArray) -> Parts:
    """The arrays are checked again, as a transformation may have replaced them."""
    static = array._format
    checked = _checked(static.block, array._children)
    _check_whole_blocks(static, checked["values"].shape)
    own = {name: as_array(name, child) for name, child in checked.items() if child is not None}
    values, scale, order = own.pop("values"), own.pop("scale"), own.pop("order", None)
    for name in {"codebook", "tensor_scale"} & own.keys():
        own[name] = lax.expand_dims(own[name], [values.ndim - 2, values.ndim - 1])
    is_kept = len(own) == 1 and keeps_tensor_scale(values.dtype, scale.dtype)
    if "tensor_scale" in own and not is_kept:
        scale = scale.astype(FLOAT32) * own.pop("tensor_scale").astype(FLOAT32)
    values = lax.stop_gradient(values) if is_float(values.dtype) else values
    extra: Any = next(iter(own), None)
    block = block_lengths(values.shape, static.block)
    return Parts((values, scale, *own.values()), block, extra, static.is_transposed, order)


def _check_whole_blocks(static: Format, shape: tuple[int, ...]) -> None:
    if _cuts_order(static.optional, static.sizes, shape[-2:]) and static.sizes:
        raise ValueError(
            f"values has {shape[-2]} inputs, but its act-order permutes {static.sizes[0]}. It was "
            "divided or joined along them, as by shard_map. Shard its outputs instead."
        )
    if static.is_cut and static.sizes:
        axis = _cut_axis(static.block, static.sizes, shape[-2:]) or 0
        raise ValueError(
            f"values has {shape[axis - 2]} {('rows', 'columns')[axis]}, but its scales were made "
            f"for {static.sizes[axis]} in blocks of {static.block[axis]}. It was divided or joined "
            "within a block, as by shard_map, so some values would get another block's scale. Give "
            f"each device a multiple of {static.block[axis]}, or shard another axis."
        )


def block_lengths(shape: Sequence[Any], block: tuple[int, int]) -> tuple[int, ...]:
    pairs = zip(shape, (*[1] * (len(shape) - 2), *block), strict=True)
    return tuple(WHOLE if isinstance(n, int) and 0 < n <= own != 1 else own for n, own in pairs)


def as_block(block: Any) -> tuple[int, int]:
    given = block.tolist() if isinstance(block, np.ndarray) else block
    lengths = list(given) if isinstance(given, tuple | list) else []
    if len(lengths) != 2 or any(
        isinstance(own, bool) or not isinstance(own, numbers.Integral) for own in lengths
    ):
        raise TypeError(f"block is {block!r}, but must be two integers: (rows, columns).")
    if min(lengths) < 1:
        raise ValueError(f"block is {block!r}, but both must be at least 1.")
    return int(lengths[0]), int(lengths[1])


def dtype_or_none(dtype: Any) -> DType | None:
    try:
        return None if dtype is None else np.dtype(jnp.dtype(dtype))
    except TypeError:
        return None


def as_float_dtype(dtype: Any) -> DType:
    wanted = dtype_or_none(dtype)
    if wanted is None or not is_float(wanted):
        raise TypeError(f"dtype is {dtype!r}, but must be a floating dtype.")
    return wanted


def _as_leaf(name: str, value: Any) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)


def _as_floats(name: str, value: Any) -> Any:
    is_python = type(value) is int or isinstance(value, list | tuple)
    array = _as_leaf(name, jnp.asarray(value, float) if is_python else value)
    if not is_float(array.dtype):
        raise TypeError(f"{name} is {array.dtype}, but must hold floats.")
    return array


def _fitted(name: str, array: Any, shape: tuple[Any, ...], need: str, each: int = 1) -> Any:
    """Gives all blocks or matrices an array that has only `each` numbers."""
    if array.shape == shape:
        return array
    if math.prod(array.shape) == each and isinstance(array, jax.Array):
        return jnp.broadcast_to(array.reshape(shape[-1:] if each > 1 else ()), shape)
    raise ValueError(f"{name} has shape {array.shape}, but {need}")


def _checked(block: tuple[int, int], children: dict[str, Any]) -> dict[str, Any]:
    values = _as_leaf("values", children["values"])
    if values.dtype not in SCALED:
        raise TypeError(f"values is {values.dtype}, but must be {VALUE_NAMES}.")
    if values.ndim < 2:
        raise ValueError(f"values has shape {values.shape}, but must have at least two axes.")
    counts = block_counts(values.shape, block_lengths(values.shape, block))
    batch = values.shape[:-2]
    need = f"values of shape {values.shape} in blocks of {block} need the shape {counts}."
    if jax.sharding.get_abstract_mesh().manual_axes:
        need += " Under shard_map, each device must get whole blocks, with their scales."

    checked = children | {"values": values}
    checked["scale"] = _fitted("scale", _as_floats("scale", children["scale"]), counts, need)
    if (zero_point := children["zero_point"]) is not None:
        is_small = type(zero_point) is int and abs(zero_point) < 128
        zero_point = _as_leaf("zero_point", np.int8(zero_point) if is_small else zero_point)
        if not (is_float(zero_point.dtype) or jnp.issubdtype(zero_point.dtype, jnp.integer)):
            raise TypeError(f"zero_point is {zero_point.dtype}, but must hold integers or floats.")
        checked["zero_point"] = _fitted("zero_point", zero_point, counts, need)
    if "codebook" in children:
        if values.dtype != UINT4:
            raise TypeError(f"values is {values.dtype}, but must be uint4 to index a codebook.")
        if zero_point is not None:
            raise ValueError("codebook and zero_point are both given. Pass only one of them.")
        codebook, shape = _as_floats("codebook", children["codebook"]), (*batch, CODEBOOK_ENTRIES)
        need = f"must be {CODEBOOK_ENTRIES} numbers, or so many for each matrix: {shape}."
        checked["codebook"] = _fitted("codebook", codebook, shape, need, CODEBOOK_ENTRIES)
    if "tensor_scale" in children:
        tensor_scale = _as_floats("tensor_scale", children["tensor_scale"])
        if tensor_scale.shape == (*batch, 1, 1) and isinstance(tensor_scale, jax.Array):
            tensor_scale = tensor_scale.squeeze((-2, -1))
        need = f"must be one number, or one for each matrix: {batch}."
        checked["tensor_scale"] = _fitted("tensor_scale", tensor_scale, batch, need)
    return checked
