"""The dtypes that kernels know, and their C++ names."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT4: DType = np.dtype(jnp.int4)
UINT4: DType = np.dtype(jnp.uint4)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
E2M1: DType = np.dtype(jnp.float4_e2m1fn)
E4M3: DType = np.dtype(jnp.float8_e4m3fn)
E5M2: DType = np.dtype(jnp.float8_e5m2)
E8M0: DType = np.dtype(jnp.float8_e8m0fnu)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(jnp.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)
FLOAT8S = (E4M3, E5M2)
NIBBLES = (INT4, UINT4, E2M1)
# Each of their values is one of bfloat16's, and one of float16's.
QUANTISED = (INT8, INT4, UINT4, *FLOAT8S)
# The same holds for these, which a kernel reads if they come with scales.
SCALED = (*QUANTISED, UINT8, E2M1)
_WIDE = frozenset([FLOAT64, np.dtype(np.int64), np.dtype(np.uint64)])

CPP_NAMES: dict[DType, str] = {
    BOOL: "bool",
    INT4: "Int4",
    UINT4: "UInt4",
    E2M1: "Float4E2M1",
    E4M3: "Float8E4M3",
    E5M2: "Float8E5M2",
    E8M0: "Float8E8M0",
    FLOAT16: "Float16",
    BFLOAT16: "BFloat16",
    FLOAT32: "float",
    FLOAT64: "double",
} | {np.dtype(f"{u}int{width}"): f"{u}int{width}" for u in ("", "u") for width in (8, 16, 32, 64)}

EPILOGUE_DTYPES = frozenset(CPP_NAMES).difference(NIBBLES, [E8M0])


def bits(dtype: DType) -> int:
    return 4 if dtype in NIBBLES else 8 * dtype.itemsize


def as_bytes(nibbles: jax.Array) -> jax.Array:
    """Packs 4-bit values along the last axis, with the first of each two in the low bits."""
    return lax.bitcast_convert_type(nibbles.reshape(*nibbles.shape[:-1], -1, 2), UINT8)


def from_bytes(packed: jax.Array, dtype: DType) -> jax.Array:
    """Unpacks what `as_bytes` returns. On a GPU, neither moves any data."""
    return lax.collapse(lax.bitcast_convert_type(packed, dtype), packed.ndim - 1)


@functools.cache
def is_float(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def is_differentiable(dtype: DType) -> bool:
    """Whether a derivative can pass through it, as it can through complex and extended dtypes."""
    return not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_))


def is_narrow_float(dtype: DType) -> bool:
    return dtype in HALVES or dtype in FLOAT8S


def computed_as(dtype: DType) -> DType:
    """The dtype that a kernel computes a value in: float32 for a narrower float."""
    return FLOAT32 if is_narrow_float(dtype) else dtype


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether both are floats, and a cast from `narrow` to `wide` changes no value."""
    if not (is_float(wide) and is_float(narrow)):
        return False
    own, other = jnp.finfo(wide), jnp.finfo(narrow)
    return bool(own.nexp >= other.nexp and own.nmant >= other.nmant)


@contextmanager
def allowing(dtypes: Iterable[Any]) -> Iterator[None]:
    """Sets JAX up for our own code to compute in these dtypes, whatever the user has set.

    A program may have made 64-bit values inside `with jax.enable_x64()`, which has ended by the
    time that it is transformed or lowered. Strict promotion is a check on the user's code alone.
    """
    with (
        nullcontext() if _WIDE.isdisjoint(dtypes) else jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def accumulator_for(a: DType, b: DType) -> DType:
    """The dtype in which a kernel sums the products of these two."""
    if a == b == INT8:
        return INT32
    return FLOAT64 if a == FLOAT64 else FLOAT32


def product_dtype(a: DType, b: DType) -> DType:
    """The dtype of `cutlass_gemm(a, b)` when nothing else decides it."""
    if a == b:
        return INT32 if a == INT8 else BFLOAT16 if a in FLOAT8S else a
    return a if a in HALVES else b if b in HALVES else BFLOAT16
