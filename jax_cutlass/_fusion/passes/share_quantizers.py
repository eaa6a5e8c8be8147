"""Quantises each factor once, for all its products and along both axes.

    gemm(h, w); gemm(h.T, dy)    ->    p, q = quantize(g, u); gemm(p, ...); gemm(q, ...)

The quantiser also does the elementwise work before it, here `h = silu(g) * u`.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, trace_beside
from jax_cutlass._base.labels import drop_unit_axes, labels_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._fusion.analysis.prologues import Prologue, axes_of, prologues_of
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.float8.products import (
    Form,
    Layout,
    forms_of,
    length_of_k,
    multiply,
    quantize,
    why_not_in_float8,
)
from jax_cutlass._primitive.float8.quantizer import Quantizer
from jax_cutlass._report.products import quantizes


@dataclass(frozen=True)
class _Need:
    """A factor, and the form in which a product wants it quantised."""

    factor: Var
    form: Form


def share_quantizers(body: Body) -> Body:
    calls = [eqn for eqn in body.equations if _may_share(eqn)]
    if not calls or body.policy.expects_gradient:
        return body
    flow = body.flow
    needs = {call: list(_needs(flow, call)) for call in calls}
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
            replacements.append(_quantizer(first_reader[served[0]], layout, prologue, served))
            outputs = replacements[-1].outputs
            copies |= {need: outputs[2 * i : 2 * i + 2] for i, need in enumerate(served)}
    replacements += [_product(call, [copies[need] for need in needs[call]]) for call in calls]
    return splice(body, replacements)


def _may_share(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call in float8 with no literal factor and no label of size 1."""
    if not quantizes(eqn):
        return False
    spec = eqn.params["spec"]
    factors = spec.named(eqn.invars).values
    is_usual = all(isinstance(atom, Var) and 1 not in aval_of(atom).shape for atom in factors)
    return is_usual and not why_not_in_float8(spec, list(map(aval_of, eqn.invars)))


def _needs(flow: Dataflow, call: JaxprEqn) -> Iterator[_Need]:
    forms = forms_of(call.params["spec"], list(map(aval_of, call.invars)))
    for factor, form in zip(call.invars, forms, strict=False):
        assert isinstance(factor, Var)
        yield _Need(_with_unit_axes(flow, factor), form)


def _with_unit_axes(flow: Dataflow, factor: Var) -> Var:
    """Returns the value before any axes of size 1 were dropped, which other products read too."""
    while (step := flow.element_maps.get(factor)) and is_move(step):
        (source,), (axes,) = step.eqn.invars, step.input_axes(axes_of(factor))
        if not isinstance(source, Var) or axes != axes_of(source):
            break
        factor = source
    return factor


def _quantizer(
    reader: JaxprEqn, layout: Layout, prologue: Prologue, needs: Sequence[_Need]
) -> Replacement:
    """Returns a quantiser whose outputs are the values and the scales for each need."""
    quantizer = Quantizer(
        layout.matrices,
        prologue.program,
        tuple(labels_of(axes) for _, axes in prologue.operands),
        tuple(need.form.copy_of(prologue.factors.index(need.factor)) for need in needs),
    )
    sources = [*prologue.operands, *((factor, axes_of(factor)) for factor in prologue.factors)]

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = [drop_unit_axes(x, axes) for x, (_, axes) in zip(arrays, sources, strict=True)]
        if not layout.is_in_order:
            given = [lax.transpose(array, layout.order) for array in given]
        count = len(prologue.operands)
        copies = quantize(layout, quantizer, given[:count], given[count:])
        return [array for copy in copies for array in copy]

    inputs: list[Atom] = [atom for atom, _ in sources]
    outputs = list(map(Var, trace_beside(reader, function, inputs).out_avals))
    return Replacement(reader, function, inputs, outputs)


def _product(call: JaxprEqn, factors: Sequence[Sequence[Var]]) -> Replacement:
    spec, count = call.params["spec"], 2 * len(factors)
    product = functools.partial(multiply, spec, length_of_k(spec, aval_of(call.invars[0])))

    def function(*arrays: Any) -> Sequence[jax.Array]:
        return product([(arrays[i], arrays[i + 1]) for i in range(0, count, 2)], arrays[count:])

    inputs = [*(var for copy in factors for var in copy), *call.invars[len(factors) :]]
    return Replacement(call, function, inputs, call.outvars)
