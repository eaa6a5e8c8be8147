"""Has a kernel read quantised factors as they are stored, with their scales and zero points.

    w = ((q.reshape(g, 128, n) - z) * s).reshape(k, n); x @ w    ->    cutlass_gemm(x, (q, s, z))

The call has no epilogue yet. `take_dots` extends it as it does a user's own.

The kernels keep each sum within the range that it has with scaled weights, as in the program.
Only two factors in float8, or two in int8 with one scale for all of K, are multiplied as they are
stored. Where float8's scales multiply partial sums, that is the same if the product of two scales
is within float32's range.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.blocks import WHOLE, dequantize
from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, QUANTISED, SCALED, is_float
from jax_cutlass._base.jaxprs import Atom, aval_of, equations_in, read, run, variables
from jax_cutlass._base.labels import drop_unit_axes, labels_of, spread, with_axes
from jax_cutlass._base.loops import Loop
from jax_cutlass._base.placement import (
    broadcast_alike,
    conform,
    divided_axes,
    with_sharding_of,
    within_auto_axes,
)
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dequantizations import (
    Dequantization,
    dequantization_of,
    refusal_of,
)
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.loop_pairs import scan_like
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing.choice import NO_GAIN
from jax_cutlass._fusion.pricing.dequantizing import gain_and_error
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.dots import Input, as_value_of, input_axes, is_product
from jax_cutlass._primitive.gemm_spec import Scaling
from jax_cutlass._primitive.lowering.local_problem import likely_problem
from jax_cutlass._primitive.quantized import as_inputs
from jax_cutlass._report.products import only_call

WRITTEN_OUT = "XLA dequantises the weights on every call, and may write them out"


def read_quantized(body: Body) -> Body:
    policy = body.policy
    if not _may_read_quantized(body):
        return body
    replacements, baselines, declined = [], {}, dict(body.declined)
    with_epilogues = _gains_with_column_scales(body)
    for site in (region.site for region in body.flow.regions):
        if not isinstance(found := _found(body, site), list):
            declined |= dict.fromkeys(site.outputs if found else (), f"{WRITTEN_OUT}: {found}")
            continue
        offer = _replacement(site, found)
        call = only_call(offer.jaxpr)
        spec, avals = call.params["spec"], list(map(aval_of, call.invars))
        bare_gain, error = gain_and_error(body.flow, site, found, (spec, avals), policy)
        gains = [with_epilogues[eqn] for eqn in site.equations if eqn in with_epilogues]
        offer = replace(offer, gain=max(gains, default=bare_gain))
        objection = None if gains or bare_gain > error else NO_GAIN
        if policy.decide([offer], objection, body.outer.place):
            continue
        replacements.append(offer)
        if gains:
            # The dot and its epilogue pay together, so the epilogue need not clear the cost model's
            # error a second time.
            seconds = likely_problem(spec, avals).seconds(policy.device)
            baselines[site.outputs[0]] = seconds + max(bare_gain, error)
    new = splice(replace(body, declined=declined), replacements)
    stages = map(new.flow.stage, variables(new.renamed(baselines)))
    products = (new.flow.regions[stage].site.outputs[0] for stage in stages)
    return replace(new, baselines=dict(zip(products, baselines.values(), strict=True)))


def loops_over_stored_stacks(body: Body) -> Iterator[Replacement]:
    """Moves the dequantisation of each stack into the loop that slices it, beside its products."""
    if not body.loops or not _may_read_quantized(body):
        return
    graph, loops = body.graph, {loop.eqn: loop for loop in body.loops}
    for loop in (own for own in loops.values() if any(map(is_product, equations_in(own.jaxpr)))):
        stacks = {}
        for part, stack in zip(loop.slices, loop.parts(loop.eqn.invars)[2], strict=True):
            # A stack that anything else reads is written out in any case.
            if not isinstance(stack, Var) or stack in graph.outputs:
                continue
            if any(eqn not in loops for eqn in graph.readers[stack]):
                continue
            found = dequantization_of(graph, stack) if is_float(aval_of(stack).dtype) else None
            if found and found.values.order[0] == 0 and found.block[0] == 1:
                stacks[part] = found
        if stacks:
            yield _dequantizing_loop(loop, stacks)


def _dequantizing_loop(loop: Loop, stacks: Mapping[Var, Dequantization]) -> Replacement:
    given = dict(zip(loop.jaxpr.invars, loop.eqn.invars, strict=True))
    others = [var for var in given if var not in stacks]

    def function(*arrays: jax.Array) -> list[jax.Array]:
        remaining, stored = iter(arrays), {}
        inputs = {var: next(remaining) for var in others}
        for part, found in stacks.items():
            own = _stored_arrays(found, given[part], [next(remaining) for _ in found.views])
            stored[part] = [Var(ShapedArray(array.shape[1:], array.dtype)) for array in own]
            whole = (jnp.broadcast_to(array, (loop.length, *array.shape[1:])) for array in own)
            inputs.update(zip(stored[part], whole, strict=True))

        def turn(values: Values) -> list[Any]:
            for part, found in stacks.items():
                order, own = found.values.order[1:], [values[var] for var in stored[part]]
                block = [found.block[axis] for axis in order]
                dense = dequantize(block, aval_of(part).dtype, found.extra, *own)
                values[part] = conform(dense.transpose(np.argsort(order)), aval_of(part))
            run(loop.jaxpr.eqns, values)
            return [read(atom, values) for atom in loop.jaxpr.outvars]

        return scan_like(loop, list(inputs), turn)(*inputs.values())

    atoms = [*map(given.__getitem__, others), *(x.array for y in stacks.values() for x in y.views)]
    return Replacement(loop.eqn, function, atoms, loop.eqn.outvars)


def _may_read_quantized(body: Body) -> bool:
    dtypes = (getattr(atom.aval, "dtype", None) for eqn in body.equations for atom in eqn.invars)
    return body.policy.may_take_dots and any(x is not None and x in SCALED for x in dtypes)


def _found(body: Body, site: DotSite) -> list[Dequantization | None] | Refusal | None:
    """Returns each factor's dequantisation, or None if there is nothing to read or to report."""
    if site.is_ours or site.is_too_long or not body.flow.reranked.isdisjoint(site.outputs):
        return None
    found = [
        dequantization_of(body.flow, factor.atom) if is_float(factor.dtype) else None
        for factor in site.factors
    ]
    if not any(found):
        refusals = (refusal_of(body.flow, factor.atom) for factor in site.factors)
        return next(filter(None, refusals), None)
    # Float8 instructions keep fewer bits of a sum.
    if site.spec.is_precise and all(parts and is_float(_dtypes(parts)[0]) for parts in found):
        return None
    formats = {parts and _format(parts) for parts in found[1:]}
    return found if len(formats) == 1 else Refusal("the gate", "has halves in different formats")


def _format(found: Dequantization) -> Hashable:
    """Returns all that the halves of a pair must have in common."""
    layout = found.block, tuple(found.values.order), tuple(found.shared_axes)
    return (*layout, found.extra, *_dtypes(found))


def _dtypes(found: Dequantization) -> list[Any]:
    """Returns the dtypes of the arrays that the kernel gets."""
    avals = [aval_of(view.array) for view in found.views]
    # Their shardings may be on another mesh than the present one.
    plain = (
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals
    )
    return [array.dtype for array in jax.eval_shape(found.arrays, *plain)]


def _stored_arrays(found: Dequantization, factor: Atom, given: Sequence[Any]) -> list[jax.Array]:
    """Returns the kernel's inputs, sharded as the factor is along the axes that allow it."""
    aval, order = aval_of(factor), found.values.order
    sharding = aval.sharding.update(spec=jax.P(*(aval.sharding.spec[axis] for axis in order)))
    like = aval.update(shape=tuple(aval.shape[axis] for axis in order), sharding=sharding)
    # `auto_axes` may lie between an array and the factor, as it does in `dequantize`.
    given = [within_auto_axes(array, sharding.mesh) for array in given]
    types = like, *map(jax.typeof, given)
    meshes = {own.sharding.mesh for own in types if not own.sharding.mesh.empty}
    is_plain = len(meshes) < 2 and not any(map(divided_axes, types))
    return (found.arrays if is_plain else with_sharding_of(like, found.arrays))(*given)


def _replacement(site: DotSite, found: Sequence[Dequantization | None]) -> Replacement:
    sources = [*site.factors, *site.spec.named(site.inputs).group_sizes]
    pairs = list(zip(sources, [*found, None], strict=False))
    atoms: list[list[Atom]] = [
        [view.array for view in stored.views] if stored else [source.atom]
        for source, stored in pairs
    ]
    (a, scaling_a), (b, scaling_b) = (_side(*pair) for pair in pairs[:2])
    spec = replace(
        site.spec, a=labels_of(a.axes), b=labels_of(b.axes), scalings=(scaling_a, scaling_b)
    )

    def function(*arrays: jax.Array) -> list[jax.Array]:
        values, inputs = iter(arrays), []
        for (source, stored), wanted in zip(pairs, atoms, strict=True):
            given = [next(values) for _ in wanted]
            side, scaling = _side(source, stored)
            if stored and scaling:
                given = _stored_arrays(stored, source.atom, given)
                inputs.append(as_inputs(scaling, side.axes, given))
            else:
                array = lax.convert_element_type(given[0], source.dtype)
                inputs.append((drop_unit_axes(array, side.axes),))
        grouping = [sizes for (sizes,) in inputs[len(found) :]]
        results = gemm(spec, *spec.on_factors(inputs[: len(found)], grouping)[1])
        return list(map(as_value_of, site.outputs, results, site.starts.values()))

    return Replacement(site.equations[0], function, list(chain(*atoms)), site.outputs)


def _side(source: Input, found: Dequantization | None) -> tuple[Input, Scaling | None]:
    """Returns the factor with its axes in the order of the stored values."""
    if found is None:
        return source, None
    shared = labels_of(tuple(source.axes[axis] for axis in found.shared_axes))
    scaling = Scaling.along(source.axes, found.block, source.dtype, found.extra, shared)
    axes = tuple(source.axes[axis] for axis in found.values.order)
    return replace(source, axes=axes), scaling


def _gains_with_column_scales(body: Body) -> dict[JaxprEqn, float]:
    """Returns the seconds saved, for each dot that gains by reading weights with column scales.

        x @ (w.astype(bf16) * scale)    is priced as    (x @ w.astype(bf16)) * scale

    XLA can run either form as one GEMM, and our kernel takes about as long for either. The cost
    model knows the second, with its epilogue. That form is never run: it equals the first only if
    the unscaled sum fits in float32, which cannot be shown.
    """
    flow = body.flow
    proposals = [
        proposal
        for region in flow.regions
        for dot in region.site.equations
        if dot.primitive is lax.dot_general_p
        if (proposal := _scaled_afterwards(flow, dot, 1) or _scaled_afterwards(flow, dot, 0))
    ]
    if not (proposals and body.policy.is_tuned):
        return {}
    # The user is asked about the call that would really run.
    trial = splice(replace(body, policy=replace(body.policy, take=None)), proposals)
    choices = {new.anchor: trial.choice_for(new.outputs[0]) for new in proposals}
    return {
        dot: choice.gain
        for dot, choice in choices.items()
        if choice.candidate and any(x.dtype in QUANTISED for x in choice.candidate.inputs[:2])
    }


def _scaled_afterwards(flow: Dataflow, dot: JaxprEqn, side: int) -> Replacement | None:
    """Moves a factor's scales behind the dot. Returns None unless they are constant along K."""
    factor, axes, product = dot.invars[side], input_axes(dot)[side], aval_of(dot.outvars[0])
    found = dequantization_of(flow, factor)
    if found is None or found.extra or any(aval_of(x).dtype != BFLOAT16 for x in dot.invars):
        return None
    blocks = dict(zip(axes, found.block, strict=True))
    varying = [label for label in labels_of(axes) if blocks[label] != WHOLE]
    if not flow.is_read_once(factor) or any(x >= product.ndim or blocks[x] > 1 for x in varying):
        return None
    wide = dot.replace(params=dot.params | {"preferred_element_type": FLOAT32})
    stored_axes = tuple(axes[axis] for axis in found.values.order)
    scale_axes = tuple(label if label in varying else None for label in stored_axes)

    def function(other: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        values, scale = _stored_arrays(found, factor, arrays)
        weights = with_axes(values.astype(other.dtype), stored_axes, axes)
        (sums,) = bind(wide, [other, weights] if side else [weights, other])
        scale = drop_unit_axes(scale, scale_axes)
        scale = spread(scale, labels_of(scale_axes), tuple(range(product.ndim)))
        # A cast after the broadcast is done in the kernel, and needs no kernel of its own.
        return [(sums * broadcast_alike(sums, scale)[1].astype(FLOAT32)).astype(product.dtype)]

    inputs = [dot.invars[1 - side], *(view.array for view in found.views)]
    return Replacement(dot, function, inputs, dot.outvars)
