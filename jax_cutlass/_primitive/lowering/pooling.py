"""Turns a ragged sum over several batch entries into one over their rows, sorted by group.

That is the gradient of weights that `vmap` shares. Summing the entries' gradients afterwards would
take a copy of every group's weights for each entry.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._base.labels import Labels, spread, unspread
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.quantized import dequantized
from jax_cutlass._primitive.ragged import owners, pooled_labels, sizes_within


def pooled_spec(spec: GemmSpec) -> GemmSpec:
    """The spec after the batch axes that are summed over have been merged into the rows."""
    if spec.ragged is None or not (pooled := pooled_labels(spec)):
        return spec
    ragged = spec.ragged
    # The batch axes that remain and have sizes of their own are each sorted in their own way.
    outer = tuple(x for x in ragged.sizes if x not in (*pooled, ragged.groups))

    def factor(labels: Labels) -> Labels:
        inner = (x for x in labels if x not in (*outer, *pooled, ragged.rows))
        return (*outer, ragged.rows, *inner)

    sizes = (*outer, ragged.groups)
    ragged = replace(ragged, sizes=sizes)
    return replace(spec, a=factor(spec.a), b=factor(spec.b), ragged=ragged, scalings=(None, None))


def pool(spec: GemmSpec, inputs: Sequence[Any]) -> list[Any]:
    """The inputs of `pooled_spec(spec)`."""
    if spec.ragged is None or not (pooled := pooled_labels(spec)):
        return list(inputs)
    ragged, new = spec.ragged, pooled_spec(spec)
    # Sorting the rows breaks up any blocks.
    spec, inputs = dequantized(spec, inputs)
    assert new.ragged
    extents = spec.sizes([array.shape for array in inputs])
    outer, length = new.ragged.sizes[:-1], extents[ragged.rows]
    rows = (*outer, *pooled, ragged.rows)

    def expanded(array: jax.Array, own: Labels, labels: Labels) -> jax.Array:
        return jnp.broadcast_to(spread(array, own, labels), [extents[label] for label in labels])

    def merged(array: jax.Array) -> jax.Array:
        total = math.prod(array.shape[len(outer) : len(rows)])
        return array.reshape(*array.shape[: len(outer)], total, *array.shape[len(rows) :])

    (a, *matrices), (sizes,), _, operands = spec.named(inputs)
    groups = jnp.broadcast_to(owners(ragged, sizes, rows, length), [extents[x] for x in rows])
    order = jnp.argsort(merged(groups), stable=True)

    def sorted_rows(array: jax.Array, own: Labels, wanted: Labels) -> jax.Array:
        inner = wanted[len(outer) + 1 :]
        indices = order.reshape(order.shape + (1,) * len(inner))
        return jnp.take_along_axis(
            merged(expanded(array, own, rows + inner)), indices, len(outer), mode="clip"
        )

    labels = (*outer, *pooled, ragged.groups)
    clipped = expanded(sizes_within(ragged, sizes, 0, length, length), ragged.sizes, labels)
    totals = clipped.sum(range(len(outer), len(labels) - 1), keepdims=True, dtype=jnp.int32)
    return [
        sorted_rows(a, spec.a, new.a),
        *(sorted_rows(b, spec.b, new.b) for b in matrices),
        unspread(totals, labels, new.ragged.sizes),
        *operands,
    ]
