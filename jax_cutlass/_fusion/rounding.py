"""Decides which of a program's roundings to 16 bits happen."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import jax.numpy as jnp

from jax_cutlass._epilogue.dtypes import FLOAT32, HALVES
from jax_cutlass._epilogue.program import Builder, Node, Program

# A rounding error in an argument of these can change the result by a whole step.
_STEPPED = """
    bitcast_convert_type ceil eq floor ge gt is_finite le lt ne reduce_precision rem round sign
"""
_TAKE_ROUNDED = frozenset(_STEPPED.split())


def add_unrounded(
    builder: Builder, program: Program, products: Sequence[int], stored: Collection[int]
) -> list[int]:
    """Copies a program in, with its 16-bit arithmetic done in float32. Returns its outputs.

    A cast still rounds. So do the nodes `stored`, and what follows sees them rounded: any other
    kernel that recomputes from the stored array must get the same values.
    """
    numbers: list[int] = []
    for position, node in enumerate(program.nodes):
        arguments = [numbers[source] for source in node.arguments]
        declared = [program.nodes[source].dtype for source in node.arguments]
        if node.operation == "product":
            number = products[node.detail]
        elif _is_exact(node):
            rounded = tuple(map(builder.convert, arguments, declared))
            number = _add(builder, replace(node, arguments=rounded))
        else:
            widened = [
                builder.convert(argument, FLOAT32 if dtype in HALVES else dtype)
                for argument, dtype in zip(arguments, declared, strict=True)
            ]
            keeps_dtype = node.dtype not in HALVES or node.operation == "convert_element_type"
            dtype = node.dtype if keeps_dtype else FLOAT32
            number = builder.add(node.operation, widened, dtype, node.detail)
        numbers.append(builder.convert(number, node.dtype) if position in stored else number)
    return [numbers[output] for output in program.outputs]


def _is_exact(node: Node) -> bool:
    """Whether a node takes its arguments in the dtypes that they were traced with."""
    if node.operation == "convert_element_type":
        # Quantization must see the values that the program gave it.
        return node.dtype.itemsize < 2 or not jnp.issubdtype(node.dtype, jnp.floating)
    return not node.arguments or node.operation == "custom" or node.operation in _TAKE_ROUNDED


def _add(builder: Builder, node: Node) -> int:
    if node.operation == "reduce_precision":
        # jax.checkpoint puts this on what it saves, only to make the rounding happen.
        own = jnp.finfo(node.dtype)
        if node.detail == (own.nexp, own.nmant):
            return node.arguments[0]
    return builder.add(node.operation, node.arguments, node.dtype, node.detail)
