"""GPTQ and AWQ, which pack unsigned values and zero points into int32, as `[K, N]`."""

import numpy as np

from jax_cutlass._base.dtypes import UINT4, UINT8
from jax_cutlass._base.integers import divide_up
from jax_cutlass._checkpoints.folder import FLOATS, Settings, Tensors
from jax_cutlass._checkpoints.layers import Layers, in_groups, unpack

_MARKS = (".qweight", ".qzeros", ".g_idx")
_PARTS = (".qweight", ".qzeros", ".scales")
# Version 1 subtracts these from each word of zero points, so a 0 borrows from its neighbour.
_ONES = {4: 0x11111111, 8: 0x01010101}
# Where AWQ puts each of eight neighbouring columns.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read_gptq(settings: Settings, tensors: Tensors) -> Layers:
    settings.choice("bits", list(_ONES))
    settings.choice("is_marlin_format", [False], False)
    field = "checkpoint_format" if "checkpoint_format" in settings.fields else "format"
    version = settings.choice(field, ["gptq", "gptq_v2"], "gptq")
    is_scrambled = settings.get("desc_act", bool, False)
    for layer in tensors.layers(_MARKS, _PARTS + (".g_idx",) * is_scrambled):
        words = tensors.take(f"{layer}.qweight", ["int32"], [None, None])
        n = words.shape[1]
        scale = tensors.take(f"{layer}.scales", FLOATS, [None, n])
        zeros = tensors.take(f"{layer}.qzeros", ["int32"], [len(scale), None])
        # The settings may give single layers another width or group size.
        width = 32 * zeros.shape[1] / n
        if width not in _ONES:
            raise ValueError(f"{layer}.qzeros has {width:g} bits for each output, and not 4 or 8.")
        dtype, k = UINT4 if width == 4 else UINT8, len(words) * 32 // int(width)
        if f"{layer}.g_idx" in tensors:
            groups = tensors.take(f"{layer}.g_idx", ["int32", "int64"], [k])
            rows = max(1, int(np.count_nonzero(groups == 0)))
        else:
            groups, rows = None, _group_size(settings, k)
        if version == "gptq":
            zeros += np.int32(_ONES[int(width)])
        values, zero_point = unpack(words, dtype, 0, k), unpack(zeros, dtype, 1, n)
        # Sorting by group makes a copy of its own.
        del words
        yield f"{layer}.weight", in_groups(layer, values, scale, zero_point, (rows, 1), groups)


def read_awq(settings: Settings, tensors: Tensors) -> Layers:
    settings.choice("bits", [4], 4)
    for field in ("version", "format"):
        settings.choice(field, ["gemm"], "gemm")
    for layer in tensors.layers(_MARKS, _PARTS):
        words = tensors.take(f"{layer}.qweight", ["int32"], [None, None])
        k, n = len(words), 8 * words.shape[1]
        rows = _group_size(settings, k)
        scale = tensors.take(f"{layer}.scales", FLOATS, [divide_up(k, rows), n])
        zeros = tensors.take(f"{layer}.qzeros", ["int32"], [len(scale), n // 8])
        values, zero_point = (unpack(own, UINT4, 1, n, _AWQ_PLACES) for own in (words, zeros))
        yield f"{layer}.weight", in_groups(layer, values, scale, zero_point, (rows, 1), None)


def _group_size(settings: Settings, k: int) -> int:
    """-1 stands for all of K."""
    size = settings.get("group_size", int)
    return size if size > 0 else k
