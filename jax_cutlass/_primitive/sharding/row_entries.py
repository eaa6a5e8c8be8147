"""Writes one entry into each row of a matrix that Auto axes shard, with no exchange of the matrix.

XLA partitions a scatter by its indices. If their rows are sharded over the mesh axes that shard the
matrix's columns, as under sequence parallelism, it sends the whole matrix there and back.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.sharding import NamedSharding

from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._primitive.sharding.assignment import axes_by_label, spec_for
from jax_cutlass._primitive.sharding.auto_axes import describe_shardings, lower_partitioned


def set_entries(
    matrix: jax.Array, position: jax.Array, entry: jax.Array, *, axis: int
) -> list[jax.Array]:
    """Each row runs along `axis`. A position outside its row writes nothing."""
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(),
        inserted_window_dims=(axis,),
        scatter_dims_to_operand_dims=(axis,),
        operand_batching_dims=tuple(other for other in range(matrix.ndim) if other != axis),
        scatter_indices_batching_dims=tuple(range(position.ndim)),
    )
    indices, entry = position[..., None], entry.astype(matrix.dtype)
    return [lax.scatter(matrix, indices, entry, numbers, unique_indices=True, mode="drop")]


set_entries_p = StagedPrimitive("cutlass_set_entries")
set_entries_p.spelled_out = set_entries
set_entries_p.def_abstract_eval(lambda matrix, *_, axis: [matrix])


def lower_auto_entries(count: int, context: Any, values: Sequence[Any], axis: int) -> Any:
    names = [f"axis{place}" for place in range(context.avals_in[0].ndim)]
    matrix, rows = ArrayMapping(*names), ArrayMapping(*names[:axis], *names[axis + 1 :])
    rule = SdyShardingRule((matrix, rows, rows), (matrix,))
    definition, partition = (functools.partial(f, axis=axis) for f in (set_entries, _partition))
    return lower_partitioned(definition, rule, partition, f"entries {axis}", count, context, values)


def _partition(
    devices: Sequence[Any], _: Any, inputs: Sequence[Any], results: Any, *, axis: int
) -> tuple[Any, ...]:
    """Leaves the matrix as it is sharded, and brings the positions and the entries to it."""
    mesh, (spec,) = describe_shardings(inputs[:1], devices)
    labels, shape = tuple(range(inputs[0].ndim)), inputs[0].shape
    assigned = {
        label: axes
        for label, axes in axes_by_label(labels, spec).items()
        if shape[label] % math.prod(mesh.shape[name] for name in axes) == 0
    }
    whole, rows = (
        NamedSharding(mesh, spec_for(each, assigned))
        for each in (labels, labels[:axis] + labels[axis + 1 :])
    )

    def function(matrix: jax.Array, position: jax.Array, entry: jax.Array) -> list[jax.Array]:
        if axis in assigned:
            start = lax.axis_index(assigned[axis]) * matrix.shape[axis]
            is_inside = (position >= 0) & (
                position <= min(shape[axis], jnp.iinfo(position.dtype).max)
            )
            position = jnp.where(is_inside, position.astype(start.dtype) - start, -1)
        return set_entries(matrix, position, entry, axis=axis)

    return mesh, function, [whole], (whole, rows, rows)
