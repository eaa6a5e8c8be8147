"""Turns the factors that users pass, arrays or quantised ones, into inputs of the primitive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_cutlass._arguments import as_array
from jax_cutlass._base.blocks import in_kernel_dtype
from jax_cutlass._base.dtypes import BFLOAT16, DType, bits, is_float
from jax_cutlass._base.labels import Axes, Labels, drop_unit_axes, labels_of
from jax_cutlass._primitive.gemm_spec import Scaling
from jax_cutlass._quantized import QuantizedArray, as_stored

FactorLike = ArrayLike | QuantizedArray
Factor = jax.Array | QuantizedArray


def as_factor(name: str, value: Any) -> Factor:
    return value if isinstance(value, QuantizedArray) else as_array(name, value)


def as_matrices(b: Any, epilogue: Any, name: str = "b", **single_only: Any) -> list[Factor]:
    """`b`, or each of a pair."""
    if not isinstance(b, tuple | list):
        return [as_factor(name, b)]
    if len(b) != 2:
        raise ValueError(
            f"{name} is a sequence of {len(b)}, but must be an array or a pair of arrays."
        )
    pair = [as_factor(f"{name}[{index}]", matrix) for index, matrix in enumerate(b)]
    dtypes = {own.dtype for own in pair if not isinstance(own, QuantizedArray)}
    if pair[0].shape != pair[1].shape or len(dtypes) > 1:
        first, second = (f"{getattr(own, 'dtype', 'quantised')}{list(own.shape)}" for own in pair)
        raise ValueError(
            f"{name} is a pair of {first} and {second}, but both must have one shape and dtype."
        )
    if epilogue is None:
        raise ValueError(
            f"{name} is a pair, so epilogue must combine the two products, as in "
            "epilogue=lambda g, u: jax.nn.silu(g) * u."
        )
    for option, value in single_only.items():
        if value is not None:
            raise ValueError(
                f"{option} cannot be used when {name} is a pair. Apply it in the epilogue."
            )
    return pair


def as_multiplied(a: Factor, matrices: Sequence[Factor]) -> tuple[Any, Any]:
    """A and B, with a quantised one as the type that it is dequantised to."""

    def beside(own: Factor, other: Factor) -> Any:
        if not isinstance(own, QuantizedArray):
            return own
        dtype = getattr(other, "dtype", BFLOAT16)
        is_wide = is_float(dtype) and bits(dtype) >= 16
        return jax.ShapeDtypeStruct(own.shape, dtype if is_wide else BFLOAT16)

    b = next((own for own in matrices if isinstance(own, QuantizedArray)), matrices[0])
    return beside(a, b), beside(b, a)


@dataclass(frozen=True)
class Side:
    """A, or all the Bs."""

    labels: Labels
    scaling: Scaling | None
    # For each factor: its values, and then any scale and zero point.
    factors: list[tuple[jax.Array, ...]]


def side_of(factors: Sequence[Factor], dtype: DType, axes: Axes) -> Side:
    """A kernel reads both halves of a pair alike. If they differ, XLA dequantises them."""
    stored = [as_stored(own) for own in factors if isinstance(own, QuantizedArray)]
    formats = {(tuple(x.dtype for x in arrays), *rest) for arrays, *rest in stored}
    if len(stored) < len(factors) or len(formats) > 1:
        dense = (x.dequantize(dtype) if isinstance(x, QuantizedArray) else x for x in factors)
        return Side(
            labels_of(axes), None, [(drop_unit_axes(x.astype(dtype), axes),) for x in dense]
        )

    first, block, is_transposed = stored[0]
    axes = (*axes[:-2], axes[-1], axes[-2]) if is_transposed else axes
    return Side(
        labels_of(axes),
        Scaling.along(axes, block, dtype, has_zero_point=len(first) > 2),
        [tuple(drop_unit_axes(in_kernel_dtype(x), axes) for x in arrays) for arrays, *_ in stored],
    )
