"""Picks how a call reaches one device's kernel, from the kind of mesh axes around it."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType

from jax_cutlass._primitive.auto_axes import lower_auto
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.custom_call import run_kernels
from jax_cutlass._primitive.partition import mesh_of, partitioned_by_xla
from jax_cutlass._primitive.reference import reference
from jax_cutlass._primitive.shard import Split, run_shard
from jax_cutlass._primitive.spec import Spec
from jax_cutlass._runtime.target import Target


def _axes_of_type(mesh: Any, kind: AxisType) -> tuple[str, ...]:
    types = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(axis for axis, own in types if own == kind)


def _auto_size(mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in _axes_of_type(mesh, AxisType.Auto))


def is_left_to_xla(avals: Sequence[Any]) -> bool:
    """Whether Auto axes remain beside others. XLA cannot partition a custom call there."""
    mesh = mesh_of(avals)
    return 1 < _auto_size(mesh) < mesh.size


def lower_sharded(target: Target | None, context: Any, values: Sequence[Any], spec: Spec) -> Any:
    def lower(function: Callable[..., Any], *first: Any) -> Any:
        return mlir.lower_fun(functools.partial(function, *first, spec=spec))(context, *values)

    avals = context.avals_in
    mesh = mesh_of(avals)
    # XLA's CPU runtime has a bfloat16 product with a float32 result for only some orders of axes.
    widens = "cpu" in (context.platforms or context.module_context.platforms)
    if target is None or any(aval.size == 0 for aval in avals):
        return lower(_in_xla, widens)
    if is_left_to_xla(avals):
        warnings.warn(
            f"XLA runs this product, not jax_cutlass: the mesh {mesh} has Auto axes beside Manual "
            "or Explicit ones. Make all of its axes Auto, or none.",
            stacklevel=1,
        )
        return lower(_in_xla, widens)
    if _axes_of_type(mesh, AxisType.Explicit):
        return lower(_over_explicit_axes, mesh)
    axis_context = context.module_context.axis_context
    in_shard_map = isinstance(axis_context, mlir.SPMDAxisContext)
    count = _auto_size(mesh) if in_shard_map else axis_context.num_devices
    if count > 1:
        return lower_auto(target, count, context, values, spec)
    return lower(run_kernels, target)


def _in_xla(widens: bool, *inputs: jax.Array, spec: Spec) -> Sequence[jax.Array]:
    return partitioned_by_xla(functools.partial(reference, spec=spec, widens=widens), spec, inputs)


def _over_explicit_axes(mesh: Any, *inputs: jax.Array, spec: Spec) -> Sequence[jax.Array]:
    def run(*shards: jax.Array, spec: Spec) -> Sequence[jax.Array]:
        return gemm(spec, *shards)

    split = Split.of(spec, list(map(jax.typeof, inputs)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(run_shard, split, run),
            in_specs=split.input_specs,
            out_specs=split.result_specs,
            axis_names=frozenset(_axes_of_type(mesh, AxisType.Explicit)),
            check_vma=False,
        )(*jax.sharding.reshard(inputs, split.input_specs))
