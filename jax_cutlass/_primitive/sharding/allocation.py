"""Uninitialised arrays on a mesh, of which each device allocates only its own shard.

XLA cannot partition `lax.empty`, and would give every device the whole array.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.sharding import NamedSharding

from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.placement import conform
from jax_cutlass._primitive.sharding.assignment import mesh_of
from jax_cutlass._primitive.sharding.auto_axes import describe_shardings, lower_partitioned
from jax_cutlass._primitive.sharding.local_pieces import shard_of


def zeros(_: jax.Array, *, types: Sequence[Any]) -> list[jax.Array]:
    return [conform(lax.full(x.shape, 0, x.dtype, sharding=x.sharding), x) for x in types]


# It ignores its one input, a scalar, without which XLA's partitioner would not call back.
allocate_p = StagedPrimitive("cutlass_allocate")
allocate_p.spelled_out = zeros
allocate_p.def_abstract_eval(lambda _, *, types: types)


def allocate_shards(_: jax.Array, *, types: Sequence[Any]) -> list[jax.Array]:
    """For Explicit axes, for one device, and inside `shard_map`."""

    def allocate() -> list[jax.Array]:
        return [lax.empty(shard.shape, shard.dtype) for shard in map(shard_of, types)]

    mesh = mesh_of(types)
    if mesh.explicit_axes:
        specs, axes = [x.sharding.spec for x in types], frozenset(mesh.explicit_axes)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                allocate, in_specs=(), out_specs=specs, axis_names=axes, check_vma=False
            )()
    return list(map(conform, allocate(), types))


def lower_auto_allocation(
    count: int, context: Any, values: Sequence[Any], types: Sequence[Any]
) -> Any:
    results = ([f"array{i}axis{x}" for x in range(aval.ndim)] for i, aval in enumerate(types))
    rule = SdyShardingRule((ArrayMapping(),), tuple(ArrayMapping(*names) for names in results))
    definition = functools.partial(zeros, types=types)
    return lower_partitioned(definition, rule, _partition, repr(types), count, context, values)


def _partition(devices: Sequence[Any], _: Any, inputs: Any, results: Sequence[Any]) -> Any:
    mesh, specs = describe_shardings(results, devices)
    shardings = [NamedSharding(mesh, spec) for spec in specs]

    def shard(spec: jax.P, whole: Any) -> jax.Array:
        """XLA pads the last shards of an axis that the devices do not divide."""
        counts = (math.prod(mesh.shape[x] for x in jax.tree.leaves(entry)) for entry in spec)
        pairs = itertools.zip_longest(whole.shape, counts, fillvalue=1)
        return lax.empty(tuple(itertools.starmap(divide_up, pairs)), whole.dtype)

    def function(_: jax.Array) -> list[jax.Array]:
        return list(map(shard, specs, results))

    return mesh, function, shardings, (NamedSharding(mesh, jax.P()),)
