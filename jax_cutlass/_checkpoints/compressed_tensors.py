"""compressed-tensors: packed integers, 8-bit values as they are, NVFP4 and MXFP4.

Its settings assign schemes to layers by the classes of a PyTorch model, which no file records. So
each layer gets the scheme that its tensors fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_cutlass._base.blocks import block_counts
from jax_cutlass._base.dtypes import E4M3, INT4, INT8, INT32, UINT8
from jax_cutlass._base.integers import divide_up
from jax_cutlass._checkpoints.folder import FLOATS, Settings, Tensors
from jax_cutlass._checkpoints.layers import (
    FLOAT8S,
    SCALES,
    Layers,
    as_float4,
    in_groups,
    layer_of,
    unpack,
)
from jax_cutlass._quantized import QuantizedArray

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_MARKS = (".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_global_scale")


@dataclass(frozen=True)
class _Scheme:
    bits: int
    is_symmetric: bool
    # Along N and K. None spans the axis.
    lengths: Sequence[int | None]

    def block(self, shape: Sequence[int]) -> tuple[int, int]:
        n, k = (min(own or size, size) for own, size in zip(self.lengths, shape, strict=True))
        return n, k


def read_compressed_tensors(settings: Settings, tensors: Tensors) -> Layers:
    settings.part("sparsity_config").choice("format", ["dense"], "dense")
    if settings.get("transform_config", dict, None):
        raise ValueError(
            f"{settings.source} has a transform_config, which changes the model itself."
        )
    schemes = _schemes(settings)
    for layer in tensors.layers(_MARKS, [".weight_scale"]):
        name = f"{layer}.weight"
        if name in tensors:
            yield name, _as_it_is(tensors, name, schemes)
        elif tensors.dtype(f"{name}_packed") == UINT8:
            yield name, _float4(tensors, name, schemes)
        else:
            yield name, _packed_integers(tensors, name, schemes)


def _schemes(settings: Settings) -> list[_Scheme]:
    schemes, groups = [], settings.part("config_groups")
    for group in map(groups.part, groups.fields):
        if not (weights := group.part("weights")).fields:
            continue
        (group if group.get("format", str, None) else settings).choice("format", _FORMATS)
        size = weights.get("group_size", int, -1)
        strategy = weights.choice("strategy", _STRATEGIES, "group" if size > 0 else "tensor")
        lengths = {
            "tensor": (None, None),
            "block": weights.sizes("block_structure", 2) or (None, None),
        }.get(strategy, (1, size if size > 0 else None))
        is_symmetric = weights.get("symmetric", bool, True)
        schemes.append(_Scheme(weights.choice("num_bits", [4, 8]), is_symmetric, lengths))
    return schemes


def _scales(
    tensors: Tensors, name: str, shape: Sequence[int], schemes: Sequence[_Scheme]
) -> tuple[np.ndarray, np.ndarray | None, tuple[int, int]]:
    """Returns the scales, any zero points as they are stored, and the block."""
    scale = tensors.take(f"{name}_scale", SCALES)
    scale = scale.reshape(1, 1) if scale.size == 1 else scale
    fitting = [own for own in schemes if block_counts(shape, own.block(shape)) == scale.shape]
    if len(blocks := {own.block(shape) for own in fitting}) != 1:
        raise ValueError(
            f"{name} has shape {list(shape)} and scales of shape {list(scale.shape)}, which fit "
            f"{'several' if blocks else 'none'} of the schemes in config_groups."
        )
    zero_point = None
    if f"{name}_zero_point" in tensors or not any(own.is_symmetric for own in fitting):
        zero_point = tensors.take(f"{name}_zero_point")
        # Early versions store the zeros of a symmetric scheme.
        if all(own.is_symmetric for own in fitting) and not zero_point.any():
            zero_point = None
    return scale, zero_point, blocks.pop()


def _as_it_is(tensors: Tensors, name: str, schemes: Sequence[_Scheme]) -> QuantizedArray:
    values = tensors.take(name, ["int8", *FLOAT8S], [None, None])
    scale, zero_point, block = _scales(tensors, name, values.shape, schemes)
    return layer_of(name, values, scale, block, zero_point)


def _float4(tensors: Tensors, name: str, schemes: Sequence[_Scheme]) -> QuantizedArray:
    values = as_float4(tensors.take(f"{name}_packed", shape=[None, None]))
    scale, zero_point, block = _scales(tensors, name, values.shape, schemes)
    tensor_scale = None
    if scale.dtype == E4M3 or f"{name}_global_scale" in tensors:
        tensor_scale = 1 / tensors.take(f"{name}_global_scale", FLOATS).astype(np.float32)
    return layer_of(name, values, scale, block, zero_point, tensor_scale=tensor_scale)


def _packed_integers(tensors: Tensors, name: str, schemes: Sequence[_Scheme]) -> QuantizedArray:
    """They are transposed, as the kernel reads integers fastest along N."""
    n, k = tensors.take(f"{name}_shape", ["int64", "int32"], [2]).tolist()
    words = tensors.take(f"{name}_packed", ["int32"], [None, None])
    widths = {own.bits for own in schemes if words.shape == (n, divide_up(k * own.bits, 32))}
    if len(widths) != 1:
        raise ValueError(
            f"{name}_packed has shape {list(words.shape)}, which does not fit a weight_shape of "
            f"{[n, k]} and the num_bits in config_groups."
        )
    width = widths.pop()
    dtype = INT4 if width == 4 else INT8
    scale, zeros, block = _scales(tensors, name, (n, k), [x for x in schemes if x.bits == width])
    zero_point: Any = None if zeros is None else zeros.T
    if zeros is not None and zeros.dtype == INT32 and zeros.ndim == 2:
        zero_point = unpack(zeros, dtype, 0, n, transposes=True)
    groups = None
    if f"{name}_g_idx" in tensors:
        groups = tensors.take(f"{name}_g_idx", ["int32", "int64"], [k])
        # Without act-order, it may be filled with -1.
        groups = None if (groups == -1).all() else groups
    values = unpack(words, dtype, 1, k, transposes=True)
    # Sorting by group makes a copy of its own.
    del words
    return in_groups(name, values, scale.T, zero_point, block[::-1], groups)
