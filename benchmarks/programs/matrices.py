"""Quantised and adapted weight matrices. Each stands for `w` in `x @ w`."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, drawing

Array = jax.Array

_GROUP = 128


def _quantized(values: Array, axis: int | tuple[int, ...], dtype: str) -> tuple[Array, Array]:
    """Narrow values, and float32 scales that are shared along `axis`."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    values = values.astype(jnp.float32)
    scales = abs(values).max(axis, keepdims=True) / largest
    scaled = values / scales
    return (jnp.round(scaled) if is_integer else scaled).astype(dtype), scales


@dataclass(frozen=True)
class _Int8:
    values: Array
    # One for each column.
    scales: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        values, scales = _quantized(matrix, 0, "int8")
        return cls(values, scales[0].astype(matrix.dtype))


@jax.tree_util.register_dataclass
class Int8ScaledBefore(_Int8):
    def __rmatmul__(self, x: Array) -> Array:
        return x @ (self.values.astype(x.dtype) * self.scales)


@jax.tree_util.register_dataclass
class Int8ScaledAfter(_Int8):
    def __rmatmul__(self, x: Array) -> Array:
        return (x @ self.values.astype(x.dtype)) * self.scales


@jax.tree_util.register_dataclass
class Int8ByInt8(_Int8):
    """Quantises each row of `x` too, and multiplies integers."""

    def __rmatmul__(self, x: Array) -> Array:
        rows, row_scales = _quantized(x, -1, "int8")
        if x.dtype == jnp.float32:
            # For the reference, in which XLA's integer product has come out wrong on a GPU.
            product = rows.astype(x.dtype) @ self.values.astype(x.dtype)
        else:
            product = jnp.matmul(rows, self.values, preferred_element_type=jnp.int32)
        return (product * row_scales * self.scales).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4Groups:
    """Each 128 values of a column share a scale and a zero point."""

    values: Array
    scales: Array
    zero_points: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        groups = matrix.reshape(-1, _GROUP, matrix.shape[1])
        least = groups.min(1, keepdims=True)
        scales = (groups.max(1, keepdims=True) - least) / 15
        zero_points = jnp.round(-least / scales)
        values = (jnp.round(groups / scales) + zero_points).clip(0, 15)
        return cls(values.astype(jnp.uint4).reshape(matrix.shape), scales, zero_points)

    def __rmatmul__(self, x: Array) -> Array:
        groups = self.values.astype(x.dtype).reshape(len(self.scales), _GROUP, -1)
        return x @ ((groups - self.zero_points) * self.scales).reshape(self.values.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Float8Blocks:
    """Each block of 128x128 values shares a float32 scale."""

    values: Array
    scales: Array

    @classmethod
    def of(cls, matrix: Array) -> Self:
        blocks = matrix.reshape(len(matrix) // _GROUP, _GROUP, -1, _GROUP)
        values, scales = _quantized(blocks, (1, 3), "float8_e4m3fn")
        return cls(values.reshape(matrix.shape), scales)

    def __rmatmul__(self, x: Array) -> Array:
        blocks = self.values.astype(jnp.float32).reshape(len(self.scales), _GROUP, -1, _GROUP)
        return x @ (blocks * self.scales).reshape(self.values.shape).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRankAdapted:
    """LoRA: a frozen matrix plus the product of two thin ones."""

    frozen: Array
    a: Array
    b: Array

    def __rmatmul__(self, x: Array) -> Array:
        return x @ self.frozen + 2 * (x @ self.a) @ self.b


def random_adapter(key: Array, frozen: Array, rank: int) -> list[Array]:
    """`a` and `b` for a matrix, or for a stack of them. `b` has moved a little from zero."""
    *stack, k, n = frozen.shape
    a = Normal((*stack, k, rank), scale=k**-0.5)
    b = Normal((*stack, rank, n), scale=0.02)
    return drawing(a, b)(key)
