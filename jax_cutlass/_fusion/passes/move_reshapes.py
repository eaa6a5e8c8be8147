"""Turns a reshape of a product into a reshape of its factors, so that an epilogue can continue.

gelu((x @ w + b).reshape(batch, length, n))    ->    gelu(x.reshape(batch, length, k) @ w + b)
"""

import itertools
import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import aval_of, read
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import (
    Regrouping,
    chain_inputs,
    chains,
    free_axes,
    goes_on,
    is_sharded,
    regroup_where_it_pays,
    replay_chain,
)
from jax_cutlass._fusion.passes.splice import Replacement

Shape = tuple[int, ...]


def move_reshapes(body: Body) -> Body:
    return regroup_where_it_pays(
        body, lambda flow: filter(None, (_reshaping(flow, chain) for chain in chains(flow)))
    )


def _reshaping(flow: Dataflow, chain: Sequence[JaxprEqn]) -> Regrouping | None:
    """None unless the reshape only regroups A's free axes among themselves, and B's likewise."""
    dot, (reshape, *others) = chain[0], flow.users[chain[-1].outvars[0]]
    if others or reshape.primitive.name != "reshape" or reshape.params["dimensions"]:
        return None
    if dot.primitive is not lax.dot_general_p or len(reshape.invars) > 1 or is_sharded(reshape):
        return None
    if reshape.outvars[0] in flow.element_maps or not goes_on(flow, reshape.outvars[0]):
        return None
    old, new = aval_of(dot.outvars[0]).shape, aval_of(reshape.outvars[0]).shape
    free = [free_axes(dot, side) for side in (0, 1)]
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
    inputs = chain_inputs(chain)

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
        return [
            replay_chain(chain, product, values, lambda array: array.reshape(viewed(array.shape)))
        ]

    return Regrouping(Replacement(dot, function, inputs, reshape.outvars), [dot])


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
