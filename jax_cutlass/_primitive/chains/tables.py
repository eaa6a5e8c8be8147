"""Reduces a chain's masks to a table that says, for each tile, whether the kernel can skip it.

The table has only the batch axes that the masks have, so heads share it. A mask that depends on
positions alone is reduced while lowering, and any other by XLA.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._base.dtypes import INT32, is_float
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.labels import Labels, spread
from jax_cutlass._epilogue.chains.tile_masks import labels_read
from jax_cutlass._epilogue.constants import evaluate_static, is_static
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._kernels.chains.problem import TileKind
from jax_cutlass._kernels.problem import Tensor
from jax_cutlass._primitive.chains.planning import Plan

# NumPy takes about a tenth of a second for a mask of so many elements.
_LARGEST_STATIC_MASK = 1 << 26
# A bit for each thing that a mask may do somewhere in a tile.
_HOLDS, _FAILS = np.uint8(1), np.uint8(2)


def table_for(plan: Plan, inputs: Sequence[jax.Array]) -> tuple[Any, Tensor]:
    """Returns the table, and how the kernel reads it as the buffer after its inputs."""
    arrangement, masks = plan.arrangement, plan.masks
    assert masks.holds is not None
    (holds,) = _evaluate(plan, masks.holds, inputs)
    # XLA would store the whole mask if two reductions read it.
    seen = _any_in_tile(plan, holds.__array_namespace__().where(holds, _HOLDS, _FAILS))
    is_taken, is_open = seen != _FAILS, seen == _HOLDS
    for value in _evaluate(plan, masks.must_vanish, inputs):
        is_taken = _any_in_tile(plan, value != 0) | is_taken
    xp = is_taken.__array_namespace__()
    kinds = xp.where(is_open, TileKind.OPEN, xp.where(is_taken, TileKind.PARTIAL, TileKind.CLOSED))
    if plan.tiling.parts > 1 and not plan.problem.has_chain_columns:
        kinds = xp.broadcast_to(kinds, (*kinds.shape[:-1], plan.tiling.grid(plan.problem)[1]))
        kinds = _dealt_out(kinds, plan.tiling.parts, len(arrangement.outer) - 1)
    table = kinds.astype(np.uint8)
    strides = (math.prod(table.shape[i + 1 :]) * (size > 1) for i, size in enumerate(table.shape))
    *batch, row, column = strides
    labelled = zip((*arrangement.outer, *arrangement.inner), batch, strict=True)
    batch_strides = arrangement.batch_strides({label: own for label, own in labelled if own})
    *_, rows, columns = table.shape
    return table, Tensor(len(plan.inputs), table.dtype, rows, columns, row, column, batch_strides)


def _evaluate(plan: Plan, program: Program, inputs: Sequence[jax.Array]) -> list[Any]:
    """Returns arrays of the shape [*batch, rows, tiles, a tile's columns], or with 1 for any axis.

    The columns are cut into tiles first. Kernels with different tiles would otherwise have the
    whole mask in common, and XLA would store it for them.
    """
    arrangement, spec, length = plan.arrangement, plan.arrangement.spec, plan.tiling.columns
    space = (*arrangement.outer, *arrangement.inner, *arrangement.rows, spec.column)
    inside = max(arrangement.sizes) + 1
    sizes = {label: arrangement.sizes[label] for label in space}
    sizes |= {spec.column: plan.tiling.grid(plan.problem)[1], inside: length}
    labels = labels_read(program.nodes, spec.inputs)
    if not labels.isdisjoint(arrangement.rows):
        labels.update(arrangement.rows)

    def count_by_tiles(builder: Builder, node: Node) -> int | None:
        if (node.operation, node.detail) != ("index", spec.column):
            return None
        tile, offset = (builder.add("index", (), INT32, label) for label in (spec.column, inside))
        start = builder.apply("mul", tile, builder.constant(length, INT32))
        return builder.apply("add", start, offset)

    def operand(place: int) -> Any:
        array = spread(inputs[place], spec.inputs[place], space)
        return _in_runs(array, length) if spec.column in spec.inputs[place] else array[..., None]

    program = program.rewritten(count_by_tiles)
    values: list[Any]
    if is_static(program) and arrangement.size(*labels) <= _LARGEST_STATIC_MASK:
        indices = np.indices(tuple(sizes.values()), INT32, sparse=True)
        found = evaluate_static(program, dict(zip(sizes, indices, strict=True)))
        values = [np.array(value, ndmin=len(sizes)) for value in found]
    else:
        read = program.inputs("operand")
        operands = [operand(place) if place in read else None for place in range(len(inputs))]
        program, divisors = _with_divisors_as_operands(program, len(operands))
        operands += [lax.optimization_barrier(spread(own, (), (*sizes,))) for own in divisors]
        values = evaluate(program, sizes, (), operands)
    return [_with_one_axis_of_rows(value, arrangement.rows, sizes) for value in values]


def _with_divisors_as_operands(program: Program, first: int) -> tuple[Program, list[jax.Array]]:
    """Returns the program and its constant integer divisors, which it numbers from `first` on.

    If XLA sees the 7 of `(rows - columns) % 7`, its compile time grows with the size of the mask.
    """
    divisors: list[jax.Array] = []

    def rewrite(builder: Builder, node: Node) -> int | None:
        if node.operation not in ("div", "rem") or is_float(node.dtype):
            return None
        if (value := builder.constant_value(node.arguments[1])) is None:
            return None
        divisor = builder.add("operand", (), node.dtype, first + len(divisors))
        divisors.append(jnp.asarray(value, node.dtype))
        return builder.apply(node.operation, node.arguments[0], divisor)

    return program.rewritten(rewrite), divisors


def _with_one_axis_of_rows(value: Any, rows: Labels, sizes: dict[int, int]) -> Any:
    batch, columns = value.shape[: -2 - len(rows)], value.shape[-2:]
    if value.size > math.prod(batch + columns):
        shape = (*batch, *(sizes[label] for label in rows), *columns)
        value = value.__array_namespace__().broadcast_to(value, shape)
    return value.reshape(*batch, -1, *columns)


def _any_in_tile(plan: Plan, flags: Any) -> Any:
    """Takes the bitwise or over each tile, of an array that has the axes that `_evaluate` gives."""
    xp = np if isinstance(flags, np.ndarray) else jnp
    if flags.shape[-1] > 1 and plan.problem.n % plan.tiling.columns:
        columns = xp.arange(math.prod(flags.shape[-2:])).reshape(flags.shape[-2:])
        is_inside = xp.broadcast_to(columns < plan.problem.n, flags.shape)
        flags = xp.where(is_inside, flags, flags.dtype.type(0))
    flags = xp.bitwise_or.reduce(flags, -1)
    if flags.shape[-2] == 1:
        return flags
    # XLA would merge the two reductions into one over separate axes, which is slow.
    flags = flags if xp is np else lax.optimization_barrier(flags)
    return xp.bitwise_or.reduce(_in_runs(flags.mT, plan.tiling.rows), -1).mT


def _in_runs(array: Any, length: int) -> Any:
    """Splits the last axis into runs of so many elements, and fills the last run with zeros."""
    *others, size = array.shape
    xp = np if isinstance(array, np.ndarray) else jnp
    padded = xp.pad(array, [(0, 0)] * len(others) + [(0, -size % length)])
    return padded.reshape(*others, divide_up(size, length), length)


def _dealt_out(kinds: Any, parts: int, axis: int) -> Any:
    """Gives each part every so-manieth open tile, so that all have as much to do under any mask.

    A part that finds no high score among its own tiles goes on to its closed ones. So those go only
    to parts that have an open tile, if any does.
    """
    xp = kinds.__array_namespace__()
    is_taken = kinds >= TileKind.PARTIAL
    taken = xp.cumsum(is_taken, -1, dtype=INT32)
    busy = xp.where(taken[..., -1:] == 0, parts, xp.minimum(taken[..., -1:], parts))
    owners = xp.where(is_taken, (taken - 1) % parts, xp.arange(kinds.shape[-1], dtype=INT32) % busy)
    numbers = np.arange(parts, dtype=INT32).reshape(-1, *[1] * (kinds.ndim - axis - 1))
    return xp.where(owners == numbers, kinds, TileKind.FOREIGN)
