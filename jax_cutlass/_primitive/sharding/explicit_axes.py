"""Explicit mesh axes: the inputs' types say how the call is sharded, and `shard_map` divides it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._base.placement import on_each_device, resharded
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.pieces import Call, Passengers, pieces_p
from jax_cutlass._primitive.sharding.assignment import mesh_of
from jax_cutlass._primitive.sharding.local_pieces import local_call, shard_of, with_spec
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, run_shard


def over_explicit_axes(mesh: Any, *inputs: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
    def run(*shards: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
        return gemm(spec, *shards)

    split = DeviceSplit.of(spec, list(map(jax.typeof, inputs)))
    function = functools.partial(run_shard, split, run)
    return on_each_device(mesh, function, inputs, split.input_specs, split.result_specs)


def as_divided(spec: GemmSpec, inputs: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Shards a call's inputs as each device reads them, which XLA cannot always do by itself."""
    avals = list(map(jax.typeof, inputs))
    if not (mesh := mesh_of(avals)).explicit_axes:
        return tuple(inputs)
    shardings = (jax.NamedSharding(mesh, own) for own in DeviceSplit.of(spec, avals).input_specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return tuple(map(resharded, inputs, shardings))


def pieces_over_explicit_axes(
    mesh: Any, *arrays: jax.Array, calls: Sequence[Call[int]], types: Sequence[Any]
) -> Sequence[jax.Array]:
    """Raises MisplacedError if the devices cannot work in place."""
    local_types, out_specs = tuple(map(shard_of, types)), [aval.sharding.spec for aval in types]
    if len(calls) > 1:
        # Calls share a result only on a mesh of one device.
        bound = functools.partial(pieces_p.bind, calls=calls, types=local_types)
        return on_each_device(mesh, bound, arrays, (jax.P(),) * len(arrays), out_specs)
    local = local_call(calls[0], list(map(jax.typeof, arrays)), types)
    kept_types = () if local.split.contracted else local_types[: len(types) - calls[0].passengers]

    def function(*shards: jax.Array) -> list[jax.Array]:
        passengers = Passengers(calls[0], shards)
        run = functools.partial(_run_in_place, local.call, shards, kept_types)
        inputs = (window.of(shards) for window in local.call.inputs)
        results = run_shard(local.split, run, *inputs, passengers=passengers)
        written = dict(zip((window.array for window in local.call.results), results, strict=True))
        return [written[place] for place in range(len(written))] + passengers.arrays

    carried = Passengers(calls[0], arrays).arrays
    read = (*(arrays[window.array] for window in calls[0].read), *carried)
    in_specs = tuple(aval.sharding.spec for aval in (*local.avals, *map(jax.typeof, carried)))
    return on_each_device(mesh, function, read, in_specs, out_specs)


def _run_in_place(
    call: Call[int],
    shards: Sequence[jax.Array],
    types: Sequence[Any],
    *inputs: jax.Array,
    spec: GemmSpec,
) -> list[jax.Array]:
    """Returns the whole array that holds each result."""
    call, types = with_spec(call, types, spec, list(map(jax.typeof, inputs)), len(shards))
    written = pieces_p.bind(*shards, *inputs, calls=(call,), types=types)
    return [written[window.array] for window in call.results]
