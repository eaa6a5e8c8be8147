"""The parts of an array's type that say where it lies: its sharding and its shard_map axes."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax


def varying_axes(avals: Iterable[Any]) -> frozenset[str]:
    """The shard_map axes along which any of these differ between devices."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def varying_type(aval: Any, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def varying_over(value: Any, axes: frozenset[str]) -> Any:
    missing = tuple(sorted(axes - varying_axes([jax.typeof(value)]), key=str))
    return lax.pcast(value, missing, to="varying") if missing else value


def conform(value: Any, aval: Any) -> Any:
    """Gives a value the sharding and the shard_map axes of a type."""
    if jax.typeof(value).sharding.spec != aval.sharding.spec:
        mesh = (jax.typeof(value) if aval.sharding.mesh.empty else aval).sharding.mesh
        value = jax.sharding.reshard(value, aval.sharding.update(mesh=mesh))
    return varying_over(value, varying_axes([aval]))


def broadcast_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Gives arrays of one rank one shape and one sharding, as `select_n` demands."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    entries = zip(*(sharding.spec for sharding in shardings), strict=True)
    spec = jax.P(*(next(filter(None, own), None) for own in entries))
    shape = lax.broadcast_shapes(*(array.shape for array in arrays))
    whole = [lax.broadcast_in_dim(array, shape, range(len(shape))) for array in arrays]
    sharded = next((sharding for sharding in shardings if any(sharding.spec)), None)
    return whole if sharded is None else jax.sharding.reshard(whole, sharded.update(spec=spec))
