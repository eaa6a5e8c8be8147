"""`QuantizedArray`: narrow values with a scale for each block. And `dequantize`, for pytrees."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_cutlass._factors import FactorLike
from jax_cutlass._gemm import cutlass_gemm
from jax_cutlass._stored_array import Format, StoredArray, as_float_dtype


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray(StoredArray):
    """Stands for `(codebook[values] or values - zero_point) * scale * tensor_scale`, in float32.

    It is a pytree. `@`, `cutlass_gemm`, `dot_general` and `ragged_dot` read it as it is stored.

        w = QuantizedArray(codes, scales, block=(128, 1), zero_point=zeros)

    Args:
        values: `[..., R, C]` in int8, uint8, int4, uint4, float8 or float4_e2m1fn.
        scale: Floats, `[..., ceil(R / rows), ceil(C / columns)]`, or one number for all blocks.
        block: `(rows, columns)` of the values that share a scale. The last blocks may be partial.
        zero_point: Integers or floats, shaped as `scale` is.
        codebook: 16 floats that uint4 values index, or `[..., 16]` with those of each matrix.
        tensor_scale: One float, or `[...]` with one for each matrix.
    """

    __module__ = "jax_cutlass"
    # NumPy then leaves `array @ self` to `__rmatmul__`.
    __array_ufunc__ = None

    def __matmul__(self, other: FactorLike) -> jax.Array:
        return cutlass_gemm(self, other)

    def __rmatmul__(self, other: FactorLike) -> jax.Array:
        return cutlass_gemm(other, self)


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jax_cutlass.QuantizedArray",
    serialize_auxdata=Format.serialize,
    deserialize_auxdata=Format.deserialize,
)


def dequantize(tree: Any, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Replaces each `QuantizedArray` in a pytree by the array that it stands for.

    Under `fuse`, products then read the stored values, so a model needs no edits:

        jax.jit(fuse(lambda parameters, x: model.apply(dequantize(parameters), x)))
    """
    wanted = as_float_dtype(dtype)

    def is_quantized(node: Any) -> bool:
        return isinstance(node, QuantizedArray)

    def dense(node: Any) -> Any:
        return node.dequantize(wanted) if is_quantized(node) else node

    return jax.tree.map(dense, tree, is_leaf=is_quantized)
