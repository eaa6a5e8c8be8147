"""Which dtypes multiply, and at what precision."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import (
    BFLOAT16,
    EPILOGUE_DTYPES,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT8,
    QUANTISED,
    DType,
    accumulator_for,
    is_float,
)

_PROMOTED = (*HALVES, FLOAT32, FLOAT64, INT8, *FLOAT8S)

# The operands that each preset describes, and whether float32 may be rounded to TF32.
_PRESETS: dict[str, tuple[tuple[DType, ...], bool]] = {
    "DEFAULT": (_PROMOTED, True),
    "TF32_TF32_F32": ((FLOAT32, *HALVES, *FLOAT8S), True),
    "F32_F32_F32": ((FLOAT32, *HALVES, *FLOAT8S), False),
    "F64_F64_F64": ((FLOAT64,), False),
    "F16_F16_F32": ((FLOAT16,), True),
    "BF16_BF16_F32": ((BFLOAT16,), True),
    "ANY_F8_ANY_F8_F32": (FLOAT8S, True),
}


def operand_dtypes(a: Any, b: Any) -> tuple[DType, DType]:
    """The dtypes that two arrays are multiplied in."""
    for one, other in [(a.dtype, b.dtype), (b.dtype, a.dtype)]:
        if (one in HALVES and other in QUANTISED) or (one in FLOAT8S and other in FLOAT8S):
            return a.dtype, b.dtype
    try:
        common = jnp.result_type(a, b)
    except ValueError:
        common = None
    if common is None or common not in _PROMOTED:
        raise TypeError(
            f"a is {a.dtype} and b is {b.dtype}. They must promote to float16, bfloat16, float32, "
            "float64, int8, float8_e4m3fn or float8_e5m2. The two float8 types may also be mixed, "
            "and float16 or bfloat16 may meet int8, int4, uint4 or float8."
        )
    return common, common


def lax_operand_dtypes(a: DType, b: DType, result: DType) -> tuple[DType, DType]:
    """The dtypes to multiply in, for a `lax` dot of `a` and `b` that gives `result`.

    Raises TypeError if no kernel would give the same values as `lax`.
    """
    refusal = TypeError(f"no kernel multiplies {a} by {b} into {result}")
    try:
        dtypes = operand_dtypes(jax.ShapeDtypeStruct((), a), jax.ShapeDtypeStruct((), b))
    except TypeError:
        raise refusal from None
    accumulator = accumulator_for(*dtypes)
    # Where the dtypes differ, lax casts the factors to the result's dtype and not to a common one.
    promotes_as_lax = dtypes == (a, b) or dtypes[0] == result
    holds_result = result.itemsize <= accumulator.itemsize and result in EPILOGUE_DTYPES
    if not (promotes_as_lax and holds_result) or (is_float(accumulator) and not is_float(result)):
        raise refusal
    return dtypes


def _in_force(precision: Any) -> Any:
    """With JAX's default for None, and a preset for its name."""
    if precision is None:
        precision = getattr(jax.config, "jax_default_matmul_precision", None)
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        precision = lax.DotAlgorithmPreset[precision]
    return precision


def may_use_tf32(precision: Any, a: DType, b: DType) -> bool:
    """Whether `precision` lets float32 be rounded to TF32. Raises ValueError if it is bad."""
    dtype = b if b in HALVES else a
    precision = _in_force(precision)
    if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm):
        dtypes, allowed = _PRESETS.get(getattr(precision, "name", ""), ((), False))
        if dtype not in dtypes:
            usable = [name for name, (dtypes, _) in _PRESETS.items() if dtype in dtypes]
            raise ValueError(
                f"precision is the algorithm {precision}, which jax_cutlass does not implement for "
                f"{dtype}. Use a jax.lax.Precision, or one of {', '.join(usable)}."
            )
        return allowed or dtype != FLOAT32
    pair = precision if isinstance(precision, tuple | list) and len(precision) == 2 else [precision]
    try:
        levels = [lax.Precision(level) for level in pair]
    except (ValueError, TypeError):
        raise ValueError(
            f"precision is {precision!r}. Use a jax.lax.Precision, 'default', 'high' or 'highest', "
            "a pair of those, or a jax.lax.DotAlgorithmPreset."
        ) from None
    return lax.Precision.HIGHEST not in levels or dtype != FLOAT32


def is_precise(precision: Any) -> bool:
    """Whether a valid `precision` asks for the highest, or names an algorithm."""
    precision = _in_force(precision)
    if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm):
        return precision is not lax.DotAlgorithmPreset.DEFAULT
    pair = precision if isinstance(precision, tuple | list) else [precision]
    return lax.Precision.HIGHEST in map(lax.Precision, pair)
