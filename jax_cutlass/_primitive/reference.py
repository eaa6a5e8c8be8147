"""The primitive's definition in XLA's own operations, which other backends run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._epilogue.capture import Result
from jax_cutlass._epilogue.dtypes import FLOAT8S
from jax_cutlass._epilogue.evaluate import evaluate, gather, spread
from jax_cutlass._epilogue.program import Labels
from jax_cutlass._kernels.problem import accumulator_for
from jax_cutlass._primitive.spec import Spec, product_dtype

REDUCERS = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


def reduce(array: jax.Array, operation: str, axes: Sequence[int]) -> jax.Array:
    """Keeps the axes, and the dtype."""
    return REDUCERS[operation](array, axis=tuple(axes), keepdims=True).astype(array.dtype)


def _batch_labels(spec: Spec) -> list[int]:
    return [label for label in spec.product_labels if label in spec.a and label in spec.b]


def dimension_numbers(spec: Spec) -> lax.DotDimensionNumbers:
    def axes(labels: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(spec.a.index, labels)), tuple(map(spec.b.index, labels))

    return axes(spec.contracted), axes(_batch_labels(spec))


def product(spec: Spec, a: jax.Array, b: jax.Array, widens: bool) -> jax.Array:
    """With the labels `spec.product_labels`."""
    accumulator = accumulator_for(a.dtype, b.dtype)
    if widens or a.dtype != b.dtype or a.dtype in FLOAT8S:
        common = accumulator if widens else product_dtype(a.dtype, b.dtype)
        a, b = a.astype(common), b.astype(common)
    precision = lax.Precision.DEFAULT if spec.allows_tf32 else lax.Precision.HIGHEST
    result = lax.dot_general(a, b, dimension_numbers(spec), precision, accumulator)
    batch = _batch_labels(spec)
    free = [label for label in spec.a + spec.b if label not in (*batch, *spec.contracted)]
    return gather(result, (*batch, *free), spec.product_labels)


def lay_out(value: jax.Array, result: Result, sizes: Mapping[int, Any]) -> jax.Array:
    """Turns a program's output, which is spread over the labels of `sizes`, into a result."""
    space: Labels = tuple(sizes)
    value = jnp.broadcast_to(value, tuple(sizes.values()))
    if result.reduction is not None:
        reduced = [axis for axis, label in enumerate(space) if label not in result.labels]
        value = reduce(value, result.reduction, reduced)
    value = gather(value, space, result.labels)
    if result.interleave:
        value = _in_panels(value, result.interleave)
    return value


def _in_panels(columns: jax.Array, width: int) -> jax.Array:
    """From [..., N, M] to [..., N / width, M, width]."""
    *batch, n, m = columns.shape
    sharding = jax.typeof(columns).sharding
    if sharding.spec[-2] and sharding.shard_shape(columns.shape)[-2] % width:
        whole_rows = jax.P(*sharding.spec[:-2], None, sharding.spec[-1])
        columns = jax.sharding.reshard(columns, sharding.update(spec=whole_rows))
    return columns.reshape(*batch, n // width, width, m).swapaxes(-1, -2)


def apply_epilogue(
    spec: Spec, sizes: Mapping[int, Any], products: Sequence[Any], operands: Sequence[Any]
) -> list[jax.Array]:
    """The products have the labels `spec.product_labels`."""
    space = {label: sizes[label] for label in spec.space}
    values = evaluate(
        spec.program,
        space,
        [spread(array, spec.product_labels, spec.space) for array in products],
        [
            spread(array, own, spec.space)
            for array, own in zip(operands, spec.operands, strict=True)
        ],
    )
    return [lay_out(value, r, space) for value, r in zip(values, spec.results, strict=True)]


def reference(*inputs: jax.Array, spec: Spec, widens: bool = False) -> list[jax.Array]:
    """`widens` first casts A and B to the accumulator's dtype, which changes no value."""
    a, matrices, operands = spec.split(inputs)
    products = [product(spec, a, b, widens) for b in matrices]
    sizes = spec.sizes([array.shape for array in inputs])
    return apply_epilogue(spec.without_rules(), sizes, products, operands)
