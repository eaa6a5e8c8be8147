"""Turns a split of a product into a split of its weights, which kernels read in place.

    g, u = split(x @ w, 2, axis=-1)    ->    g, u = x @ w[:, :n], x @ w[:, n:]

An epilogue can then continue, and no part is copied out for a reader such as attention. If the
split is inside each head, the weights' parts are copied instead, which pays for many rows.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import aval_of, read, size_in_bytes, variables
from jax_cutlass._base.labels import with_axes
from jax_cutlass._fusion.analysis.assemblies import is_reshape, ranges_along, window_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.placements import reshapes_of
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.ranges import cut_range
from jax_cutlass._fusion.passes.regrouping import (
    Regrouping,
    chain_inputs,
    chains,
    goes_on,
    is_sharded,
    regroup_where_it_pays,
    replay_chain,
)
from jax_cutlass._fusion.passes.splice import Replacement
from jax_cutlass._primitive.dots import input_axes, is_product

_MOST_PARTS = 4

# For each part of a product: where it starts along the axis that is cut, and its size there.
Parts = dict[Var, tuple[int, int]]


def split_weights(body: Body) -> Body:
    return regroup_where_it_pays(
        body, lambda flow: filter(None, (_splitting(flow, chain) for chain in chains(flow)))
    )


def _splitting(flow: Dataflow, chain: Sequence[JaxprEqn]) -> Regrouping | None:
    """None unless the readers cut the product up along an axis of just one factor."""
    dot, site = chain[0], flow.site_of(chain[0])
    if site is None or (cut := _cut(flow, chain[-1].outvars[0])) is None:
        return None
    axis, repeats, ranges = cut
    sides = [side for side, source in enumerate(site.inputs) if axis in source.axes]
    if len(sides) > 1 or (site.spec.ragged and sides != [1]):
        return None
    (side,) = sides
    copied = [part for part in ranges if axis > 0 and _is_copied_out(flow, part)]
    # The parts of repeated ranges are reshaped, and no epilogue goes on after that.
    if not copied and (repeats > 1 or not all(goes_on(flow, part) for part in ranges)):
        return None
    factor = site.inputs[side]
    inputs = list(dict.fromkeys([*chain_inputs(chain), *variables([factor.atom])]))

    def cut_out(part: Var, along: int, array: jax.Array) -> jax.Array:
        is_shared = array.shape[along] == 1
        return array if is_shared else cut_range(array, along, repeats, *ranges[part])

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        results = []
        for part in ranges:
            factors = [read(atom, values) for atom in dot.invars]
            own = cut_out(part, factor.axes.index(axis), read(factor.atom, values))
            factors[side] = with_axes(own, factor.axes, input_axes(dot)[side])
            (product,) = bind(dot, factors)
            value = replay_chain(chain, product, values, functools.partial(cut_out, part, axis))
            results.append(lax.reshape(value, aval_of(part).shape))
        return results

    saved = 2 * sum(map(size_in_bytes, copied))
    return Regrouping(Replacement(dot, function, inputs, list(ranges)), [dot], saved)


def _cut(flow: Dataflow, product: Var) -> tuple[int, int, Parts] | None:
    """The axis along which all its readers take separate parts, maybe after a reshape.

    Then how often the parts repeat along it, and their ranges within one repeat.
    """
    views = reshapes_of(flow, product)
    cuts = [eqn for var in views for eqn in flow.users[var] if not is_reshape(eqn)]
    parts = [var for eqn in cuts for var in eqn.outvars]
    if not flow.outputs.isdisjoint(views) or not 1 < len(parts) <= _MOST_PARTS:
        return None
    if not all(eqn.outvars for eqn in cuts):
        return None
    lines = []
    for part in parts:
        window = window_of(flow.definitions, part, aval_of(part).shape)
        if window is None or not aval_of(part).size or is_sharded(flow.definitions[part]):
            return None
        lines.append(window.lines(aval_of(window.array).shape))
    starts, lengths, pitches = zip(*lines, strict=True)
    found = ranges_along(aval_of(product).shape, pitches[0], [*starts, *lengths])
    if found is None or len(set(pitches)) > 1:
        return None
    axis, counts, repeats = found
    ranges = list(zip(counts[: len(parts)], counts[len(parts) :], strict=True))
    if any(sum(one) > other[0] for one, other in itertools.pairwise(sorted(ranges))):
        return None
    return axis, repeats, dict(zip(parts, ranges, strict=True))


def _is_copied_out(flow: Dataflow, part: Var) -> bool:
    """Whether XLA needs it as an array of its own. Its dots would transpose it anyway."""
    views = reshapes_of(flow, part)
    is_factor = any(is_product(eqn) for var in views for eqn in flow.users[var])
    return not is_factor and not flow.roots.isdisjoint(views)
