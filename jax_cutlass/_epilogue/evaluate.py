"""Runs a scalar program on whole arrays, in JAX's own operations."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._epilogue.graph import bind
from jax_cutlass._epilogue.operations import apply_in_jax, aval_of
from jax_cutlass._epilogue.placement import conform
from jax_cutlass._epilogue.program import Axes, Labels, Program, labels_of
from jax_cutlass._epilogue.scalarize import Rule


def spread(array: Any, labels: Labels, space: Labels) -> jax.Array:
    """Gives an array one axis for each label of the space, of size 1 where it has none."""
    array = lax.transpose(array, [labels.index(label) for label in space if label in labels])
    return lax.expand_dims(array, [i for i, label in enumerate(space) if label not in labels])


def gather(array: jax.Array, space: Labels, labels: Labels) -> jax.Array:
    """The inverse of `spread`."""
    array = lax.squeeze(array, [i for i, label in enumerate(space) if label not in labels])
    kept = [label for label in space if label in labels]
    return lax.transpose(array, [kept.index(label) for label in labels])


def evaluate(
    program: Program, sizes: Mapping[int, Any], products: Sequence[Any], operands: Sequence[Any]
) -> list[jax.Array]:
    """Inputs and outputs are spread over the labels of `sizes`, and broadcast along them."""
    space = tuple(sizes)
    values: list[Any] = []
    for node in program.nodes:
        arguments = [values[number] for number in node.arguments]
        if node.operation == "product":
            value = products[node.detail]
        elif node.operation == "operand":
            value = operands[node.detail]
        elif node.operation == "constant":
            value = jnp.full((1,) * len(space), node.value, node.dtype)
        elif node.operation == "index":
            value = spread(lax.iota(node.dtype, sizes[node.detail]), (node.detail,), space)
        elif node.operation == "custom":
            value = _call(node.detail, arguments[1:], space)
        else:
            value = apply_in_jax(node, arguments)
        values.append(value)
    return [values[number] for number in program.outputs]


def _call(rule: Rule, arguments: Sequence[jax.Array], space: Labels) -> jax.Array:
    """Calls the user's function at the shapes it was traced with, mapped over any newer axes."""
    mapped = tuple(
        label
        for axis, label in enumerate(space)
        if label not in rule.output_axes and any(array.shape[axis] != 1 for array in arguments)
    )

    def call(*arrays: jax.Array) -> jax.Array:
        inputs = [
            _as_traced(array, axes, aval_of(atom))
            for array, axes, atom in zip(arrays, rule.input_axes, rule.eqn.invars, strict=True)
        ]
        output = bind(rule.eqn, inputs)[rule.output]
        return lax.squeeze(output, [i for i, label in enumerate(rule.output_axes) if label is None])

    arrays = [
        gather(array, space, mapped + labels_of(axes))
        for array, axes in zip(arguments, rule.input_axes, strict=True)
    ]
    batch = jnp.broadcast_shapes(*(array.shape[: len(mapped)] for array in arrays))
    arrays = [jnp.broadcast_to(array, batch + array.shape[len(mapped) :]) for array in arrays]
    function = call
    for _ in mapped:
        function = jax.vmap(function)
    return spread(function(*arrays), mapped + labels_of(rule.output_axes), space)


def _as_traced(array: jax.Array, axes: Axes, aval: Any) -> jax.Array:
    kept = [i for i, label in enumerate(axes) if label is not None]
    return conform(lax.broadcast_in_dim(array.astype(aval.dtype), aval.shape, kept), aval)
