"""Which mesh axes each label is sharded over."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, get_abstract_mesh

from jax_cutlass._base.labels import Axes, Labels
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.gemm_spec import GemmSpec

MeshAxes = tuple[str, ...]
Assignment = Mapping[int, MeshAxes]


def axes_by_label(labels: Axes, spec: PartitionSpec) -> dict[int, MeshAxes]:
    return {
        label: entry if isinstance(entry, tuple) else (entry,)
        for label, entry in zip(labels, spec.partitions, strict=False)
        if entry and label is not None
    }


def mesh_axes(assignment: Assignment) -> MeshAxes:
    return tuple(itertools.chain(*assignment.values()))


def until(axes: MeshAxes, excluded: Iterable[str]) -> MeshAxes:
    """The mesh axes before the first excluded one. A block along those holds whole finer ones."""
    stops = frozenset(excluded)
    return tuple(itertools.takewhile(lambda axis: axis not in stops, axes))


def assign(
    wishes: Iterable[Assignment], units: Mapping[int, Any], mesh: Any, taken: MeshAxes = ()
) -> dict[int, MeshAxes]:
    """Gives mesh axes to the labels in `units`, which holds their sizes.

    Each wish maps labels to mesh axes, and the first wish for a label counts. The label gets the
    leading axes of that wish which are neither `taken` nor assigned already, and divide its size.
    """
    assigned: dict[int, MeshAxes] = {}
    for wish in wishes:
        for label, wanted in wish.items():
            if label in units and label not in assigned:
                axes = until(wanted, taken + mesh_axes(assigned))
                while axes and units[label] % math.prod(mesh.shape[axis] for axis in axes):
                    axes = axes[:-1]
                assigned |= {label: axes} if axes else {}
    return assigned


def input_wishes(spec: GemmSpec, inputs: Sequence[Any]) -> list[dict[int, MeshAxes]]:
    """How each input is sharded now, as a map from its labels to mesh axes."""
    return list(map(axes_by_label, spec.inputs, (value.sharding.spec for value in inputs)))


def assign_space(
    spec: GemmSpec, inputs: Sequence[Any], preferred: Sequence[Assignment] = ()
) -> dict[int, MeshAxes]:
    """How the results are sharded. The inputs need only a shape and a NamedSharding."""
    sizes = spec.sizes([value.shape for value in inputs])
    units = {label: sizes[label] for label in spec.space}
    if spec.ragged:
        units.pop(spec.ragged.groups, None)
    for result in spec.results:
        if result.interleave:
            units[result.labels[-2]] //= result.interleave
    fixed = None if spec.partition is None else [dict(spec.partition)]
    wishes = fixed or input_wishes(spec, inputs)
    return assign([*preferred, *wishes], units, mesh_of(inputs))


def pinned(spec: GemmSpec, avals: Sequence[Any], preferred: Sequence[Assignment] = ()) -> GemmSpec:
    """Fixes the results' sharding, so that it no longer follows from the inputs."""
    space = assign_space(spec, avals, preferred)
    # Off an Explicit mesh there is nothing to fix, and equal calls stay equal.
    return replace(spec, partition=tuple(space.items())) if space else spec


def assign_contracted(
    spec: GemmSpec, inputs: Sequence[Any], space: Assignment
) -> dict[int, MeshAxes]:
    """How K is sharded.

    Where A and B agree, nothing moves before the product, even if a result wants the same mesh
    axes. Otherwise K takes only free axes, so a fully sharded weight is gathered.
    """
    sizes = spec.sizes([value.shape for value in inputs])
    units = {label: sizes[label] for label in spec.contracted}
    in_a, in_b, *_ = input_wishes(spec, inputs)
    mesh = mesh_of(inputs)
    agreed = assign([{k: axes for k, axes in in_a.items() if in_b.get(k) == axes}], units, mesh)
    others = {label: size for label, size in units.items() if label not in agreed}
    found = agreed | assign([in_a, in_b], others, mesh, mesh_axes(space) + mesh_axes(agreed))
    return found if any(mesh.shape[axis] > 1 for axis in mesh_axes(found)) else {}


def spec_for(labels: Labels, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assignment.get(label) or None for label in labels))


def result_spec(result: Result, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*spec_for(result.labels, assignment), *[None] * bool(result.interleave))


def mesh_of(inputs: Sequence[Any]) -> Any:
    meshes = (value.sharding.mesh for value in inputs)
    return next((mesh for mesh in meshes if not mesh.empty), get_abstract_mesh())


def result_shardings(spec: GemmSpec, avals: Sequence[Any]) -> list[NamedSharding]:
    assignment = assign_space(spec, avals)
    return [NamedSharding(mesh_of(avals), result_spec(r, assignment)) for r in spec.results]


def space_sharding(spec: GemmSpec, avals: Sequence[Any]) -> NamedSharding | None:
    """The sharding of an array with the labels `spec.space`. None if no Explicit axis shards it."""
    assignment = assign_space(spec, avals)
    return NamedSharding(mesh_of(avals), spec_for(spec.space, assignment)) if assignment else None


def partitioned_by_xla(
    function: Callable[..., Sequence[jax.Array]], spec: GemmSpec, inputs: Sequence[Any]
) -> Sequence[jax.Array]:
    """Calls a definition of the primitive in `lax`, in which XLA follows any Explicit axes."""
    avals = list(map(jax.typeof, inputs))
    if not mesh_of(avals).explicit_axes:
        return function(*inputs)
    return under_auto_axes(function, inputs, result_shardings(spec, avals))


def under_auto_axes(
    function: Callable[..., Any], inputs: Sequence[Any], shardings: Any, mesh: Any = None
) -> Any:
    """Calls a function with any Explicit axes made Auto, and gives its results these shardings."""
    mesh = mesh_of(list(map(jax.typeof, inputs))) if mesh is None else mesh
    if not mesh.explicit_axes:
        return function(*inputs)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=shardings
        )
        return automatic(*inputs)


def auto_size(mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def has_mixed_axes(avals: Sequence[Any]) -> bool:
    """Whether Auto axes remain beside others. XLA cannot partition a custom call there."""
    mesh = mesh_of(avals)
    # An Explicit axis counts even if it has one device, as the call's types are on its mesh.
    return auto_size(mesh) > 1 and (auto_size(mesh) < mesh.size or bool(mesh.explicit_axes))


def likely_share(aval: Any) -> float:
    """Returns one device's share of an activation, which any Auto axes are taken to divide."""
    mesh, names = aval.sharding.mesh, jax.tree.leaves(aval.sharding.spec.partitions)
    return 1 / (auto_size(mesh) * math.prod(mesh.shape[name] for name in names))
