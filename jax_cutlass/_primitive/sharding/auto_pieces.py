"""A call on pieces over Auto axes, where XLA chooses the shardings only after tracing.

If a sum's terms turn out to be sharded alike along K, each device runs them as one kernel, and at
most one partial product crosses between devices. Otherwise each term runs by itself, with the
collectives that XLA's dot would need.

XLA gets each window twice: sliced and reshaped, and as the array that it is taken from. If the
shardings allow it, the kernel reads that array in place, and shares any gather of it with its other
readers. Otherwise it reads the slice. XLA removes whichever is not read.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.pieces import (
    Call,
    MisplacedError,
    Passengers,
    Window,
    spec_of_later_term,
    term_by_term,
)
from jax_cutlass._primitive.sharding.auto_axes import (
    lower_partitioned,
    sharding_rule,
    split_as_wished,
)
from jax_cutlass._primitive.sharding.local_pieces import placed, split_for, with_spec
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, Run, run_shard

T = TypeVar("T")
# Computes calls on pieces on one device, as `run(*arrays, calls=calls, types=types)`.
RunPieces = Callable[..., Sequence[jax.Array]]


def lower_auto_pieces(
    runs: tuple[Run, RunPieces],
    identity: str,
    seconds: float | None,
    count: int,
    context: Any,
    values: Sequence[Any],
    call: Call[int],
) -> Any:
    """Lowers a call whose results are whole arrays. The other arguments are as for `lower_auto`."""
    call = replace(call, spec=call.spec.without_rules())
    views = [i for i, x in enumerate(call.read) if x.shape != context.avals_in[x.array].shape]
    wholes = [call.read[place].array for place in views]
    wholes += Passengers(call, range(len(values))).arrays

    def definition(*arrays: jax.Array) -> Sequence[jax.Array]:
        terms = _by_term(call, arrays)
        return [
            *term_by_term(call.spec, terms, [gemm] * len(terms)),
            *Passengers(call, arrays).arrays,
        ]

    def around(partitioned: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
        slices = (window.of(arrays) for window in call.read)
        results = partitioned(*slices, *(arrays[place] for place in wholes))
        written = dict(zip((window.array for window in call.results), results, strict=False))
        return [written[place] for place in range(len(written))] + Passengers(call, results).arrays

    ranks = [context.avals_in[place].ndim for place in wholes]
    rule = sharding_rule(call.spec, len(call.later_terms), ranks, call.passengers)
    partition = functools.partial(_partition, *runs, call, views)
    return lower_partitioned(
        definition, rule, partition, identity, count, context, values, around, seconds
    )


def _by_term(call: Call[int], items: Sequence[T]) -> list[tuple[T, ...]]:
    """Divides a list that starts with an item for each of `call.read` among the call's terms."""
    rest = iter(items)
    return [tuple(next(rest) for _ in term) for term in (call.inputs, *call.later_terms)]


def _partition(
    run: Run,
    run_pieces: RunPieces,
    call: Call[int],
    views: Sequence[int],
    devices: Sequence[Any],
    _: Any,
    inputs: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    """XLA's callback: given the shardings that it wants, returns one device's function and ours."""
    mesh, named, first = split_as_wished(call.spec, devices, inputs, results)
    fixed = replace(call.spec, partition=tuple(first.space.items()))
    later = [DeviceSplit.of(spec_of_later_term(fixed, x), x) for x in _by_term(call, named)[1:]]
    splits = [first, *later]
    windows, specs = _windows(
        call, views, named, [x for split in splits for x in split.input_specs]
    )

    def alone(split: DeviceSplit, spec: GemmSpec, *shards: jax.Array) -> list[jax.Array]:
        return run_shard(replace(split, spec=spec), run, *shards)

    def function(*shards: jax.Array) -> list[jax.Array]:
        passengers = Passengers(call, shards)
        return [*products(shards, passengers), *passengers.arrays]

    def products(shards: Sequence[jax.Array], passengers: Passengers) -> Sequence[jax.Array]:
        terms = _by_term(call, [window.of(shards) for window in windows])
        own, *others = _by_term(call, windows)

        def together(*arrays: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
            local, avals = Call(spec, own, tuple(others)), list(map(jax.typeof, arrays))
            local, types = with_spec(local, (), spec, avals, len(shards))
            return run_pieces(*shards, *arrays, calls=(local,), types=types)

        if all(split.contracted == first.contracted for split in later):
            # A shard may be too short for a kernel's alignment, though the whole is not.
            with contextlib.suppress(MisplacedError):
                return run_shard(split_for(call, first), together, *terms[0], passengers=passengers)
        return term_by_term(first.spec, terms, [functools.partial(alone, x) for x in splits])

    # Passengers enter as their readers want them, since no reduce-scatter forms across a barrier.
    carried = [array.sharding for array in Passengers(call, results).arrays]
    sharding = functools.partial(NamedSharding, mesh)
    given = (*map(sharding, specs[: len(specs) - len(carried)]), *carried)
    return mesh, function, [*map(sharding, first.result_specs), *carried], given


def _windows(
    call: Call[int], views: Sequence[int], inputs: Sequence[Any], wanted: Sequence[PartitionSpec]
) -> tuple[list[Window[int]], list[PartitionSpec]]:
    """Returns where one device finds each of `call.read`, and the sharding of each input.

    `wanted` has the sharding that the kernel needs for each of `call.read`. The arrays of those at
    the places `views` are the next inputs.
    """
    mesh = inputs[0].sharding.mesh.abstract_mesh
    mesh = mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.axis_names))
    windows, specs = [], [each.sharding.spec for each in inputs]
    wholes = {place: whole for whole, place in enumerate(views, len(call.read))}
    for place, (window, spec) in enumerate(zip(call.read, wanted, strict=True)):
        sharding = NamedSharding(mesh, spec)
        found = Window(place, sharding.shard_shape(window.shape))
        if whole := wholes.get(place):
            with contextlib.suppress(MisplacedError):
                shape, aval = placed(window, inputs[whole], sharding)
                found, spec = replace(window, array=whole, shape=shape), aval.sharding.spec
        windows.append(found)
        specs[found.array] = spec
    return windows, specs
