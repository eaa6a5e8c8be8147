"""Makes the readers of a concatenation read its parts, as in the gradient of a split product.

    d = concatenate([dq, dk, dv], -1)
    dx, dw, db = d @ w.T, x.T @ d, d.sum(0)    ->    dw = concatenate([x.T @ dq, ...], -1), ...

The dot that sums over the parts stays as it is. Once it is the only reader, its kernel's K runs
through one part after another. Parts that alternate along K, as within each head, are first put one
after another, in both factors. That copies the weights in place of the gradient.

These identities hold for any numbers. The parts must cover the whole with no gaps, as an assembly's
do, since the zeros of a gap would turn an infinity in the other factor into NaN. Then each element
of a result is a sum of the same products as before, in one float32 accumulator.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import FLOAT32, HALVES
from jax_cutlass._base.jaxprs import Atom, aval_of, read, size_in_bytes, variables
from jax_cutlass._base.labels import labels_of, own_axes, with_axes
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.assemblies import (
    Assembly,
    Ranges,
    assembly_of,
    behind_reshapes,
    is_reshape,
)
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.placements import (
    MOST_TERMS,
    assemblies_in,
    has_one_device,
    reshapes_of,
    written_by_one_kernel,
)
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.passes.regrouping import Regrouping
from jax_cutlass._primitive.dots import input_axes
from jax_cutlass._primitive.pieces import Shape


class Rewrite(NamedTuple):
    """A new way to compute the result of one consumer of an assembly."""

    output: Var
    inputs: Sequence[Atom]
    result: Callable[[Values], jax.Array]
    # The bytes that XLA must then copy.
    copied_bytes: int = 0


def distributed_products(flow: Dataflow) -> Iterator[Regrouping]:
    claimed: set[JaxprEqn] = set()
    for assembly in assemblies_in(flow):
        proposal = _distributing(flow, assembly)
        if proposal and claimed.isdisjoint(proposal.dots):
            claimed.update(proposal.dots)
            yield proposal


def _distributing(flow: Dataflow, assembly: Assembly) -> Regrouping | None:
    """Proposes that all consumers of an assembly read its parts, if they all can."""
    views = reshapes_of(flow, assembly.whole)
    copied = [part for part in assembly.parts if _is_in_memory(flow, part)]
    if not copied or len(assembly.parts) > MOST_TERMS or not flow.outputs.isdisjoint(views):
        return None
    if written_by_one_kernel(flow, assembly) or not has_one_device(views):
        return None
    rewrites: dict[JaxprEqn, Rewrite] = {}
    for eqn, view in ((e, var) for var in views for e in flow.users[var] if not is_reshape(e)):
        if eqn in rewrites or (rewrite := _rewrite(flow, assembly, eqn, view)) is None:
            return None
        rewrites[eqn] = rewrite
    dots = [eqn for eqn in rewrites if flow.site_of(eqn)]
    inputs = variables(atom for rewrite in rewrites.values() for atom in rewrite.inputs)
    outputs = [rewrite.output for rewrite in rewrites.values()]
    if not dots or flow.needs_any(inputs, outputs):
        return None

    def function(values: Values) -> list[jax.Array]:
        return [rewrite.result(values) for rewrite in rewrites.values()]

    saved = 2 * sum(map(size_in_bytes, copied))
    added = [2 * rewrite.copied_bytes for rewrite in rewrites.values() if rewrite.copied_bytes]
    return Regrouping(Replacement.on_values(dots[0], function, inputs, outputs), dots, saved, added)


def _is_in_memory(flow: Dataflow, part: Atom) -> bool:
    """Whether a part is stored anyway. XLA computes any other as it writes the whole."""
    var = behind_reshapes(flow, part)
    if not isinstance(var, Var):
        return False
    eqn = flow.definitions.get(var)
    is_fusible = var in flow.element_maps or (eqn is not None and traits_of(eqn).fuses_producers)
    return var in flow.roots or not is_fusible


def _rewrite(flow: Dataflow, assembly: Assembly, eqn: JaxprEqn, view: Var) -> Rewrite | None:
    """Returns a way to compute a consumer of `view`, a reshape of the whole, from the parts."""
    shape = aval_of(view).shape
    if (ranges := assembly.along(shape)) is None:
        return None
    if eqn.primitive is lax.reduce_sum_p and ranges.axis not in eqn.params["axes"]:
        return _sum_of_each_part(eqn, assembly, shape, ranges)
    site = flow.site_of(eqn)
    if site is None or site.equations != (eqn,) or eqn.primitive is not lax.dot_general_p:
        return None
    side = int(site.inputs[1].atom is view)
    label, other = site.inputs[side].axes[ranges.axis], site.inputs[1 - side]
    if label is None or other.atom is view or site.is_too_long:
        return None
    if label in site.spec.contracted:
        return _dot_over_parts(flow, site, side, assembly, ranges)
    return None if label in other.axes else _dot_of_each_part(flow, site, side, assembly, ranges)


def _sum_of_each_part(eqn: JaxprEqn, assembly: Assembly, shape: Shape, ranges: Ranges) -> Rewrite:
    place = ranges.axis - sum(other < ranges.axis for other in eqn.params["axes"])

    def result(values: Values) -> jax.Array:
        sums = [_summed(eqn, part) for part in _parts(assembly, shape, ranges, values)]
        return ranges.join(sums, place)

    return Rewrite(eqn.outvars[0], assembly.parts, result)


def _dot_over_parts(
    flow: Dataflow, site: DotSite, side: int, assembly: Assembly, ranges: Ranges
) -> Rewrite | None:
    """Rewrites a dot whose factor on this side has the parts along K."""
    (eqn,), before = site.equations, labels_of(site.inputs[side].axes[: ranges.axis])
    alternates = ranges.repeats > 1 or any(label in site.spec.contracted for label in before)
    other = behind_reshapes(flow, site.inputs[1 - side].atom)
    if alternates and not assembly_of(flow, other):
        return _part_after_part(site, side, assembly, ranges)
    return Rewrite(
        eqn.outvars[0],
        eqn.invars,
        lambda values: bind(eqn, [read(atom, values) for atom in eqn.invars])[0],
    )


def _dot_of_each_part(
    flow: Dataflow, site: DotSite, side: int, assembly: Assembly, ranges: Ranges
) -> Rewrite:
    """Rewrites a dot whose factor on this side has the parts along an axis that only it has."""
    (eqn,), factor, other = site.equations, site.inputs[side], site.inputs[1 - side]
    label, before = factor.axes[ranges.axis], labels_of(factor.axes[: ranges.axis])
    assert label is not None
    parts = functools.partial(_parts, assembly, aval_of(factor.atom).shape, ranges)

    # A gradient is transposed to the order of its weights, which each part's kernel can do.
    output, order = eqn.outvars[0], list(range(aval_of(eqn.outvars[0]).ndim))
    while flow.is_read_once(output) and flow.users[output][0].primitive is lax.transpose_p:
        (user,) = flow.users[output]
        output, order = user.outvars[0], [order[i] for i in user.params["permutation"]]

    def product(values: Values, part: jax.Array) -> jax.Array:
        factors = [with_axes(part, factor.axes, input_axes(eqn)[side])]
        factors.insert(1 - side, read(eqn.invars[1 - side], values))
        return lax.transpose(bind(eqn, factors)[0], order)

    # No kernel writes a part in place if its rows or columns alternate with another's.
    is_scattered = ranges.repeats > 1 or any(outer not in other.axes for outer in before[-1:])
    is_copied = is_scattered and not flow.roots.isdisjoint(reshapes_of(flow, output))
    return Rewrite(
        output,
        [*assembly.parts, eqn.invars[1 - side]],
        lambda values: ranges.join(
            [product(values, part) for part in parts(values)], order.index(label)
        ),
        size_in_bytes(output) if is_copied else 0,
    )


def _part_after_part(
    site: DotSite, side: int, assembly: Assembly, ranges: Ranges
) -> Rewrite | None:
    """Rewrites a dot that sums over alternating parts, which are its factor on this side."""
    (dot,), whole, other = site.equations, site.inputs[side], site.inputs[1 - side]
    summed = tuple(label for label in labels_of(whole.axes) if label in site.spec.contracted)
    labels = [labels_of(factor.axes) for factor in site.inputs]
    free = [tuple(label for label in each if label not in summed) for each in labels]
    # K's axes become one: the first of a factor, or its last.
    places = [len(free[i]) if labels[i][-1] in summed else 0 for i in (0, 1)]
    orders = [x[:place] + summed + x[place:] for x, place in zip(free, places, strict=True)]
    if set(free[0]) & set(free[1]) or orders[side] != labels[side]:
        return None
    axis = other.axes.index(whole.axes[ranges.axis])

    def joined(parts: Iterable[jax.Array], side: int) -> jax.Array:
        place = places[side]
        ordered = (with_axes(part, site.inputs[side].axes, orders[side]) for part in parts)
        flat = [lax.collapse(part, place, place + len(summed)) for part in ordered]
        return lax.concatenate(flat, place)

    def result(values: Values) -> jax.Array:
        factors = [joined(_parts(assembly, aval_of(whole.atom).shape, ranges, values), side)]
        factors.insert(1 - side, joined(ranges.cut(read(other.atom, values), axis), 1 - side))
        numbers = tuple((place,) for place in places), ((), ())
        params = dot.params | {"dimension_numbers": numbers, "out_sharding": None}
        (product,) = bind(dot.replace(params=params), factors)
        return with_axes(product, free[0] + free[1], own_axes(aval_of(dot.outvars[0]).shape))

    return Rewrite(dot.outvars[0], [*assembly.parts, other.atom], result, size_in_bytes(other.atom))


def _parts(assembly: Assembly, shape: Shape, ranges: Ranges, values: Values) -> Iterator[jax.Array]:
    """Yields an assembly's parts, reshaped to be parts of the whole in this shape."""
    before, after = shape[: ranges.axis], shape[ranges.axis + 1 :]
    for part, size in zip(assembly.parts, ranges.counts, strict=True):
        yield lax.reshape(read(part, values), (*before, ranges.repeats * size, *after))


def _summed(reduction: JaxprEqn, part: jax.Array) -> jax.Array:
    """Sums a part in float32: XLA would use 16 bits, and longer runs than for the whole."""
    wide = part.astype(FLOAT32) if part.dtype in HALVES else part
    total: jax.Array = bind(reduction, [wide])[0]
    return total.astype(part.dtype)
