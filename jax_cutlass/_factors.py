"""Turns the factors that users pass, arrays or quantised ones, into inputs of the primitive."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cutlass._arguments import as_array
from jax_cutlass._base.dtypes import BFLOAT16, DType, bits, is_float
from jax_cutlass._base.labels import Axes, Labels, drop_unit_axes, labels_of
from jax_cutlass._base.placement import with_sharding_of
from jax_cutlass._primitive.gemm_spec import Scaling
from jax_cutlass._primitive.quantized import as_inputs
from jax_cutlass._stored_array import StoredArray, parts_of

FactorLike = ArrayLike | StoredArray
Factor = jax.Array | StoredArray


def as_factor(name: str, value: Any) -> Factor:
    return value if isinstance(value, StoredArray) else as_array(name, value)


def as_dense(factor: Factor, dtype: DType) -> jax.Array:
    """Dequantises a quantised factor to this dtype, and leaves any other as it is."""
    return factor.dequantize(dtype) if isinstance(factor, StoredArray) else factor


def as_matrices(b: Any, epilogue: Any, name: str = "b", **single_only: Any) -> list[Factor]:
    """`b`, or each of a pair."""
    if not isinstance(b, tuple | list):
        return [as_factor(name, b)]
    if len(b) != 2:
        raise ValueError(
            f"{name} is a sequence of {len(b)}, but must be an array or a pair of arrays."
        )
    pair = [as_factor(f"{name}[{index}]", matrix) for index, matrix in enumerate(b)]
    dtypes = {own.dtype for own in pair if not isinstance(own, StoredArray)}
    if pair[0].shape != pair[1].shape or len(dtypes) > 1:
        first, second = (
            f"{'quantised' if isinstance(own, StoredArray) else own.dtype}{list(own.shape)}"
            for own in pair
        )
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
        if not isinstance(own, StoredArray):
            return own
        is_wide = is_float(other.dtype) and bits(other.dtype) >= 16
        return jax.ShapeDtypeStruct(own.shape, other.dtype if is_wide else BFLOAT16)

    b = next((own for own in matrices if isinstance(own, StoredArray)), matrices[0])
    return beside(a, b), beside(b, a)


@dataclass(frozen=True)
class Side:
    """A, or all the Bs."""

    labels: Labels
    scaling: Scaling | None
    # For each factor: its values, and then any arrays of its scaling.
    factors: list[tuple[jax.Array, ...]]


def sides_of(
    a: Factor, matrices: Sequence[Factor], dtypes: Sequence[DType], axes: Sequence[Axes], k: Labels
) -> tuple[Side, Side]:
    """Returns A's side and the Bs'. `axes` has the labels of each, and `k` those that are summed.

    Where one factor is stored in another order along K, the other is gathered into that order.
    """
    factors, is_sorted = [[a], list(matrices)], [False, False]
    for own, other in [(0, 1), (1, 0)]:
        first, second = factors[own][0], factors[other][0]
        if len(matrices) > 1 or not isinstance(first, StoredArray) or first.order is None:
            continue
        label = axes[own][-1 if parts_of(first).is_transposed else -2]
        if label in k and first.order.ndim == 1 and isinstance(second, jax.Array):
            gather = functools.partial(jnp.take, axis=axes[other].index(label), mode="clip")
            factors[other] = [with_sharding_of(second, gather)(second, first.order)]
            is_sorted[own] = True
    left, right = map(_side, factors, dtypes, axes, is_sorted)
    return left, right


def _side(factors: Sequence[Factor], dtype: DType, axes: Axes, is_sorted: bool) -> Side:
    """A kernel reads both halves of a pair alike. If they differ, XLA dequantises them."""
    stored = [parts_of(own) for own in factors if isinstance(own, StoredArray)]
    formats = {
        (tuple(array.dtype for array in own.arrays), own.block, own.extra, own.is_transposed)
        for own in stored
    }
    is_in_order = is_sorted or all(own.order is None for own in stored)
    if len(stored) == len(factors) and len(formats) == 1 and is_in_order:
        first = stored[0]
        own = (*axes[:-2], axes[-1], axes[-2]) if first.is_transposed else axes
        is_per_matrix = first.extra in ("codebook", "tensor_scale")
        shared = labels_of(own[-2:]) if is_per_matrix else ()
        # A matrix of one element has no label for a codebook's entries.
        if shared or not is_per_matrix:
            scaling = Scaling.along(own, first.block, dtype, first.extra, shared)
            inputs = [as_inputs(scaling, own, parts.arrays) for parts in stored]
            return Side(labels_of(own), scaling, inputs)
    dense = (as_dense(factor, dtype).astype(dtype) for factor in factors)
    return Side(labels_of(axes), None, [(drop_unit_axes(array, axes),) for array in dense])
