"""The primitive's definition in XLA's own operations, which other backends run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from jax_cutlass._base.dtypes import FLOAT8S, accumulator_for, product_dtype
from jax_cutlass._base.labels import Labels, spread, unspread
from jax_cutlass._base.placement import broadcast_sharded
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.quantized import dequantized
from jax_cutlass._primitive.ragged import by_row, ragged_product


def _batch_labels(spec: GemmSpec) -> list[int]:
    return [label for label in spec.product_labels if label in spec.a and label in spec.b]


def dimension_numbers(spec: GemmSpec) -> lax.DotDimensionNumbers:
    def axes(labels: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(spec.a.index, labels)), tuple(map(spec.b.index, labels))

    return axes(spec.contracted), axes(_batch_labels(spec))


def product(
    spec: GemmSpec, a: jax.Array, b: jax.Array, *grouping: jax.Array, widens: bool
) -> jax.Array:
    """One bare product in `lax`, unrounded, with the labels `spec.product_labels`."""
    accumulator = accumulator_for(a.dtype, b.dtype)
    if widens or a.dtype != b.dtype or a.dtype in FLOAT8S:
        common = accumulator if widens else product_dtype(a.dtype, b.dtype)
        a, b = a.astype(common), b.astype(common)
    precision = lax.Precision.DEFAULT if spec.allows_tf32 else lax.Precision.HIGHEST
    if grouping:
        return ragged_product(spec, a, b, grouping[0], precision, accumulator)
    result = lax.dot_general(a, b, dimension_numbers(spec), precision, accumulator)
    batch = _batch_labels(spec)
    free = [label for label in spec.a + spec.b if label not in (*batch, *spec.contracted)]
    return unspread(result, (*batch, *free), spec.product_labels)


def _lay_out(value: jax.Array, result: Result, space: Labels) -> jax.Array:
    """Turns a program's output, which has the labels `space`, into a result."""
    if result.reducer is not None:
        reduced = [axis for axis, label in enumerate(space) if label not in result.labels]
        value = lax.expand_dims(result.reducer.reduce(value, tuple(reduced)), reduced)
    value = unspread(value, space, result.labels)
    if result.interleave:
        *batch, n, m = value.shape
        value = value.reshape(*batch, n // result.interleave, result.interleave, m).swapaxes(-1, -2)
    return value


def apply_epilogue(
    spec: GemmSpec,
    sizes: Mapping[int, Any],
    products: Sequence[Any],
    operands: Sequence[Any],
    sharding: NamedSharding | None = None,
    *,
    pins_extrema: bool = True,
) -> list[jax.Array]:
    """The products have the labels `spec.product_labels`. `sharding` is that of `spec.space`.

    The derivative of a maximum finds it by equality. XLA may compute a value twice, rounding
    differently, and then nothing is equal and the gradient is NaN. `pins_extrema` prevents that.
    """
    space = {label: sizes[label] for label in spec.space}
    values = evaluate(
        spec.program,
        space,
        [spread(array, spec.product_labels, spec.space) for array in products],
        [
            spread(array, own, spec.space)
            for array, own in zip(operands, spec.operands, strict=True)
        ],
        sharding,
    )
    values = [
        lax.optimization_barrier(value)
        if pins_extrema and result.reducer and result.reducer.selects
        else value
        for value, result in zip(values, spec.results, strict=True)
    ]
    return [
        _lay_out(broadcast_sharded(value, tuple(space.values()), sharding), result, spec.space)
        for value, result in zip(values, spec.results, strict=True)
    ]


def reference(*inputs: jax.Array, spec: GemmSpec, widens: bool = False) -> list[jax.Array]:
    """The whole call in `lax`.

    `widens` casts A and B to the accumulator's dtype. The CPU needs that, and no value changes.
    """
    spec, arrays = by_row(*dequantized(spec, inputs))
    (a, *matrices), group_sizes, _, operands = spec.named(arrays)
    products = [product(spec, a, b, *group_sizes, widens=widens) for b in matrices]
    sizes = spec.sizes([array.shape for array in arrays])
    return apply_epilogue(spec.without_rules(), sizes, products, operands)
