"""What the groups of a ragged product mean, in XLA's own operations."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import DType
from jax_cutlass._base.labels import Labels, spread, unspread
from jax_cutlass._primitive.gemm_spec import GemmSpec, Ragged
from jax_cutlass._primitive.sharding.assignment import assign_space, mesh_of, spec_for

_ALONG_M = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_ALONG_K = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])


def group_ends(ragged: Ragged, sizes: jax.Array, length: int) -> jax.Array:
    """The row at which each group ends. Negative sizes count as zero, and ends stop at `length`."""
    clipped = sizes.clip(0, length).astype(jnp.uint32)
    axis = ragged.sizes.index(ragged.groups)
    ends = lax.associative_scan(lambda x, y: jnp.minimum(x + y, length), clipped, axis=axis)
    return ends.astype(jnp.int32)


def sizes_within(ragged: Ragged, sizes: jax.Array, start: Any, count: int, total: int) -> jax.Array:
    """Each group's size within the rows `start` to `start + count`, of `total` rows in all."""
    ends = (group_ends(ragged, sizes, total) - start).clip(0, count)
    return jnp.diff(ends, axis=ragged.sizes.index(ragged.groups), prepend=jnp.int32(0))


def owners(ragged: Ragged, sizes: jax.Array, labels: Labels, rows: int) -> jax.Array:
    """The group of each row. Rows beyond the last group get the number of groups."""
    both = (*labels, ragged.groups)
    ends = spread(group_ends(ragged, sizes, rows), ragged.sizes, both)
    return (ends <= spread(jnp.arange(rows, dtype=jnp.int32), (ragged.rows,), both)).sum(-1)


def pooled_labels(spec: GemmSpec) -> Labels:
    """The batch labels that the gradient of experts' weights sums over, besides the rows."""
    if spec.ragged is None or spec.ragged.rows in spec.space:
        return ()
    return tuple(label for label in spec.contracted if label != spec.ragged.rows)


def grouped_operands(spec: GemmSpec) -> list[int]:
    """The operands from which each row takes its group's entry."""
    if spec.ragged is None or spec.ragged.groups in spec.space:
        return []
    return [index for index, labels in enumerate(spec.operands) if spec.ragged.groups in labels]


def labels_by_row(spec: GemmSpec, labels: Labels) -> Labels:
    """An operand's labels once each row has its own copy of its group's entry."""
    assert spec.ragged
    own = {*labels, *spec.ragged.sizes, spec.ragged.rows}
    return tuple(label for label in spec.space if label in own)


def with_zero_group(ragged: Ragged, operand: jax.Array, labels: Labels) -> jax.Array:
    """Appends the entry that the rows beyond the last group take."""
    return jnp.pad(operand, [(0, int(label == ragged.groups)) for label in labels])


def by_row(
    spec: GemmSpec, inputs: Sequence[Any], rows: int | None = None
) -> tuple[GemmSpec, list[Any]]:
    """The same call, with an operand such as a [groups, N] bias expanded to [rows, N]."""
    labels, values = list(spec.operands), list(inputs)
    for index in grouped_operands(spec):
        assert spec.ragged
        count = inputs[0].shape[spec.a.index(spec.ragged.rows)] if rows is None else rows
        own, labels[index] = labels[index], labels_by_row(spec, labels[index])
        look_up: Any = functools.partial(_look_up, spec.ragged, own, labels[index], count)
        avals = list(map(jax.typeof, inputs))
        if axes := mesh_of(avals).explicit_axes:
            placed = spec_for(labels[index], assign_space(spec, avals))
            sharding = jax.NamedSharding(mesh_of(avals), placed)
            look_up = jax.sharding.auto_axes(look_up, axes=axes, out_sharding=sharding)
        place = spec.places.operands[index]
        values[place] = look_up(*spec.named(inputs).group_sizes, inputs[place])
    return replace(spec, operands=tuple(labels)), values


def _look_up(
    ragged: Ragged, labels: Labels, wanted: Labels, rows: int, sizes: jax.Array, operand: jax.Array
) -> jax.Array:
    binned = tuple(ragged.groups if label == ragged.rows else label for label in wanted)
    table = spread(with_zero_group(ragged, operand, labels), labels, binned)
    groups = owners(ragged, sizes, wanted, rows)
    return jnp.take_along_axis(table, groups, wanted.index(ragged.rows), mode="clip")


def ragged_product(
    spec: GemmSpec, a: jax.Array, b: jax.Array, sizes: jax.Array, precision: Any, dtype: DType
) -> jax.Array:
    """A grouped product in `lax`, with the labels `spec.product_labels`."""
    assert spec.ragged
    ragged, pooled = spec.ragged, pooled_labels(spec)
    if pooled:
        apart = replace(spec, space=pooled + spec.space)
        return ragged_product(apart, a, b, sizes, precision, dtype).sum(range(len(pooled)), dtype)
    labels = spec.product_labels
    extents = dict(
        zip(spec.a + spec.b + ragged.sizes, a.shape + b.shape + sizes.shape, strict=True)
    )
    if 0 in extents.values():
        return jnp.zeros([extents[label] for label in labels], dtype)

    def only_in(own: Labels, other: Labels) -> Labels:
        return tuple(x for x in labels if x in own and x not in other + ragged.sizes)

    groups, k, n = (ragged.groups,), spec.contracted, only_in(spec.b, spec.a)
    if ragged.rows in labels:
        m: Labels = (ragged.rows,)
        numbers, of_b, of_result = _ALONG_M, [groups, k, n], m + n
    else:
        m = only_in(spec.a, spec.b)
        numbers, of_b, of_result = _ALONG_K, [k, n], groups + m + n
    outer = tuple(label for label in labels if label not in of_result)

    def merged(array: jax.Array, own: Labels, *runs: Labels) -> jax.Array:
        runs = (outer,) * bool(outer) + runs
        order = sum(runs, ())
        array = jnp.broadcast_to(spread(array, own, order), [extents[label] for label in order])
        return array.reshape([math.prod(extents[label] for label in run) for run in runs])

    def multiply(*arrays: jax.Array) -> jax.Array:
        return lax.ragged_dot_general(arrays[0], arrays[1], arrays[2], numbers, precision, dtype)

    length = extents[ragged.rows]
    result = (jax.vmap(multiply) if outer else multiply)(
        merged(a, spec.a, m, k),
        merged(b, spec.b, *of_b),
        merged(sizes_within(ragged, sizes, 0, length, length), ragged.sizes, groups),
    )
    order = outer + of_result
    return unspread(result.reshape([extents[label] for label in order]), order, labels)
