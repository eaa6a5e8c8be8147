"""Moves a reshape or a halving of a product to its factors, so that it no longer ends an epilogue.

`gelu((x @ w).reshape(b, s, n))` becomes a product of a reshaped `x`, and `split(x @ w, 2)` becomes
a pair of products with the halves of `w`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import Atom, aval_of, read, size_in_bytes, variables
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.equations import is_move
from jax_cutlass._fusion.splice import Replacement

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Regrouping:
    replacement: Replacement
    # The size of a factor that must now be copied.
    copied_bytes: int = 0


def regroupings(flow: Dataflow) -> Iterator[Regrouping]:
    for region in flow.regions:
        dot, *others = region.site.equations
        if dot.primitive is not lax.dot_general_p or others or _is_sharded(dot):
            continue
        chain = _chain(flow, region)
        last = chain[-1].outvars[0]
        users = flow.users[last]
        outputs = [var for eqn in users for var in eqn.outvars]
        if last in flow.outputs or not outputs or not all(_goes_on(flow, var) for var in outputs):
            continue
        if (
            any(len(eqn.invars) != 1 or _is_sharded(eqn) for eqn in users)
            or outputs[0] in flow.steps
        ):
            continue
        if found := _reshaping(chain, users) or _halving(chain, users):
            yield found


def _is_sharded(eqn: JaxprEqn) -> bool:
    return any(any(aval_of(atom).sharding.spec.partitions) for atom in (*eqn.invars, *eqn.outvars))


def _chain(flow: Dataflow, region: SiteRegion) -> list[JaxprEqn]:
    """The dot, and then elementwise equations for as long as nothing else uses their values."""
    chain = [region.site.equations[0]]
    while (var := chain[-1].outvars[0]) not in flow.outputs and len(flow.users[var]) == 1:
        (eqn,) = flow.users[var]
        if not is_elementwise(eqn) or eqn.outvars[0] not in region.axes or _is_sharded(eqn):
            break
        chain.append(eqn)
    return chain


def _goes_on(flow: Dataflow, var: Var) -> bool:
    """Whether elementwise work follows a value."""
    pending = [var]
    while pending:
        for eqn in flow.users[pending.pop()]:
            if eqn.outvars and (step := flow.steps.get(eqn.outvars[0])):
                if not is_move(step):
                    return True
                pending.append(eqn.outvars[0])
    return False


def _free_axes(dot: JaxprEqn, side: int) -> list[int]:
    summed, batch = (numbers[side] for numbers in dot.params["dimension_numbers"])
    return [axis for axis in range(aval_of(dot.invars[side]).ndim) if axis not in (*summed, *batch)]


def _inputs(chain: Sequence[JaxprEqn]) -> list[Var]:
    own = {eqn.outvars[0] for eqn in chain}
    return list(dict.fromkeys(v for eqn in chain for v in variables(eqn.invars) if v not in own))


def _finish(
    chain: Sequence[JaxprEqn], product: jax.Array, values: dict[Var, Any], view: Callable[..., Any]
) -> jax.Array:
    """Runs the chain's elementwise equations on views of the product and of their inputs."""

    def argument(atom: Atom) -> Any:
        return view(read(atom, values)) if aval_of(atom).shape else read(atom, values)

    for before, eqn in itertools.pairwise(chain):
        (product,) = bind(
            eqn, [product if a is before.outvars[0] else argument(a) for a in eqn.invars]
        )
    return product


def _parts(shape: Shape, sizes: Sequence[int]) -> list[Shape] | None:
    """Cuts a shape into runs of axes that have these sizes."""
    parts = []
    for size in sizes[:-1]:
        length = next((i for i in range(len(shape) + 1) if math.prod(shape[:i]) == size), None)
        if length is None:
            return None
        parts.append(shape[:length])
        shape = shape[length:]
    return [*parts, shape]


def _reshaping(chain: Sequence[JaxprEqn], users: Sequence[JaxprEqn]) -> Regrouping | None:
    dot, (reshape, *others) = chain[0], users
    if others or reshape.primitive.name != "reshape" or reshape.params["dimensions"]:
        return None
    old, new = aval_of(dot.outvars[0]).shape, aval_of(reshape.outvars[0]).shape
    free = [_free_axes(dot, side) for side in (0, 1)]
    # The product's axes are the batch's, then A's, then B's.
    bounds = [0, len(old) - len(free[0]) - len(free[1]), len(old) - len(free[1]), len(old)]
    groups = [slice(*pair) for pair in itertools.pairwise(bounds)]
    parts = _parts(new, [math.prod(old[group]) for group in groups])
    if parts is None or parts[0] != old[groups[0]]:
        return None
    if any(not axes or axes != list(range(axes[0], axes[-1] + 1)) for axes in free):
        return None

    def viewed(shape: Shape) -> Shape | None:
        """An elementwise input's new shape, if it is whole or constant along each changed group."""
        view: Shape = ()
        for group, part in zip(groups, parts, strict=True):
            if part == old[group]:
                view += shape[group]
            elif shape[group] == old[group] or math.prod(shape[group]) == 1:
                view += part if shape[group] == old[group] else (1,) * len(part)
            else:
                return None
        return view

    shapes = [aval_of(atom).shape for eqn in chain[1:] for atom in eqn.invars]
    if any(shape and viewed(shape) is None for shape in shapes):
        return None
    inputs = _inputs(chain)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        factors, numbers = [], [list(pair) for pair in dot.params["dimension_numbers"]]
        for side, (axes, part) in enumerate(zip(free, parts[1:], strict=True)):
            shape = aval_of(dot.invars[side]).shape
            shape = (*shape[: axes[0]], *part, *shape[axes[-1] + 1 :])
            factors.append(lax.reshape(read(dot.invars[side], values), shape))
            for pair in numbers:
                pair[side] = tuple(i + (len(part) - len(axes)) * (i > axes[0]) for i in pair[side])
        params = dot.params | {
            "dimension_numbers": tuple(map(tuple, numbers)),
            "out_sharding": None,
        }
        (product,) = bind(dot.replace(params=params), factors)
        return [_finish(chain, product, values, lambda array: array.reshape(viewed(array.shape)))]

    return Regrouping(Replacement(dot, function, inputs, reshape.outvars))


def _halves(users: Sequence[JaxprEqn]) -> tuple[int, list[Var]] | None:
    """The axis along which these equations cut their input into two equal parts, and the parts."""
    shape = aval_of(users[0].invars[0]).shape
    names = [eqn.primitive.name for eqn in users]
    if names == ["split"]:
        axis, parts = users[0].params["axis"], users[0].outvars
    elif names == ["slice", "slice"] and not any(
        max(e.params["strides"] or [1]) > 1 for e in users
    ):
        first, second = sorted(users, key=lambda eqn: eqn.params["start_indices"])
        starts = list(second.params["start_indices"])
        axis, parts = starts.index(max(starts)), first.outvars + second.outvars
        if any(first.params["start_indices"]) or 2 * sum(starts) != shape[axis]:
            return None
    else:
        return None
    half = (*shape[:axis], shape[axis] / 2, *shape[axis + 1 :])
    return (axis, parts) if [aval_of(part).shape for part in parts] == [half, half] else None


def _halving(chain: Sequence[JaxprEqn], users: Sequence[JaxprEqn]) -> Regrouping | None:
    dot = chain[0]
    if (halves := _halves(users)) is None:
        return None
    axis, outputs = halves
    free = [(side, own) for side in (0, 1) for own in _free_axes(dot, side)]
    position = axis - aval_of(dot.outvars[0]).ndim + len(free)
    if position < 0:
        return None
    side, factor_axis = free[position]
    inputs = _inputs(chain)

    def half(index: int, along: int, array: jax.Array) -> jax.Array:
        size = array.shape[along] // 2
        return (
            lax.slice_in_dim(array, index * size, (index + 1) * size, axis=along) if size else array
        )

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        results = []
        for index in (0, 1):
            factors = [read(atom, values) for atom in dot.invars]
            factors[side] = half(index, factor_axis, factors[side])
            (product,) = bind(dot, factors)
            results.append(_finish(chain, product, values, functools.partial(half, index, axis)))
        return results

    return Regrouping(Replacement(dot, function, inputs, outputs), size_in_bytes(dot.invars[side]))
