"""Makes the readers of a concatenation read its parts, as in the gradient of a split product.

    d = concatenate([dq, dk, dv], -1)
    dx, dw, db = d @ w.T, x.T @ d, d.sum(0)    ->    dw = concatenate([x.T @ dq, ...], -1), ...

The dot that sums over the parts stays as it is. Once it is the only reader, its kernel's K runs
through one part after another.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import FLOAT32, HALVES
from jax_cutlass._base.jaxprs import Atom, aval_of, dependent_on, read, size_in_bytes, variables
from jax_cutlass._base.labels import with_axes
from jax_cutlass._fusion.analysis.assemblies import Assembly, behind_reshapes, is_reshape
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import XLA_LOOPS
from jax_cutlass._fusion.analysis.placements import (
    MOST_TERMS,
    assemblies_in,
    reshapes_of,
    written_by_one_kernel,
)
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import Regrouping, is_too_long, regroup_where_it_pays
from jax_cutlass._fusion.passes.splice import Replacement
from jax_cutlass._primitive.dots import input_axes

Values = dict[Var, Any]


class Rewrite(NamedTuple):
    """A new way to compute what a reader gives."""

    output: Var
    inputs: Sequence[Atom]
    result: Callable[[Values], jax.Array]


def distribute_products(body: Body) -> Body:
    return regroup_where_it_pays(body, _proposals) if body.policy.works_in_place else body


def _proposals(flow: Dataflow) -> Iterator[Regrouping]:
    claimed: set[JaxprEqn] = set()
    for assembly in assemblies_in(flow):
        proposal = _distributing(flow, assembly)
        if proposal and claimed.isdisjoint(proposal.dots):
            claimed.update(proposal.dots)
            yield proposal


def _distributing(flow: Dataflow, assembly: Assembly) -> Regrouping | None:
    views = reshapes_of(flow, assembly.whole)
    copied = [part for part in assembly.parts if _is_in_memory(flow, part)]
    if not copied or len(assembly.parts) > MOST_TERMS or not flow.outputs.isdisjoint(views):
        return None
    if written_by_one_kernel(flow, assembly):
        return None
    rewrites: dict[JaxprEqn, Rewrite] = {}
    for eqn, view in ((e, var) for var in views for e in flow.users[var] if not is_reshape(e)):
        if eqn in rewrites or (rewrite := _rewrite(flow, assembly, eqn, view)) is None:
            return None
        rewrites[eqn] = rewrite
    dots = [eqn for eqn in rewrites if flow.site_of(eqn)]
    inputs = list(dict.fromkeys(variables(x for own in rewrites.values() for x in own.inputs)))
    outputs = [own.output for own in rewrites.values()]
    if not dots or not dependent_on(outputs, flow.equations).isdisjoint(inputs):
        return None

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))
        return [own.result(values) for own in rewrites.values()]

    saved = 2 * sum(map(size_in_bytes, copied))
    return Regrouping(Replacement(dots[0], function, inputs, outputs), dots, saved)


def _is_in_memory(flow: Dataflow, part: Atom) -> bool:
    """XLA computes any other part in the pass that writes the whole, and copies nothing."""
    var = behind_reshapes(flow.definitions, part)
    if not isinstance(var, Var):
        return False
    eqn = flow.definitions.get(var)
    is_fusible = var in flow.element_maps or (eqn is not None and eqn.primitive.name in XLA_LOOPS)
    return var in flow.roots or not is_fusible


def _rewrite(flow: Dataflow, assembly: Assembly, eqn: JaxprEqn, view: Var) -> Rewrite | None:
    """For an equation that reads `view`, a reshape of the whole."""
    shape = aval_of(view).shape
    if (found := assembly.along(shape)) is None:
        return None
    axis, sizes = found

    def parts(values: Values) -> Iterator[jax.Array]:
        for part, size in zip(assembly.parts, sizes, strict=True):
            yield lax.reshape(read(part, values), (*shape[:axis], size, *shape[axis + 1 :]))

    if eqn.primitive is lax.reduce_sum_p and axis not in eqn.params["axes"]:
        place = axis - sum(other < axis for other in eqn.params["axes"])
        return Rewrite(
            eqn.outvars[0],
            assembly.parts,
            lambda values: lax.concatenate([_summed(eqn, x) for x in parts(values)], place),
        )

    site = flow.site_of(eqn)
    if site is None or site.equations != (eqn,) or eqn.primitive is not lax.dot_general_p:
        return None
    side = int(site.inputs[1].atom is view)
    factor, other = site.inputs[side], site.inputs[1 - side]
    label = factor.axes[axis]
    if label is None or other.atom is view or is_too_long(site):
        return None
    if label in site.spec.contracted:
        return Rewrite(
            eqn.outvars[0],
            eqn.invars,
            lambda values: bind(eqn, [read(atom, values) for atom in eqn.invars])[0],
        )
    if label in other.axes:
        return None

    # A gradient is transposed to the order of its weights, which each part's kernel can do.
    output, order = eqn.outvars[0], list(range(aval_of(eqn.outvars[0]).ndim))
    while output not in flow.outputs and [e.primitive for e in flow.users[output]] == [
        lax.transpose_p
    ]:
        (user,) = flow.users[output]
        output, order = user.outvars[0], [order[i] for i in user.params["permutation"]]

    def product(values: Values, part: jax.Array) -> jax.Array:
        factors = [with_axes(part, factor.axes, input_axes(eqn)[side])]
        factors.insert(1 - side, read(eqn.invars[1 - side], values))
        return lax.transpose(bind(eqn, factors)[0], order)

    return Rewrite(
        output,
        [*assembly.parts, eqn.invars[1 - side]],
        lambda values: lax.concatenate(
            [product(values, part) for part in parts(values)], order.index(label)
        ),
    )


def _summed(reduction: JaxprEqn, part: jax.Array) -> jax.Array:
    """XLA adds 16-bit numbers in 16 bits, and a part in longer runs than the whole."""
    wide = part.astype(FLOAT32) if part.dtype in HALVES else part
    total: jax.Array = bind(reduction, [wide])[0]
    return total.astype(part.dtype)
