"""Decides whether a kernel rounds to 16 bits wherever the program does.

The rule is that every reader of a value sees the same number. A kernel may keep 16-bit values in
float32 until it stores them, but only if nothing can get a rounded copy of one. Otherwise it rounds
*as written*: the product, and then the result of every operation.
"""

from collections.abc import Collection, Iterable, Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT32, HALVES, is_float
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._fusion.analysis.dataflow import Dataflow


def rounds_as_written(
    flow: Dataflow, computed: Iterable[Var], *, is_shared: bool, may_be_repeated: bool = True
) -> bool:
    """Whether a kernel that computes these values must make every rounding.

    `is_shared` says that something outside the kernel reads or computes one of them too. So does a
    checkpoint's other pass, unless the kernel holds both passes and so is not repeated.
    """
    is_repeated = flow.outer.recomputes and may_be_repeated
    return is_shared or is_repeated or not flow.compared.isdisjoint(computed)


def shows_two_numbers(program: Program, stored: Collection[int]) -> bool:
    """Whether skipped roundings would let a value meet something rounded that came from it.

    If `h = relu(z)` is stored and z is not, then `h - z` could be negative.
    """
    # For each node: the unrounded 16-bit values that reach it directly, and through a rounding.
    # Each set of values is a mask, with a bit for each node.
    direct: list[int] = []
    rounded: list[int] = []
    for number, node in enumerate(program.nodes):
        sources = node.arguments[:1] if node.operation == "custom" else node.arguments
        unrounded = hidden = 0
        for source in sources:
            unrounded, hidden = unrounded | direct[source], hidden | rounded[source]
        if unrounded & hidden:
            return True
        if node.dtype in HALVES and (number in stored or _always_rounds(node)):
            unrounded, hidden = 0, hidden | unrounded
        elif node.dtype in HALVES and (sources or node.operation == "product"):
            unrounded |= 1 << number
        direct.append(unrounded)
        rounded.append(hidden)
    # Later work may also combine a float32 result with a 16-bit one.
    floats = (output for output in stored if is_float(program.nodes[output].dtype))
    return any(direct[output] & rounded[other] for output in floats for other in stored)


def add_as_written(builder: Builder, program: Program, products: Sequence[int]) -> list[int]:
    """Copies a program in, with every rounding. Returns its outputs."""

    def rewrite(builder: Builder, node: Node) -> int | None:
        if node.operation == "product":
            return products[node.detail]
        if node.operation == "reduce_precision":
            # jax.checkpoint puts this on what it saves, only to make the rounding happen.
            info = jnp.finfo(node.dtype)
            return node.arguments[0] if node.detail == (info.nexp, info.nmant) else None
        return None

    return builder.inline(program, rewrite)


def add_unrounded(
    builder: Builder,
    program: Program,
    products: Sequence[int],
    stored: Collection[int],
    written: Collection[int] = (),
    wide: Collection[int] = (),
) -> list[int]:
    """Copies a program in, with its 16-bit arithmetic done in float32. Returns its outputs.

    A cast still rounds. So do the nodes `stored`, and what follows sees them rounded. The nodes
    `written` stay as they are, and the nodes `wide` are float32 even if they are casts or operands.
    """
    numbers: list[int] = []
    for position, node in enumerate(program.nodes):
        if position in wide and node.dtype in HALVES:
            node = node._replace(dtype=FLOAT32)
        arguments = [numbers[source] for source in node.arguments]
        declared = [program.nodes[source].dtype for source in node.arguments]
        if node.operation == "product":
            number = products[node.detail]
            number = builder.convert(number, node.dtype) if position in written else number
        elif node.operation == "custom" or not node.arguments or position in written:
            rounded = list(map(builder.convert, arguments, declared))
            number = builder.add(node.operation, rounded, node.dtype, node.detail)
        else:
            widened = [
                builder.convert(argument, FLOAT32 if dtype in HALVES else dtype)
                for argument, dtype in zip(arguments, declared, strict=True)
            ]
            keeps_dtype = node.dtype not in HALVES or _always_rounds(node)
            dtype = node.dtype if keeps_dtype else FLOAT32
            number = builder.add(node.operation, widened, dtype, node.detail)
        numbers.append(builder.convert(number, node.dtype) if position in stored else number)
    return [numbers[output] for output in program.outputs]


def _always_rounds(node: Node) -> bool:
    return node.operation in ("bitcast_convert_type", "convert_element_type", "custom")
