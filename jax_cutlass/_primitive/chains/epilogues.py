"""Runs the epilogues of a chain's results in XLA, where the kernel cannot or a rule needs that."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._base.labels import spread
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum


def finished(spec: ChainSpec, own: Sum, total: jax.Array, inputs: Sequence[Any]) -> jax.Array:
    """Turns the total of a sum into its result."""
    total = total.astype(own.summed_dtype)
    if own.epilogue is None:
        return total
    read, pairs = own.epilogue.inputs("operand"), enumerate(zip(inputs, spec.inputs, strict=True))
    operands = [spread(*pair, own.labels) if place in read else None for place, pair in pairs]
    sizes = dict(zip(own.labels, total.shape, strict=True))
    return jnp.broadcast_to(evaluate(own.epilogue, sizes, [total], operands)[0], total.shape)


def with_epilogues_apart(
    run: Callable[..., Sequence[jax.Array]], *inputs: Any, spec: ChainSpec
) -> list[jax.Array]:
    """Calls `run(bare spec, *inputs)` for the sums alone, and finishes them."""
    sums = [replace(own, dtype=own.summed_dtype, epilogue=None) for own in spec.sums]
    bare, places = spec.pruned(sums)
    results = run(bare, *(inputs[place] for place in places))
    pairs = zip(spec.sums, results, strict=False)
    return [*(finished(spec, *pair, inputs) for pair in pairs), *results[len(sums) :]]
