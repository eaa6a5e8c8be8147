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

from jax_cutlass._base.dtypes import INT32
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.labels import Labels, spread
from jax_cutlass._epilogue.chains.tile_masks import labels_read
from jax_cutlass._epilogue.constants import evaluate_static, is_static
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.program import Program
from jax_cutlass._kernels.chains.problem import TileKind
from jax_cutlass._kernels.problem import Tensor
from jax_cutlass._primitive.chains.planning import Plan

# NumPy takes about a tenth of a second for a mask of so many elements.
_LARGEST_STATIC_MASK = 1 << 26


def table_for(plan: Plan, inputs: Sequence[jax.Array]) -> tuple[Any, Tensor]:
    """Returns the table, and how the kernel reads it as the buffer after its inputs."""
    arrangement, masks = plan.arrangement, plan.masks
    assert masks.holds is not None
    (holds,) = _evaluate(plan, masks.holds, inputs)
    is_taken, is_open = _any_in_tile(plan, holds), ~_any_in_tile(plan, ~holds)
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
    *_, rows, columns = table.shape
    return table, Tensor(len(plan.inputs), table.dtype, rows, columns, row, column, (*batch,))


def _evaluate(plan: Plan, program: Program, inputs: Sequence[jax.Array]) -> list[Any]:
    """Returns arrays with the kernel's batch axes, rows and columns, or with 1 for any of those."""
    arrangement, spec = plan.arrangement, plan.arrangement.spec
    space = (*arrangement.outer, *arrangement.inner, *arrangement.rows, spec.column)
    sizes = {label: arrangement.sizes[label] for label in space}
    labels = labels_read(program.nodes, spec.inputs)
    if not labels.isdisjoint(arrangement.rows):
        labels.update(arrangement.rows)
    values: list[Any]
    if is_static(program) and arrangement.size(*labels) <= _LARGEST_STATIC_MASK:
        indices = np.indices(tuple(sizes.values()), INT32, sparse=True)
        found = evaluate_static(program, dict(zip(space, indices, strict=True)))
        values = [np.array(value, ndmin=len(space)) for value in found]
    else:
        read = program.inputs("operand")
        pairs = enumerate(zip(inputs, spec.inputs, strict=True))
        operands = [spread(*pair, space) if place in read else None for place, pair in pairs]
        values = evaluate(program, sizes, (), operands)
    return [_with_one_axis_of_rows(value, arrangement.rows, sizes) for value in values]


def _with_one_axis_of_rows(value: Any, rows: Labels, sizes: dict[int, int]) -> Any:
    batch, columns = value.shape[: -1 - len(rows)], value.shape[-1]
    if value.size > math.prod(batch) * columns:
        shape = (*batch, *(sizes[label] for label in rows), columns)
        value = value.__array_namespace__().broadcast_to(value, shape)
    return value.reshape(*batch, -1, columns)


def _any_in_tile(plan: Plan, flags: Any) -> Any:
    flags = _any_in_runs(flags, plan.tiling.columns)
    # XLA would merge the two reductions into one over separate axes, which is slow.
    flags = flags if isinstance(flags, np.ndarray) else lax.optimization_barrier(flags)
    return _any_in_runs(flags.mT, plan.tiling.rows).mT


def _any_in_runs(flags: Any, length: int) -> Any:
    """Reduces each run of so many elements along the last axis."""
    *others, size = flags.shape
    if size == 1:
        return flags
    xp = np if isinstance(flags, np.ndarray) else jnp
    padded = xp.pad(flags, [(0, 0)] * len(others) + [(0, -size % length)])
    return padded.reshape(*others, divide_up(size, length), length).any(-1)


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
