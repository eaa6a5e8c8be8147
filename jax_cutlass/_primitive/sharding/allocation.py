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
from jax_cutlass._base.placement import conform, on_each_device
from jax_cutlass._primitive.sharding.assignment import mesh_of
from jax_cutlass._primitive.sharding.auto_axes import describe_shardings, lower_partitioned
from jax_cutlass._primitive.sharding.local_pieces import shard_of


def zeros(_: jax.Array, /, *, types: Sequence[Any]) -> Sequence[jax.Array]:
    return [conform(lax.full(x.shape, 0, x.dtype, sharding=x.sharding), x) for x in types]


# It does not read its one input, but on a mesh the arrays take no memory until that is ready. XLA
# would otherwise allocate the stacks of a backward loop while a head's large arrays are still live.
allocate_p = StagedPrimitive("cutlass_allocate")
allocate_p.spelled_out = zeros
allocate_p.def_abstract_eval(lambda _, *, types: types)


def _allocate(shards: Sequence[Any], awaited: jax.Array) -> Sequence[jax.Array]:
    """XLA runs nothing for the call that `lax.empty` lowers to, even if it is given an operand."""
    shapes = [jax.ShapeDtypeStruct(shard.shape, shard.dtype) for shard in shards]
    # With a call for each array, XLA would merge those of one shape, and then copy the result.
    call = jax.ffi.ffi_call(
        "AllocateBuffer", shapes, custom_call_api_version=2, legacy_backend_config=""
    )
    arrays: Sequence[jax.Array] = lax.platform_dependent(
        awaited,
        cuda=lambda x: list(call(x)),
        default=lambda _: [lax.empty(x.shape, x.dtype) for x in shapes],
    )
    return arrays


def allocate_shards(awaited: jax.Array, *, types: Sequence[Any]) -> Sequence[jax.Array]:
    """For Explicit axes, for one device, and inside `shard_map`."""
    mesh, shards = mesh_of(types), list(map(shard_of, types))
    if not mesh.explicit_axes:
        return list(map(conform, (lax.empty(x.shape, x.dtype) for x in shards), types))
    specs, own = [x.sharding.spec for x in types], jax.typeof(awaited).sharding.spec
    return on_each_device(mesh, functools.partial(_allocate, shards), [awaited], [own], specs)


def lower_auto_allocation(
    count: int, context: Any, values: Sequence[Any], types: Sequence[Any]
) -> Any:
    awaited, *results = (
        ArrayMapping(*(f"array{i}axis{x}" for x in range(aval.ndim)))
        for i, aval in enumerate([*context.avals_in, *types])
    )
    rule = SdyShardingRule((awaited,), tuple(results))
    definition = functools.partial(zeros, types=types)
    return lower_partitioned(definition, rule, _partition, repr(types), count, context, values)


def _partition(devices: Sequence[Any], _: Any, inputs: Any, results: Sequence[Any]) -> Any:
    mesh, specs = describe_shardings(results, devices)
    shardings = [NamedSharding(mesh, spec) for spec in specs]

    def shard(spec: jax.P, whole: Any) -> jax.ShapeDtypeStruct:
        """XLA pads the last shards of an axis that the devices do not divide."""
        counts = (math.prod(mesh.shape[x] for x in jax.tree.leaves(entry)) for entry in spec)
        pairs = itertools.zip_longest(whole.shape, counts, fillvalue=1)
        return jax.ShapeDtypeStruct(tuple(itertools.starmap(divide_up, pairs)), whole.dtype)

    function = functools.partial(_allocate, list(map(shard, specs, results)))
    return mesh, function, shardings, (inputs[0].sharding,)
