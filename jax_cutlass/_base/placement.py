"""The parts of an array's type that say where it lies: its sharding and its shard_map axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.jaxprs import aval_of

T = TypeVar("T")


def varying_axes(avals: Iterable[Any]) -> frozenset[str]:
    """The shard_map axes along which any of these differ between devices."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def varying_type(aval: Any, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def varying_over(value: Any, axes: frozenset[str]) -> Any:
    missing = tuple(sorted(axes - varying_axes([jax.typeof(value)]), key=str))
    return lax.pcast(value, missing, to="varying") if missing else value


def shard_shape(sharding: NamedSharding, shape: Sequence[int]) -> tuple[int, ...]:
    """JAX's own method fails on a mesh with some Manual axes."""
    sizes = sharding.mesh.shape
    counts = [math.prod(sizes[name] for name in jax.tree.leaves(x)) for x in sharding.spec]
    return tuple(size // count for size, count in zip_longest(shape, counts, fillvalue=1))


def divided_axes(aval: Any) -> tuple[int, ...]:
    """The axes that Explicit mesh axes divide among more than one device."""
    entries, sizes = aval.sharding.spec.partitions, aval.sharding.mesh.shape
    return tuple(
        axis
        for axis, entry in enumerate(entries)
        if any(sizes[n] > 1 for n in jax.tree.leaves(entry))
    )


def fully_summed(value: Any) -> Any:
    """Completes a sum over devices that is still pending.

    It drops the `reduced` and `unreduced` axes of its sharding, and JAX adds the collective.
    """
    sharding = jax.typeof(value).sharding
    plain = jax.P(*sharding.spec.partitions)
    if plain == sharding.spec:
        return value
    return jax.sharding.reshard(value, sharding.update(spec=plain))


def resharded(value: Any, sharding: NamedSharding | jax.P) -> Any:
    """`jax.sharding.reshard`, but it first gathers a mesh axis that XLA cannot move.

    XLA's partitioner aborts the process if an axis leaves one dimension to share another with an
    axis of a size that is no multiple or divisor of its own, or the reverse, as on a 2x3 mesh.
    """
    given = jax.typeof(value).sharding
    specs = given.spec, sharding.spec if isinstance(sharding, NamedSharding) else sharding
    old, new = ([jax.tree.leaves(entry) for entry in spec.partitions] for spec in specs)
    pairs = itertools.zip_longest(old, new, fillvalue=())
    moved = {x for was, now in pairs for x in was if x not in now} & set(jax.tree.leaves(new))
    sizes = given.mesh.shape
    groups = (sorted(map(sizes.__getitem__, own)) for own in old + new if moved.intersection(own))
    if any(larger % smaller for own in groups for smaller, larger in itertools.pairwise(own)):
        kept = (tuple(itertools.takewhile(lambda x: x not in moved, own)) or None for own in old)
        value = jax.sharding.reshard(value, given.update(spec=jax.P(*kept)))
    return jax.sharding.reshard(value, sharding)


def conform(value: Any, aval: Any) -> Any:
    """Gives a value the sharding and the shard_map axes of a type."""
    if jax.typeof(value).sharding.spec != aval.sharding.spec:
        mesh = (jax.typeof(value) if aval.sharding.mesh.empty else aval).sharding.mesh
        value = resharded(value, aval.sharding.update(mesh=mesh))
    return varying_over(value, varying_axes([aval]))


def within_auto_axes(value: Any, mesh: Any) -> Any:
    """Leaves to XLA those of a value's Explicit axes that this mesh has as Auto ones."""
    given = jax.typeof(value).sharding
    if set(given.mesh.explicit_axes).isdisjoint(mesh.auto_axes):
        return value
    entries = (jax.tree.leaves(entry) for entry in given.spec.partitions)
    kept = (tuple(x for x in own if x in mesh.explicit_axes) or None for own in entries)
    return jax.sharding.reshard(value, NamedSharding(mesh, jax.P(*kept)))


def on_each_device(
    mesh: Any, function: Callable[..., Any], inputs: Sequence[Any], in_specs: Any, out_specs: Any
) -> Sequence[jax.Array]:
    """Reshards the inputs, and calls the function in a `shard_map` over the Explicit axes."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function,
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*map(resharded, inputs, (NamedSharding(mesh, spec) for spec in in_specs)))


def with_sharding_of(like: Any, function: Callable[..., T]) -> Callable[..., T]:
    """Leaves any Explicit axes to XLA, for a function whose results have the rank of `like`.

    Each result is sharded as that array or type is, along the axes whose sizes allow it.
    """
    aval = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)

    def wrapped(*arrays: jax.Array) -> T:
        meshes = (own.sharding.mesh for own in (*map(jax.typeof, arrays), aval))
        if (mesh := next((own for own in meshes if own.explicit_axes), None)) is None:
            return function(*arrays)
        sharding = NamedSharding(mesh, aval.sharding.spec)

        def fitted(result: Any) -> NamedSharding:
            shards = shard_shape(sharding, like.shape)
            entries = zip(sharding.spec, result.shape, like.shape, shards, strict=False)
            kept = (own if n * shard % size == 0 else None for own, n, size, shard in entries)
            return sharding.update(spec=jax.P(*kept))

        plain = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        with jax.sharding.use_abstract_mesh(mesh):
            wanted = jax.tree.map(fitted, jax.eval_shape(function, *plain))
            automatic = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=wanted
            )
            result: T = automatic(*arrays)
            return result

    return wrapped


def broadcast_sharded(
    array: jax.Array, shape: Sequence[Any], sharding: NamedSharding | None
) -> jax.Array:
    """Broadcasts to a shape of the same rank, which is sharded along its axes longer than 1.

    Resharding after a broadcast would be as right, but its transpose gathers the whole cotangent.
    """
    if sharding is None or not any(sharding.spec):
        return jnp.broadcast_to(array, shape)

    def along(sizes: Sequence[Any]) -> NamedSharding:
        entries = zip(sizes, sharding.spec, strict=True)
        return sharding.update(spec=jax.P(*(None if n == 1 else entry for n, entry in entries)))

    array = resharded(array, along(array.shape))
    return lax.broadcast_in_dim(array, shape, range(len(shape)), out_sharding=along(shape))


def broadcast_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Gives arrays of one rank one shape and one sharding, as `select_n` demands.

    Where their shardings conflict, the earlier array's wins.
    """
    shardings = [jax.typeof(array).sharding for array in arrays]
    entries: list[Any] = [None] * len(shardings[0].spec)
    for axis, entry in (pair for own in shardings for pair in enumerate(own.spec.partitions)):
        if not entries[axis] and set(jax.tree.leaves(entry)).isdisjoint(jax.tree.leaves(entries)):
            entries[axis] = entry
    spec = jax.P(*entries)
    common = next((own.update(spec=spec) for own in shardings if any(own.spec)), None)
    shape = lax.broadcast_shapes(*(array.shape for array in arrays))
    return [broadcast_sharded(array, shape, common) for array in arrays]


def only_reshards(eqn: JaxprEqn) -> bool:
    """Whether an equation only says how to divide a finished array, on the mesh where it is."""
    if eqn.primitive.name != "reshard" and not constrained_sharding(eqn):
        return False
    meshes = {aval_of(atom).sharding.mesh for atom in (*eqn.invars, *eqn.outvars)}
    return len(meshes) == 1 and not has_pending_sum(eqn)


def has_pending_sum(eqn: JaxprEqn) -> bool:
    """Whether any of an equation's values has `reduced` or `unreduced` mesh axes."""
    specs = (aval_of(atom).sharding.spec for atom in (*eqn.invars, *eqn.outvars))
    return any(spec.unreduced or spec.reduced for spec in specs)
