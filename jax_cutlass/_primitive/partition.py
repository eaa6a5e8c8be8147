"""Which mesh axes each label is sharded over."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._epilogue.capture import Result
from jax_cutlass._epilogue.program import Labels
from jax_cutlass._primitive.spec import Spec

MeshAxes = tuple[str, ...]
Assignment = Mapping[int, MeshAxes]


def axes_by_label(labels: Labels, spec: PartitionSpec) -> dict[int, MeshAxes]:
    return {
        label: entry if isinstance(entry, tuple) else (entry,)
        for label, entry in zip(labels, spec, strict=False)
        if entry
    }


def assign_space(spec: Spec, input_specs: Sequence[PartitionSpec]) -> dict[int, MeshAxes]:
    """The first input that shards a label decides, unless its mesh axes are taken."""
    if spec.partition is not None:
        return {label: axes for label, axes in spec.partition if label in spec.space}
    assigned: dict[int, MeshAxes] = {}
    for labels, input_spec in zip(spec.inputs, input_specs, strict=True):
        for label, axes in axes_by_label(labels, input_spec).items():
            taken = {axis for others in assigned.values() for axis in others}
            if label in spec.space and label not in assigned and taken.isdisjoint(axes):
                assigned[label] = axes
    return assigned


def spec_for(labels: Labels, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assignment.get(label) for label in labels))


def result_spec(result: Result, assignment: Assignment) -> PartitionSpec:
    return PartitionSpec(*spec_for(result.labels, assignment), *[None] * bool(result.interleave))


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def result_shardings(spec: Spec, avals: Sequence[Any]) -> list[NamedSharding]:
    assignment = assign_space(spec, [aval.sharding.spec for aval in avals])
    return [NamedSharding(mesh_of(avals), result_spec(r, assignment)) for r in spec.results]
