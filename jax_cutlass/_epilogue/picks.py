"""Spells the pick of one element of each row as a masked sum, which a tile can compute.

take_along_axis(z, label, -1)    ->    where(iota == label, z, 0).sum(-1)
z.at[arange(m), label].add(g)    ->    z + where(iota == label, g, 0)

It also opens the calls in which JAX hides a pick or a softmax.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import custom_body, default_branch, is_own_softmax
from jax_cutlass._base.dtypes import BOOL, EPILOGUE_DTYPES, INT32
from jax_cutlass._base.inlining import FlatJaxpr, Inliner, with_calls_inlined
from jax_cutlass._base.jaxprs import (
    aval_of,
    dependent_on,
    needed_for,
    read,
    run,
    trace_beside,
)
from jax_cutlass._base.labels import (
    Axes,
    add_unit_axes,
    drop_unit_axes,
    labels_of,
    spread,
    unspread,
)
from jax_cutlass._base.placement import broadcast_sharded, conform
from jax_cutlass._epilogue.counting import UNIT_AXIS, Counting

_SCATTERS = ("scatter", "scatter-add")


def may_be_respelled(eqn: JaxprEqn) -> bool:
    is_pick = eqn.primitive.name in ("gather", *_SCATTERS) or default_branch(eqn) is not None
    return is_pick or is_own_softmax(eqn)


def with_dense_picks(
    flat: FlatJaxpr, products: Sequence[Var], is_whole: Callable[[Any], bool]
) -> FlatJaxpr:
    """Respells the picks from what depends on `products`, and the updates of one element a row.

    `is_whole(aval)` says whether an array has the shape of a product's values.
    """

    def is_wanted(eqn: JaxprEqn) -> bool:
        return may_be_respelled(eqn) and any(
            is_whole(aval_of(x)) for x in (*eqn.invars, *eqn.outvars)
        )

    if not any(map(is_wanted, flat.equations)):
        return flat
    derived = dependent_on(products, flat.equations)

    def opened(eqn: JaxprEqn) -> Any:
        if is_own_softmax(eqn) and is_wanted(eqn) and eqn.outvars[0] in derived:
            return trace_beside(eqn, functools.partial(without_rule, eqn), eqn.invars)
        # jnp.diag keeps its gather in a branch.
        return default_branch(eqn) if is_wanted(eqn) else None

    flat = _inlined(flat, opened)
    derived, counter = dependent_on(products, flat.equations), Counting(flat)

    def dense_form(eqn: JaxprEqn) -> Any:
        is_gather = eqn.primitive.name == "gather"
        if not (is_gather or eqn.primitive.name in _SCATTERS) or not is_whole(eqn.invars[0].aval):
            return None
        if is_gather and not (isinstance(eqn.invars[0], Var) and eqn.invars[0] in derived):
            return None
        if (pick := _as_pick(eqn, counter)) is None:
            return None
        return trace_beside(eqn, pick.gather if is_gather else pick.scatter, eqn.invars)

    return _inlined(flat, dense_form)


def without_rule(call: JaxprEqn, *arrays: Any) -> list[Any]:
    """The body of one of JAX's softmax functions, in which the maximum needs no derivative."""
    body = with_calls_inlined(custom_body(call))
    values = body.constants | dict(zip(body.inputs, arrays, strict=True))
    for eqn in body.equations:
        run([eqn], values)
        if eqn.primitive.name == "reduce_max":
            values[eqn.outvars[0]] = lax.stop_gradient(values[eqn.outvars[0]])
    return [read(atom, values) for atom in body.outputs]


def _inlined(flat: FlatJaxpr, body_of: Callable[[JaxprEqn], Any]) -> FlatJaxpr:
    bodies = list(map(body_of, flat.equations))
    if all(body is None for body in bodies):
        return flat
    inliner = Inliner(lambda _: None, keeps_lines=False)
    for eqn, body in zip(flat.equations, bodies, strict=True):
        if body is None:
            inliner.add(eqn)
        else:
            is_branch = eqn.primitive.name == "cond"
            inliner.add_call(eqn.replace(invars=eqn.invars[is_branch:]), body)
    outputs = inliner.renamed(flat.outputs)
    return replace(flat, equations=needed_for(outputs, inliner.equations), outputs=outputs)


@dataclass(frozen=True)
class _Pick:
    """A gather or a scatter of one element a row. Its labels are the whole array's axes."""

    eqn: JaxprEqn
    # The axis that it picks along, and which component of the indices says where.
    axis: int
    component: int
    # Of the indices without their last axis, and of the picked elements.
    index_axes: Axes
    element_axes: Axes
    # For a diagonal, the axis along which the position counts.
    diagonal: int | None

    def gather(self, whole: jax.Array, indices: jax.Array) -> list[jax.Array]:
        mode, space = self.eqn.params["mode"], tuple(range(whole.ndim))
        fills = mode == lax.GatherScatterMode.FILL_OR_DROP
        position = self._position(whole, indices, clips=not fills)
        zeros = self._like(whole, lax.full((1,) * whole.ndim, 0, whole.dtype))
        kept = lax.select(self._is_picked(whole, position), whole, zeros)
        picked = lax.expand_dims(lax.reduce_sum(kept, (self.axis,)), (self.axis,))
        if self.diagonal is None and mode != lax.GatherScatterMode.CLIP:
            given = self._position(whole, indices, clips=False)
            is_inside = self._like(picked, lax.eq(given, self._clipped(whole, given)))
            # Beyond the edge, an index that was promised to be inside has no gradient.
            outside = self._fill(picked, is_inside) if fills else lax.stop_gradient(picked)
            picked = lax.select(is_inside, picked, outside)
        picked = unspread(picked, space, labels_of(self.element_axes))
        return [conform(add_unit_axes(picked, self.element_axes), self.eqn.outvars[0].aval)]

    def _fill(self, picked: jax.Array, is_inside: jax.Array) -> jax.Array:
        value = self.eqn.params["fill_value"]
        if value == value:
            return lax.full_like(picked, value)
        # An array of NaN would alarm `jax.debug_nans`.
        return lax.div(lax.full_like(picked, 0), lax.convert_element_type(is_inside, picked.dtype))

    def scatter(self, whole: jax.Array, indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
        clips = self.eqn.params["mode"] == lax.GatherScatterMode.CLIP
        is_picked = self._is_picked(whole, self._position(whole, indices, clips=clips))
        values = self._like(whole, self._spread(updates, self.element_axes, whole))
        if self.eqn.primitive.name == "scatter-add":
            values = lax.add(whole, values)
        return [conform(lax.select(is_picked, values, whole), self.eqn.outvars[0].aval)]

    def _position(self, whole: jax.Array, indices: jax.Array, *, clips: bool) -> jax.Array:
        if self.diagonal is not None:
            return self._count(whole, self.diagonal, INT32)
        position = lax.index_in_dim(indices, self.component, -1, keepdims=False)
        position = self._spread(position, self.index_axes, whole)
        if position.dtype.itemsize < INT32.itemsize:
            position = lax.convert_element_type(position, INT32)
        return self._clipped(whole, position) if clips else position

    def _clipped(self, whole: jax.Array, position: jax.Array) -> jax.Array:
        last = lax.convert_element_type(whole.shape[self.axis] - 1, position.dtype)
        return lax.clamp(np.zeros((), position.dtype), position, last)

    def _is_picked(self, whole: jax.Array, position: jax.Array) -> jax.Array:
        count = self._count(whole, self.axis, position.dtype)
        return lax.eq(*map(functools.partial(self._like, whole), (count, position)))

    def _count(self, whole: jax.Array, axis: int, dtype: Any) -> jax.Array:
        return self._spread(lax.iota(dtype, whole.shape[axis]), (axis,), whole)

    @staticmethod
    def _spread(array: jax.Array, axes: Axes, whole: jax.Array) -> jax.Array:
        return spread(drop_unit_axes(array, axes), labels_of(axes), tuple(range(whole.ndim)))

    @staticmethod
    def _like(model: jax.Array, array: jax.Array) -> jax.Array:
        return broadcast_sharded(array, model.shape, jax.typeof(model).sharding)


def _as_pick(eqn: JaxprEqn, counter: Counting) -> _Pick | None:
    """None unless the equation reaches exactly one element of each row."""
    whole, indices = map(aval_of, eqn.invars[:2])
    elements = aval_of(eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2])
    if whole.dtype not in EPILOGUE_DTYPES or whole.dtype == BOOL:
        return None
    # `at[...].apply` is a scatter with a function of its own.
    if eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return None
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        return None
    # A gather's dimension numbers and a scatter's have the same order.
    windows, collapsed, indexed, batched, index_batches = eqn.params["dimension_numbers"]

    # For each axis of the indices, the axis of the whole array that it runs along.
    along = dict(zip(index_batches, batched, strict=True))
    picked = []
    for component, axis in enumerate(indexed):
        counted = counter.component_axis(eqn.invars[1], component)
        if counted is not None and (counted == UNIT_AXIS or indices.shape[counted] == 1):
            if whole.shape[axis] == 1:
                continue
        elif counted not in (None, *along) and indices.shape[counted] == whole.shape[axis]:
            along[counted] = axis
            continue
        picked.append((int(axis), component, counted))
    if len(picked) != 1 or whole.shape[picked[0][0]] == 0:
        return None
    ((axis, component, counted),) = picked

    sliced = (i for i in range(whole.ndim) if i not in (*collapsed, *batched))
    by_index = (along.get(i) for i in range(indices.ndim - 1))
    runs = [next(sliced if i in windows else by_index) for i in range(elements.ndim)]
    element_axes = tuple(
        None if size == 1 else run for run, size in zip(runs, elements.shape, strict=True)
    )
    found = {run: size for run, size in zip(runs, elements.shape, strict=True) if size != 1}
    if found != {i: size for i, size in enumerate(whole.shape) if size != 1 and i != axis}:
        return None
    index_axes = tuple(None if size == 1 else along[i] for i, size in enumerate(indices.shape[:-1]))
    is_diagonal = counted in along and indices.shape[counted] == whole.shape[axis]
    return _Pick(
        eqn, axis, component, index_axes, element_axes, along[counted] if is_diagonal else None
    )
