"""Says what one device does of a call on pieces of arrays, under Explicit mesh axes.

Each device can work in place unless a window cuts an axis that is sharded. If K is sharded, a sum's
terms all take the first one's sharding, and cross between devices as one partial product.
Inputs are resharded as for any other call, but whole, before a window is cut from them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._base.placement import divided_axes
from jax_cutlass._primitive.core import abstract_results
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.pieces import Call, MisplacedError, Shape, Window
from jax_cutlass._primitive.sharding.assignment import mesh_of
from jax_cutlass._primitive.sharding.per_device import DeviceSplit


def shard_of(aval: Any) -> ShapedArray:
    """Returns the shape and dtype of one device's part of an array."""
    sizes, entries = aval.sharding.mesh.shape, aval.sharding.spec.partitions
    counts = (math.prod(sizes[name] for name in jax.tree.leaves(entry)) for entry in entries)
    return ShapedArray(tuple(n // d for n, d in zip(aval.shape, counts, strict=True)), aval.dtype)


def _division(aval: Any) -> dict[int, Any]:
    return {axis: aval.sharding.spec[axis] for axis in divided_axes(aval)}


def _reshaped(sharding: NamedSharding, shape: Shape, new_shape: Shape) -> NamedSharding:
    """Returns the sharding under which each device keeps its elements through a reshape.

    Raises MisplacedError if there is none, or if it does not divide the new shape evenly.
    """
    # An axis takes the place of the one that has as many elements before it.
    places = {math.prod(new_shape[:axis]): axis for axis in range(len(new_shape))}
    entries: dict[int, Any] = {}
    for axis, entry in enumerate(sharding.spec.partitions):
        if (count := math.prod(sharding.mesh.shape[x] for x in jax.tree.leaves(entry))) > 1:
            place = places.get(math.prod(shape[:axis]))
            if place is None or shape[axis] % count or new_shape[place] % count:
                raise MisplacedError
            entries[place] = entry
    return sharding.update(spec=jax.P(*map(entries.get, range(len(new_shape)))))


def _type_of(window: Window[int], aval: Any) -> Any:
    sharding = _reshaped(aval.sharding, window.range_shape(aval.shape), window.shape)
    return aval.update(shape=window.shape, sharding=sharding)


def placed(window: Window[int], aval: Any, sharding: NamedSharding) -> tuple[Shape, Any]:
    """Returns the shape of a window's shard, and its array's type once it is sharded to match.

    Raises MisplacedError if the window cuts a sharded axis, or if the devices would gather more of
    the array than they need.
    """
    whole = _reshaped(sharding, window.shape, window.range_shape(aval.shape))
    if window.axis is not None:
        given = _division(aval)
        moves = any(whole.spec[axis] != entry for axis, entry in given.items())
        if whole.spec[window.axis] or window.axis in given or (moves and not window.is_read_whole):
            raise MisplacedError
    part = shard_of(ShapedArray(window.shape, aval.dtype, sharding=sharding))
    return part.shape, ShapedArray(aval.shape, aval.dtype, sharding=whole)


@dataclass(frozen=True)
class LocalCall:
    split: DeviceSplit
    # The call on one device's shards. Each window that it reads has an array of its own.
    call: Call[int]
    # The types of those arrays, sharded as the devices need them.
    avals: Sequence[Any]


def local_call(call: Call[int], avals: Sequence[Any], types: Sequence[Any]) -> LocalCall:
    """Raises MisplacedError if a window cuts a sharded axis, or is to hold a sum over devices."""
    inputs = [_type_of(window, avals[window.array]) for window in call.inputs]
    split, mesh = DeviceSplit.of(call.spec, inputs), mesh_of(avals)
    if split.contracted and any(window.axis is not None for window in call.results):
        raise MisplacedError
    arrays: list[Any] = []

    def read(window: Window[int], spec: PartitionSpec) -> Window[int]:
        shape, aval = placed(window, avals[window.array], NamedSharding(mesh, spec))
        arrays.append(aval)
        return replace(window, array=len(arrays) - 1, shape=shape)

    def written(window: Window[int], spec: PartitionSpec) -> Window[int]:
        shape, aval = placed(window, types[window.array], NamedSharding(mesh, spec))
        if _division(aval) != _division(types[window.array]):
            raise MisplacedError
        return replace(window, shape=shape)

    first, *later = (
        tuple(map(read, x, split.input_specs)) for x in (call.inputs, *call.later_terms)
    )
    results = tuple(map(written, call.results, split.result_specs))
    local = Call(call.spec, first, tuple(later), results)
    return LocalCall(split_for(call, split), local, arrays)


def split_for(call: Call[int], split: DeviceSplit) -> DeviceSplit:
    """Keeps `run_shard` from reordering B's axes, where other pieces must lie as B does."""
    is_whole = all(window.axis is None for window in call.spec.named(call.inputs).values[1:])
    return split if is_whole and not call.later_terms else replace(split, gathers_last_axis=False)


def with_spec(
    call: Call[int], types: Sequence[Any], spec: GemmSpec, inputs: Sequence[Any], first: int
) -> tuple[Call[int], tuple[Any, ...]]:
    """Returns a device's call and its results' types, for the spec that `run_shard` asks for.

    That may have more operands and results, for indices and reductions that span devices. Its
    `inputs` are numbered from `first`, and replace all windows that cut nothing. If K is sharded,
    the spec is of bare products, and `types` must be empty.
    """
    results = call.results if types else ()
    added = abstract_results(*inputs, spec=spec)[len(results) :]
    cut = {place: window for place, window in enumerate(call.inputs) if window.axis is not None}
    read = tuple(cut.get(*pair) for pair in enumerate(Window.on_each(inputs, first)))
    written = results + Window.on_each(added, len(types))
    return replace(call, spec=spec, inputs=read, results=written), (*types, *added)
