"""Restates the sharding constraints on a head's large values in the product's own labels.

Those values will not exist. The arrays around the head's kernels are constrained in their place,
so that each device still works on the tokens and the words that the program gave it.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Axes, Labels, labels_of
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._fusion.analysis.heads import Head
from jax_cutlass._primitive.sharding.assignment import MeshAxes, mesh_axes
from jax_cutlass._primitive.softmax.visits import stored_width


@dataclass(frozen=True)
class Constraints:
    # None if the head has no constraint.
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None
    # The mesh axes of each label. It is whole if it has none, and left to XLA if it is missing.
    axes: Mapping[int, MeshAxes]

    def apply(self, array: jax.Array, labels: Labels) -> jax.Array:
        if self.mesh is None or not labels:
            return array
        if jax.typeof(array).sharding.mesh.empty:
            # Outside `jit`, JAX only constrains an array that is on the mesh, as a copy is.
            array = jnp.copy(array)
        entries = (self.axes.get(label, PartitionSpec.UNCONSTRAINED) or None for label in labels)
        sharding = NamedSharding(self.mesh, PartitionSpec(*entries))
        constrained: jax.Array = lax.with_sharding_constraint(array, sharding)
        return constrained


def constraints_of(head: Head, computed: Iterable[tuple[JaxprEqn, Axes]]) -> Constraints:
    """From the equations that the kernels compute, each with its labels.

    Where constraints disagree, the first to shard a label wins. Raises UnfusableError if the
    kernels could not be divided as that one asks, and so would repeat work on several devices.
    """
    found = [(own, axes) for eqn, axes in computed if (own := constrained_sharding(eqn))]
    if not found:
        return Constraints(None, {})
    mesh, frames = found[0][0].mesh, head.frames
    if any(own.mesh.abstract_mesh != mesh.abstract_mesh for own, _ in found):
        raise UnfusableError
    if len(mesh.auto_axes) < len(mesh.axis_names):
        raise UnfusableError

    # A scale with blocks along one of the product's axes could not be divided as that axis is.
    spec = head.site.spec
    if any(label in spec.space for own in filter(None, spec.scalings) for label, _ in own.blocks):
        raise UnfusableError

    sharded: dict[int, MeshAxes] = {}
    fixed: set[int] = set()
    for sharding, axes in found:
        entries = dict(zip(axes, sharding.spec, strict=False))
        labels = labels_of(axes)
        free = tuple(own for own in labels if entries.get(own) is PartitionSpec.UNCONSTRAINED)
        fixed |= set(frames.own_labels(labels)) - set(frames.own_labels(free))
        for label in labels:
            if label in free or not (wanted := _dividing(entries.get(label), mesh)):
                continue
            own = frames.outermost(label)
            if own not in sharded and set(wanted).isdisjoint(mesh_axes(sharded)):
                sharded[own] = wanted
    for label, wanted in sharded.items():
        size, devices = frames.sizes[label], math.prod(mesh.shape[axis] for axis in wanted)
        padded = stored_width(size) if label == head.site.spec.space[-1] else size
        if size % devices or padded % devices:
            raise UnfusableError
    for factor in head.site.inputs:
        # Whole logits for a few rows are no reason to gather the weights.
        if aval_of(factor.atom).size > head.site.elements:
            fixed -= set(factor.axes)
    return Constraints(mesh, dict.fromkeys(fixed, ()) | sharded)


def _dividing(entry: str | MeshAxes | None, mesh: jax.sharding.Mesh) -> MeshAxes:
    """The mesh axes in a PartitionSpec's entry that have several devices."""
    names = (entry,) if isinstance(entry, str) else entry or ()
    return tuple(name for name in names if mesh.shape[name] > 1)
