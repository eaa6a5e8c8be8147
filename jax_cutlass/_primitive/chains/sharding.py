"""Divides a chain among devices. Each takes whole widths, and under a softmax whole rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._base.dtypes import INT32
from jax_cutlass._base.placement import on_each_device, shard_shape
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._primitive.chains.core import chain, with_partition
from jax_cutlass._primitive.chains.reference import reference
from jax_cutlass._primitive.chains.spec import ChainSpec
from jax_cutlass._primitive.sharding.assignment import mesh_of, spec_for
from jax_cutlass._primitive.sharding.auto_axes import describe_shardings, lower_partitioned

Run = Callable[..., Sequence[jax.Array]]


def _specs(spec: ChainSpec) -> tuple[list[PartitionSpec], list[PartitionSpec]]:
    """The shardings of the inputs and of the results."""
    axes = dict(spec.partition)
    inputs = [spec_for(labels, axes) for labels in spec.inputs]
    return inputs, [spec_for(labels, axes) for labels, _ in spec.results]


def shard_types(spec: ChainSpec, avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The inputs of one device, over Explicit axes."""
    shardings = (NamedSharding(mesh_of(avals), own) for own in _specs(spec)[0])
    return [
        jax.ShapeDtypeStruct(shard_shape(own, x.shape) if spec.partition else x.shape, x.dtype)
        for own, x in zip(shardings, avals, strict=True)
    ]


def _run_shard(run: Run, spec: ChainSpec, *shards: jax.Array) -> list[jax.Array]:
    """An `iota` counts across the whole array, so each shard's start becomes an operand."""
    axes, sizes = dict(spec.partition), spec.sizes(shards)
    counted = [label for label in spec.program.inputs("index") if label in axes]

    def shift(builder: Builder, node: Node) -> int | None:
        if node.operation != "index" or node.detail not in counted:
            return None
        start = builder.add("operand", (), INT32, len(shards) + counted.index(node.detail))
        return builder.apply("add", builder.add("index", (), INT32, node.detail), start)

    inputs = (*spec.inputs, *[()] * len(counted))
    local = replace(spec, inputs=inputs, program=spec.program.rewritten(shift), partition=())
    starts = [lax.axis_index(axes[label]) * sizes[label] for label in counted]
    results = []
    for (labels, _), result in zip(spec.results, run(*shards, *starts, spec=local), strict=True):
        summed = tuple(name for label in axes if label not in labels for name in axes[label])
        results.append(lax.psum(result, summed) if summed else result)
    return results


def over_explicit_axes(mesh: Any, *inputs: jax.Array, spec: ChainSpec) -> Sequence[jax.Array]:
    function = functools.partial(_run_shard, lambda *shards, spec: chain(spec, *shards), spec)
    return on_each_device(mesh, function, inputs, *_specs(spec))


def lower_auto_chain(
    run: Run, identity: str, count: int, context: Any, values: Sequence[Any], spec: ChainSpec
) -> Any:
    """Lowers a call for `count` devices. `identity` must change whenever `run`'s code would."""

    def names(labels: Sequence[int]) -> tuple[str, ...]:
        return tuple(f"label{label}" for label in labels)

    results = [labels for labels, _ in spec.results]
    # Shardy wants each kind of factor in the order in which the inputs first name them.
    divisible, labels = spec.divisible, dict.fromkeys(x for own in spec.inputs for x in own)
    summed = [x for x in labels if x in divisible and not any(x in own for own in results)]
    rule = SdyShardingRule(
        tuple(ArrayMapping(*names(own)) for own in spec.inputs),
        tuple(ArrayMapping(*names(own)) for own in results),
        reduction_factors=names(summed),
        need_replication_factors=names([x for x in labels if x not in divisible]),
    )
    definition, partition = (
        functools.partial(reference, spec=spec),
        functools.partial(_partition, run, spec),
    )
    return lower_partitioned(definition, rule, partition, identity, count, context, values)


def _partition(
    run: Run, spec: ChainSpec, devices: Sequence[Any], _: Any, inputs: Any, results: Any
) -> tuple[Any, ...]:
    """XLA's callback: given the shardings that it wants, returns one device's function and ours."""
    mesh, wanted = describe_shardings([*inputs, *results], devices)
    spec = with_partition(spec, inputs, mesh, wanted)
    of_inputs, of_results = ([NamedSharding(mesh, x) for x in own] for own in _specs(spec))
    return mesh, functools.partial(_run_shard, run, spec), of_results, tuple(of_inputs)
