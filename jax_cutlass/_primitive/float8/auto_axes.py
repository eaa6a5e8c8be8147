"""Lets XLA's partitioner divide a quantiser, so that each device has whole blocks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import NamedSharding

from jax_cutlass._base.labels import Labels
from jax_cutlass._kernels.problem import BLOCK
from jax_cutlass._primitive.float8.quantizer import Quantizer, quantize_p
from jax_cutlass._primitive.sharding.assignment import axes_by_label, until
from jax_cutlass._primitive.sharding.auto_axes import describe_shardings, lower_partitioned


def lower_auto_quantizer(
    run: Callable[..., Any],
    identity: str,
    count: int,
    context: Any,
    values: Sequence[Any],
    quantizer: Quantizer,
) -> Any:
    """As `lower_auto` does for a product."""
    definition = functools.partial(quantize_p.spelled_out, quantizer=quantizer)
    rule = _sharding_rule(quantizer, quantizer.sizes(context.avals_in))
    partition = functools.partial(_partition, run, quantizer)
    return lower_partitioned(definition, rule, partition, identity, count, context, values)


def _sharding_rule(quantizer: Quantizer, sizes: dict[int, int]) -> SdyShardingRule:
    """A padded K, and one that counts blocks, goes with no other axis.

    If the quantiser shares a gather, its results' inner axes do not go with the factor's either.
    XLA would cut up what it has gathered, such as a sequence, and gather the parts again. The first
    axis always does, since nothing else may tell the products how the batch is divided.
    """

    def names(labels: Labels) -> list[str]:
        return [f"label{label}" for label in labels]

    inputs: list[list[Any]] = list(map(names, quantizer.operands))
    results: list[list[Any]] = []
    for place, copy in enumerate(quantizer.copies):
        kept = names(quantizer.axes.kept(copy.is_transposed))
        if quantizer.shares_gather:
            kept[1:] = (f"copy{place}{name}" for name in kept[1:])
        summed = quantizer.axes.summed(copy.is_transposed)
        k: Any = CompoundFactor(*names(summed)) if summed[1:] else names(summed)[0]
        is_padded = math.prod(sizes[label] for label in summed) % BLOCK
        if copy.has_values:
            results.append([*kept, f"padded{place}" if is_padded else k])
        if copy.has_blocks:
            results.append([*kept, f"blocks{place}"])
        else:
            inputs.append(kept)
    return SdyShardingRule(*(tuple(ArrayMapping(*x) for x in own) for own in (inputs, results)))


def _partition(
    run: Callable[..., Any],
    quantizer: Quantizer,
    devices: Sequence[Any],
    _: Any,
    inputs: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    """It follows the first operand that has every label.

    If it shares a gather, it keeps only those mesh axes that its results have too.
    """
    axes, sizes = quantizer.axes, quantizer.sizes(inputs)
    factor = inputs[quantizer.operands.index(axes.space)]
    mesh, (spec, *wishes) = describe_shardings([factor, *results], devices)
    assigned = axes_by_label(axes.space, spec)
    owners = (own for own in quantizer.copies for _ in range(own.has_values + own.has_blocks))
    for copy, wish in zip(owners, wishes, strict=True) if quantizer.shares_gather else ():
        kept = axes.kept(copy.is_transposed)
        wished = axes_by_label(kept, wish)
        for label in assigned.keys() & kept[1:]:
            assigned[label] = until(assigned[label], {*assigned[label]} - {*wished.get(label, ())})
    parts = {x: math.prod(mesh.shape[axis] for axis in own) for x, own in assigned.items()}
    assigned = {x: own for x, own in assigned.items() if sizes[x] % parts[x] == 0}
    for summed in (axes.summed(copy.is_transposed) for copy in quantizer.copies):
        k = math.prod(sizes[label] for label in summed)
        keeps_first = k % (parts.get(summed[0], 1) * BLOCK) == 0
        assigned = {x: own for x, own in assigned.items() if x not in summed[keeps_first:]}
    specs = quantizer.partition_specs([assigned.get(label, ()) for label in axes.space])
    given, written = ([NamedSharding(mesh, spec) for spec in own] for own in specs)
    return mesh, functools.partial(run, quantizer=quantizer), written, tuple(given)
