"""`QuantizedArray`: narrow values with a scale for each block. And `quantize`, which makes one."""

import json
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._arguments import as_array, as_flags
from jax_cutlass._base.blocks import WHOLE, block_counts, dequantize, refined
from jax_cutlass._base.dtypes import FLOAT8S, FLOAT32, QUANTISED, UINT4, DType, is_float
from jax_cutlass._base.placement import with_sharding_of

_NAMES = "int8, int4, uint4, float8_e4m3fn or float8_e5m2"
_LEAVES = ("values", "scale", "zero_point")


@dataclass(frozen=True, eq=False)
class _Format:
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

    def __eq__(self, other: object) -> bool:
        """Arrays of any size have one tree structure, but `jit` must trace a cut one afresh."""
        if not isinstance(other, _Format):
            return NotImplemented
        is_known = self.sizes is not None and other.sizes is not None
        cuts = {own.sizes if own.is_cut else None for own in (self, other)}
        is_alike = (self.block, self.is_transposed) == (other.block, other.is_transposed)
        return is_alike and (len(cuts) == 1 or not is_known)

    def __hash__(self) -> int:
        return hash((self.block, self.is_transposed))

    def __repr__(self) -> str:
        return repr((self.block, self.is_transposed, *[self.sizes] * self.is_cut))


def _cut_axis(
    block: tuple[int, int], before: tuple[int, ...] | None, now: tuple[int, ...] | None
) -> int | None:
    """Of the last two axes, one that was divided into equal parts within a block, or so joined."""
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


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """Stands for `(values - zero_point) * scale`, worked out in float32. It is a pytree.

    `cutlass_gemm` and `ragged_dot` take it in the place of a factor, and read it as it is stored.

        w = QuantizedArray(codes, scales, block=(128, 1), zero_point=zeros)

    Args:
        values: `[..., R, C]` in int8, int4, uint4 or float8.
        scale: Floats, `[..., ceil(R / rows), ceil(C / columns)]`, or one number for all blocks.
        block: `(rows, columns)` of the values that share a scale. The last blocks may be partial.
        zero_point: Integers or floats, shaped as `scale` is.
    """

    __module__ = "jax_cutlass"
    # See `_Format.sizes`. None stands for the present sizes.
    _made_for: tuple[int, ...] | None = None

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block: tuple[int, int],
        zero_point: ArrayLike | None = None,
    ) -> None:
        self._block, self._is_transposed = _as_block(block), False
        self._stored: tuple[Any, Any, Any] = (values, scale, zero_point)
        if not isinstance(values, jax.P | jax.sharding.Sharding):
            self._stored = _checked(self._block, *self._stored)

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
    def mT(self) -> "QuantizedArray":
        """With its last two axes swapped. No data moves."""
        return self.tree_unflatten(
            replace(self._format, is_transposed=not self._is_transposed), self._stored
        )

    def dequantize(self, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
        """The array that it stands for. Its scale and a floating zero point get gradients."""
        wanted = _as_dtype(dtype)
        if wanted is None or not is_float(wanted):
            raise TypeError(f"dtype is {dtype!r}, but must be a floating dtype.")
        arrays, block, _ = as_stored(self)
        return self._oriented(dequantize(block, wanted, *arrays))

    @property
    def _format(self) -> _Format:
        sizes = _matrix_sizes(self._stored[0])
        is_cut = _cut_axis(self._block, self._made_for, sizes) is not None
        return _Format(
            self._block, self._is_transposed, self._made_for if is_cut else sizes, is_cut
        )

    def _oriented(self, array: jax.Array) -> jax.Array:
        return array.mT if self._is_transposed else array

    def __repr__(self) -> str:
        values, scale, zero_point = self._stored
        arguments = f"values={values!r}, scale={scale!r}, block={self._block}, {zero_point=}"
        return f"QuantizedArray({arguments})" + ".mT" * self._is_transposed

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = map(jax.tree_util.GetAttrKey, _LEAVES)
        return list(zip(keys, self._stored, strict=True)), self._format

    @classmethod
    def tree_unflatten(cls, static: _Format, leaves: Sequence[Any]) -> "QuantizedArray":
        """Checks nothing, as JAX passes any objects for leaves."""
        array = object.__new__(cls)
        array._block, array._is_transposed = static.block, static.is_transposed
        array._made_for, array._stored = static.sizes, tuple(leaves)
        return array


def _serialized(static: _Format) -> bytes:
    return json.dumps(
        [static.block, static.is_transposed, *[static.sizes] * static.is_cut]
    ).encode()


def _deserialized(text: bytes) -> _Format:
    (rows, columns), is_transposed, *cut = json.loads(text)
    return _Format((rows, columns), is_transposed, tuple(cut[0]) if cut else None, bool(cut))


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_cutlass.QuantizedArray",
    serialize_auxdata=_serialized,
    deserialize_auxdata=_deserialized,
)


def as_stored(array: QuantizedArray) -> tuple[list[jax.Array], tuple[int, ...], bool]:
    """Its arrays, a block's length along each of their axes, and whether it is their transpose.

    The arrays are checked again, as a transformation may have replaced them.
    """
    leaves, static = array.tree_flatten_with_keys()
    checked = _checked(static.block, *(leaf for _, leaf in leaves))
    _check_whole_blocks(static, checked[0].shape)
    arrays = [
        as_array(name, own) for name, own in zip(_LEAVES, checked, strict=True) if own is not None
    ]
    if is_float(arrays[0].dtype):
        arrays[0] = lax.stop_gradient(arrays[0])
    return arrays, _lengths(arrays[0].shape, static.block), static.is_transposed


def _check_whole_blocks(static: _Format, shape: tuple[int, ...]) -> None:
    if static.is_cut and static.sizes:
        axis = _cut_axis(static.block, static.sizes, shape[-2:]) or 0
        raise ValueError(
            f"values has {shape[axis - 2]} {('rows', 'columns')[axis]}, but its scales were made "
            f"for {static.sizes[axis]} in blocks of {static.block[axis]}. It was divided or joined "
            "within a block, as by shard_map, so some values would get another block's scale. Give "
            f"each device a multiple of {static.block[axis]}, or shard another axis."
        )


def _lengths(shape: Sequence[Any], block: tuple[int, int]) -> tuple[int, ...]:
    pairs = zip(shape, (*[1] * (len(shape) - 2), *block), strict=True)
    return tuple(WHOLE if isinstance(n, int) and 0 < n <= own != 1 else own for n, own in pairs)


def _as_block(block: Any) -> tuple[int, int]:
    given = block.tolist() if isinstance(block, np.ndarray) else block
    lengths = list(given) if isinstance(given, tuple | list) else []
    if len(lengths) != 2 or any(
        isinstance(own, bool) or not isinstance(own, numbers.Integral) for own in lengths
    ):
        raise TypeError(f"block is {block!r}, but must be two integers: (rows, columns).")
    if min(lengths) < 1:
        raise ValueError(f"block is {block!r}, but both must be at least 1.")
    return int(lengths[0]), int(lengths[1])


def _as_dtype(dtype: Any) -> DType | None:
    try:
        return None if dtype is None else np.dtype(jnp.dtype(dtype))
    except TypeError:
        return None


def _as_leaf(name: str, value: Any) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else as_array(name, value)


def _checked(
    block: tuple[int, int], values: Any, scale: Any, zero_point: Any
) -> tuple[Any, Any, Any]:
    values = _as_leaf("values", values)
    if values.dtype not in QUANTISED:
        raise TypeError(f"values is {values.dtype}, but must be {_NAMES}.")
    if values.ndim < 2:
        raise ValueError(f"values has shape {values.shape}, but must have at least two axes.")
    counts = block_counts(values.shape, _lengths(values.shape, block))

    is_local = bool(jax.sharding.get_abstract_mesh().manual_axes)
    hint = " Under shard_map, each device must get whole blocks, with their scales." * is_local

    def fitted(name: str, value: Any) -> Any:
        array = _as_leaf(name, value)
        if array.shape == () and isinstance(array, jax.Array):
            return jnp.full(counts, array, array.dtype)
        if array.shape != counts:
            raise ValueError(
                f"{name} has shape {array.shape}, but values of shape {values.shape} in blocks of "
                f"{block} need the shape {counts}." + hint
            )
        return array

    scale = fitted("scale", float(scale) if type(scale) is int else scale)
    if not is_float(scale.dtype):
        raise TypeError(f"scale is {scale.dtype}, but must hold floats.")
    if zero_point is not None:
        is_small = type(zero_point) is int and abs(zero_point) < 128
        zero_point = fitted("zero_point", np.int8(zero_point) if is_small else zero_point)
        if not (is_float(zero_point.dtype) or jnp.issubdtype(zero_point.dtype, jnp.integer)):
            raise TypeError(f"zero_point is {zero_point.dtype}, but must hold integers or floats.")
    return values, scale, zero_point


def quantize(
    x: ArrayLike, dtype: DTypeLike, block: tuple[int, int], *, symmetric: bool = True
) -> QuantizedArray:
    """Rounds each block of `x` to the nearest values of `dtype`, at a float32 scale that spans it.

        w = quantize(weights, "uint4", block=(128, 1), symmetric=False)

    A gradient reaches `x` only through the scales, so this is not for training its values.

    Args:
        x: `[..., R, C]`. A block that holds an infinity or a NaN becomes NaN.
        dtype: int8, int4, uint4 or float8.
        block: `(rows, columns)` of the values that share a scale.
        symmetric: Whether the greatest magnitude becomes 127, 7 or the largest float8. Otherwise
            the integers span a block's range and zero, and there are zero points of `dtype`.
    """
    array, block, narrow = as_array("x", x), _as_block(block), _as_dtype(dtype)
    (symmetric,) = as_flags(symmetric=symmetric)
    if narrow is None or narrow not in QUANTISED:
        raise TypeError(f"dtype is {dtype!r}, but must be {_NAMES}.")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"x is {array.dtype}, but must be real.")
    if array.ndim < 2:
        raise ValueError(f"x has shape {array.shape}, but must have at least two axes.")
    if symmetric and narrow == UINT4:
        raise ValueError("uint4 has no negative values. Pass symmetric=False, or use int4.")
    if not symmetric and narrow in FLOAT8S:
        raise ValueError(f"{narrow} takes no zero point. Leave symmetric=True.")

    def quantized(array: jax.Array) -> list[jax.Array]:
        return _quantized(array.astype(FLOAT32), narrow, _lengths(array.shape, block), symmetric)

    values, scale, *zero_point = with_sharding_of(array, quantized)(array)
    return QuantizedArray(values, scale, block, *zero_point)


def _quantized(
    x: jax.Array, dtype: DType, block: Sequence[int], symmetric: bool
) -> list[jax.Array]:
    limits: Any = (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype)
    most = float(limits.max)
    least = -most if symmetric else float(limits.min)

    def spread(array: jax.Array) -> jax.Array:
        return refined(array, x.shape, block, [1] * x.ndim)

    def nearest(array: jax.Array) -> jax.Array:
        return (array if is_float(dtype) else jnp.round(array)).clip(least, most)

    # On the CPU, a maximum may lose a NaN.
    x = jnp.where(jnp.isnan(x), jnp.inf, x)
    if symmetric:
        scale = _greatest(abs(x), block) / most
    else:
        below = _greatest(-x, block)
        scale = _greatest(x, block) / (most - least) + below / (most - least)
    # A GPU flushes smaller numbers to zero.
    scale = jnp.maximum(scale, np.finfo(np.float32).tiny)
    steps = x / spread(scale)
    if symmetric:
        return [nearest(steps).astype(dtype), scale]
    zero_point = nearest(least + below / scale)
    values = nearest(jnp.round(steps) + spread(zero_point))
    return [values.astype(dtype), scale, zero_point.astype(dtype)]


def _greatest(x: jax.Array, block: Sequence[int]) -> jax.Array:
    """Of each block and zero."""
    lengths = [own or size for own, size in zip(block, x.shape, strict=True)]
    counts = block_counts(x.shape, block)
    padding = [
        (0, n * own - size, 0) for n, own, size in zip(counts, lengths, x.shape, strict=True)
    ]
    shape = [size for pair in zip(counts, lengths, strict=True) for size in pair]
    return lax.pad(x, np.float32(0), padding).reshape(shape).max(range(1, 2 * x.ndim, 2), initial=0)
