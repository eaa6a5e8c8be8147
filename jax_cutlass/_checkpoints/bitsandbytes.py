"""bitsandbytes' 4-bit formats, whose codes and blocks run through the flattened matrix."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jax_cutlass._base.blocks import CODEBOOK_ENTRIES
from jax_cutlass._base.dtypes import UINT4
from jax_cutlass._base.integers import divide_up
from jax_cutlass._checkpoints.folder import Settings, Tensors, parse_object
from jax_cutlass._checkpoints.layers import Layers, layer_of, unpack

_PARTS = (".absmax", ".quant_map")


def read_bitsandbytes(settings: Settings, tensors: Tensors) -> Layers:
    settings.choice("load_in_8bit", [False], False)
    kind = settings.choice("bnb_4bit_quant_type", ["nf4", "fp4"], "fp4")
    ending = f".quant_state.bitsandbytes__{kind}"
    for name in tensors.layers([*_PARTS, ending], ["", *_PARTS, ending]):
        source = name + ending
        state = Settings(parse_object(tensors.take(source, ["uint8"]).tobytes(), source), source)
        shape, length = state.sizes("shape", 2), state.get("blocksize", int)
        if shape is None or length < 1:
            raise ValueError(f"{source} must have a shape and a positive blocksize.")
        n, k = shape
        # The bytes may be stored as any dtype.
        packed = tensors.take(name).reshape(1, -1).view(np.uint8)
        if packed.size != divide_up(n * k, 2):
            raise ValueError(f"{name} has {packed.size} bytes, but must hold {n}x{k} 4-bit codes.")
        codebook = tensors.take(f"{name}.quant_map", ["float32"], [CODEBOOK_ENTRIES])
        scale = _absmax(tensors, name, state, divide_up(n * k, length))
        # Blocks that run on into the next row are cut into pieces that do not.
        piece = length if n == 1 else math.gcd(length, k)
        scale = scale.repeat(length // piece)[: n * divide_up(k, piece)].reshape(n, -1)
        yield name, layer_of(name, _codes(packed, n, k), scale, (1, piece), codebook=codebook)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _codes(packed: Any, n: int, k: int) -> jax.Array:
    return unpack(packed, UINT4, 1, n * k, places=(1, 0)).reshape(n, k)


def _absmax(tensors: Tensors, name: str, state: Settings, count: int) -> np.ndarray:
    """Returns the scales in float32. Nested ones are themselves quantised, around their mean."""
    if "nested_blocksize" not in state.fields:
        return tensors.take(f"{name}.absmax", ["float32"], [count])
    length = max(1, state.get("nested_blocksize", int))
    codes = tensors.take(f"{name}.absmax", ["uint8"], [count])
    codebook = tensors.take(f"{name}.nested_quant_map", ["float32"], [256])
    scale = tensors.take(f"{name}.nested_absmax", ["float32"], [divide_up(count, length)])
    offset = np.float32(state.get("nested_offset", float))
    return codebook[codes] * scale[np.arange(count) // length] + offset
