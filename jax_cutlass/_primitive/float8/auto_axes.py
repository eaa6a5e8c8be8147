"""Lets XLA's partitioner divide a quantiser, so that each device has whole blocks."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import NamedSharding

from jax_cutlass._base.labels import Labels
from jax_cutlass._kernels.problem import BLOCK
from jax_cutlass._primitive.float8.quantizer import Quantizer, quantize_p
from jax_cutlass._primitive.sharding.assignment import MeshAxes, axes_by_label, until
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
    axis always does, since nothing else may tell the products how the batch is divided. The copies
    agree with each other, so a sequence that one product leaves divided is divided in all of them.
    """

    def names(labels: Labels) -> list[str]:
        return [f"label{label}" for label in labels]

    def names_in_copies(labels: Labels) -> list[str]:
        prefix = "copied" if quantizer.shares_gather else "label"
        return names(labels[:1]) + [f"{prefix}{label}" for label in labels[1:]]

    inputs: list[list[Any]] = list(map(names, quantizer.operands))
    results: list[list[Any]] = []
    for place, copy in enumerate(quantizer.copies):
        kept = names_in_copies(quantizer.axes.kept(copy.is_transposed))
        summed = quantizer.axes.summed(copy.is_transposed)
        axes_of_k: list[Any] = names_in_copies(summed)
        if math.prod(sizes[label] for label in summed) % BLOCK:
            axes_of_k = [f"padded{place}"]
        elif len(quantizer.axes.parts_of_k(copy.is_transposed)) < len(summed):
            axes_of_k = [CompoundFactor(*names(summed))]
        if copy.has_values:
            results.append([*kept, *axes_of_k])
        if copy.has_blocks:
            results.append([*kept, *axes_of_k[:-1], f"blocks{place}"])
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
    wished = _wishes(quantizer, wishes) if quantizer.shares_gather else ()
    for label, wanted in (pair for pair in wished if pair[0] in assigned):
        assigned[label] = until(assigned[label], {*assigned[label]} - {*wanted})
    parts = {x: math.prod(mesh.shape[axis] for axis in own) for x, own in assigned.items()}
    assigned = {x: own for x, own in assigned.items() if sizes[x] % parts[x] == 0}
    for copy in quantizer.copies:
        blocked = axes.parts_of_k(copy.is_transposed)[-1]
        k = math.prod(sizes[label] for label in blocked)
        keeps_first = k % (parts.get(blocked[0], 1) * BLOCK) == 0
        assigned = {x: own for x, own in assigned.items() if x not in blocked[keeps_first:]}
    specs = quantizer.partition_specs([assigned.get(label, ()) for label in axes.space])
    given, written = ([NamedSharding(mesh, spec) for spec in own] for own in specs)
    return mesh, functools.partial(run, quantizer=quantizer), written, tuple(given)


def _wishes(quantizer: Quantizer, specs: Sequence[Any]) -> Iterator[tuple[int, MeshAxes]]:
    """Yields each inner label of each result, and the mesh axes that XLA wants to divide it by."""
    remaining = iter(specs)
    for copy in quantizer.copies:
        kept = quantizer.axes.kept(copy.is_transposed)
        k = tuple(part[0] for part in quantizer.axes.parts_of_k(copy.is_transposed))
        for along_k in [k] * copy.has_values + [k[:-1]] * copy.has_blocks:
            wished = axes_by_label(kept + along_k, next(remaining))
            yield from ((label, wished.get(label, ())) for label in kept[1:] + along_k[1:])
