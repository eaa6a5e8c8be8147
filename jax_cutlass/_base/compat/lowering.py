"""Reads and adjusts the context that JAX gives a lowering rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

# Whether XLA passes a custom call a pointer into a stack, and not a copy of the slice.
PASSES_SLICES_IN_PLACE = jax.__version_info__ >= (0, 11, 1)


def platforms_of(context: Any) -> Sequence[str]:
    return context.platforms or context.module_context.platforms


def is_for_export(context: Any) -> bool:
    return context.module_context.lowering_parameters.for_export


def devices_outside_shard_map(context: Any) -> int | None:
    """How many devices the program is lowered for. None inside `shard_map`."""
    axis_context = context.module_context.axis_context
    return None if isinstance(axis_context, mlir.SPMDAxisContext) else axis_context.num_devices


def backend_devices(context: Any) -> Sequence[Any]:
    backend = context.module_context.backend
    return backend.devices() if backend else jax.devices()


def lower_with_devices(
    function: Callable[..., Any], context: Any, values: Sequence[Any], devices: Sequence[Any]
) -> Any:
    """Lowers a function that uses `custom_partitioning`.

    That needs the program's devices, which JAX withholds from the rules of third parties.
    """
    with_devices = mlir.ShardingContext(len(devices), tuple(devices))
    inner = context.replace(
        module_context=context.module_context.replace(axis_context=with_devices)
    )
    results = mlir.lower_fun(function)(inner, *values)
    context.set_tokens_out(inner.tokens_out)
    return results
