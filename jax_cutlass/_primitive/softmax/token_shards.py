"""Regroups the token axes of an array as [devices, tokens of one device], and back."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from jax_cutlass._primitive.sharding.assignment import (
    MeshAxes,
    axes_by_label,
    mesh_of,
    under_auto_axes,
)


@dataclass(frozen=True)
class TokenShards:
    """Says how Explicit mesh axes divide the tokens. Without any, all belong to one device."""

    mesh: Any
    shape: tuple[Any, ...]
    # For each token axis, the mesh axes that shard it.
    axes: tuple[MeshAxes, ...]

    @classmethod
    def of(cls, x: jax.Array, *others: jax.Array) -> "TokenShards":
        """Returns the division of the tokens of `x`, whose last axis is the width."""
        aval = jax.typeof(x)
        sharded = axes_by_label(tuple(range(x.ndim)), aval.sharding.spec)
        axes = tuple(sharded.get(axis, ()) for axis in range(x.ndim - 1))
        return cls(mesh_of([aval, *map(jax.typeof, others)]), x.shape[:-1], axes)

    @property
    def mesh_axes(self) -> MeshAxes:
        return sum(self.axes, ())

    @property
    def _counts(self) -> list[int]:
        return [math.prod(self.mesh.shape[axis] for axis in names) for names in self.axes]

    @property
    def _local(self) -> list[Any]:
        return [size // count for size, count in zip(self.shape, self._counts, strict=True)]

    def placed(self, array: jax.Array, *spec: Any) -> jax.Array:
        return self._moved(lambda array: array, array, spec)

    def split(self, array: jax.Array) -> jax.Array:
        rank, rest = len(self.shape), array.shape[len(self.shape) :]
        pairs = sum(zip(self._counts, self._local, strict=True), ())
        order = [
            *range(0, 2 * rank, 2),
            *range(1, 2 * rank, 2),
            *range(2 * rank, rank + array.ndim),
        ]
        shape = (math.prod(self._counts), math.prod(self._local), *rest)

        def regroup(array: jax.Array) -> jax.Array:
            return array.reshape(pairs + rest).transpose(order).reshape(shape)

        return self._moved(regroup, array, (self.mesh_axes,))

    def join(self, array: jax.Array) -> jax.Array:
        rank = len(self.shape)
        order = [axis + half for axis in range(rank) for half in (0, rank)]

        def regroup(array: jax.Array) -> jax.Array:
            return array.reshape(self._counts + self._local).transpose(order).reshape(self.shape)

        return self._moved(regroup, array, self.axes)

    def _moved(self, function: Any, array: jax.Array, spec: tuple[Any, ...]) -> jax.Array:
        if not self.mesh.explicit_axes:
            return function(array)
        sharding = jax.NamedSharding(self.mesh, jax.P(*(entry or None for entry in spec)))
        return under_auto_axes(function, [array], sharding, self.mesh)
