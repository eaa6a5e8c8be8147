"""Quantises each factor once, for all its products and along both axes.

    gemm(h, w); gemm(h.T, dy)    ->    p, q = quantize(g, u); gemm(p, ...); gemm(q, ...)

The quantiser also does the elementwise work before it, here `h = silu(g) * u`. A product whose
blocks Auto axes may cut is left out, so that each device can quantise its own part of K.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.jaxprs import Atom, aval_of, trace_beside, variables
from jax_cutlass._base.labels import drop_unit_axes, labels_of
from jax_cutlass._fusion.analysis.constraints import Divisions
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._fusion.analysis.prologues import Prologue, axes_of, prologues_of
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.products import (
    Form,
    Layout,
    forms_of,
    multiply,
    quantize,
    why_not_in_float8,
)
from jax_cutlass._primitive.float8.quantizer import Quantizer
from jax_cutlass._report.products import quantizes


class _Need(NamedTuple):
    """A factor, and the form in which a product wants it quantised."""

    factor: Var
    form: Form


def share_quantizers(body: Body) -> Body:
    if body.policy.expects_gradient or not any(map(quantizes, body.equations)):
        return body
    flow, divisions = body.flow, Divisions(body.flow)
    sites = (region.site for region in flow.regions if region.site.spec.quantizes)
    calls = [site.equations[0] for site in sites if _may_share(site, divisions)]
    # The factors that a mesh may have to gather in 16 bits, for a quantiser or for another product.
    others = set(filter(is_product, body.equations)) - set(calls)
    wanted = (need for call in calls for need in _needs(flow, call, ()))
    gathered = {x.factor for x in wanted if x.form.gathers or others & {*flow.users[x.factor]}}
    needs = {call: list(_needs(flow, call, gathered)) for call in calls}
    # Without constraints before and after a product, XLA must learn its sharding from the factor.
    placed = {eqn.outvars[0] for eqn in body.equations if constrained_sharding(eqn)}
    before = flow.ancestors(placed, lambda _: False)
    constrained = {
        x
        for x in gathered & placed
        if any(y.outvars[0] in before for y in flow.users[x] if is_product(y))
    }
    first_reader = {need: call for call in reversed(calls) for need in needs[call]}
    alike: dict[tuple[Layout, Hashable], list[_Need]] = defaultdict(list)
    for need in dict.fromkeys(need for call in calls for need in needs[call]):
        # Values of one stage cannot depend on each other's products.
        key = flow.stage(need.factor), aval_of(need.factor).shape
        alike[need.form.layout, key].append(need)

    copies: dict[_Need, Sequence[Var]] = {}
    replacements = []
    for (layout, _), group in alike.items():
        factors = list(dict.fromkeys(need.factor for need in group))
        prologues = prologues_of(flow, factors, layout.matrices, needs)
        for prologue in prologues if layout.is_in_order else map(Prologue.reading, factors):
            served = [need for need in group if need.factor in prologue.factors]
            replacements.append(_quantizer(first_reader[served[0]], prologue, served, constrained))
            outputs = replacements[-1].outputs
            copies |= {need: outputs[2 * i : 2 * i + 2] for i, need in enumerate(served)}
    replacements += [_product(call, [copies[need] for need in needs[call]]) for call in calls]
    return splice(body, replacements)


def _may_share(site: DotSite, divisions: Divisions) -> bool:
    """Whether a call has whole blocks on each device, no literal factor and no label of size 1."""
    spec, avals = site.spec, [aval_of(source.atom) for source in site.inputs]
    factors = (source.atom for source in spec.named(site.inputs).values)
    if not all(isinstance(atom, Var) and 1 not in aval_of(atom).shape for atom in factors):
        return False
    if spec.sums_groups:
        # Its quantisers leave out the rows that belong to no group.
        return False
    return not why_not_in_float8(spec, avals) and divisions.keep_blocks_whole(site, avals)


def _needs(flow: Dataflow, call: JaxprEqn, gathered: Collection[Var]) -> Iterator[_Need]:
    spec = call.params["spec"]
    factors = [_with_unit_axes(flow, x) for x in variables(spec.named(call.invars).values)]
    places = [place for place, factor in enumerate(factors) if factor in gathered]
    return map(_Need, factors, forms_of(spec, list(map(aval_of, call.invars)), places))


def _with_unit_axes(flow: Dataflow, factor: Var) -> Var:
    """Returns the value before any axes of size 1 were dropped, which other products read too."""
    while (step := flow.element_maps.get(factor)) and is_move(step):
        (source,), (axes,) = step.eqn.invars, step.input_axes(axes_of(factor))
        if not isinstance(source, Var) or axes != axes_of(source):
            break
        factor = source
    return factor


def _quantizer(
    reader: JaxprEqn, prologue: Prologue, needs: Sequence[_Need], gathered: set[Var]
) -> Replacement:
    """Returns a quantiser whose outputs are the values and the scales for each need."""
    quantizer = Quantizer(
        needs[0].form.layout.matrices,
        prologue.program,
        tuple(labels_of(axes) for _, axes in prologue.operands),
        tuple(need.form.copy_of(prologue.factors.index(need.factor)) for need in needs),
        shares_gather=gathered.issuperset(prologue.factors),
    )
    sources = [*prologue.operands, *((factor, axes_of(factor)) for factor in prologue.factors)]

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = [drop_unit_axes(x, axes) for x, (_, axes) in zip(arrays, sources, strict=True)]
        count = len(prologue.operands)
        return quantize(needs[0].form.layout, quantizer, given[:count], given[count:])

    inputs: list[Atom] = [atom for atom, _ in sources]
    outputs = list(map(Var, trace_beside(reader, function, inputs).out_avals))
    return Replacement(reader, function, inputs, outputs)


def _product(call: JaxprEqn, factors: Sequence[Sequence[Var]]) -> Replacement:
    function = functools.partial(multiply, call.params["spec"], aval_of(call.invars[0]).shape)
    inputs = [*(var for copy in factors for var in copy), *call.invars[len(factors) :]]
    return Replacement(call, function, inputs, call.outvars)
