"""Makes one call of two bare products of a few rows that share their input and their shape.

    k = gemm(x, wk); v = gemm(x, wv)    ->    k, v = gemm(x, wk, wv)

When decoding, such a product takes little longer than its launch. Both weights stay where they lie.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var

from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes
from jax_cutlass._fusion.analysis.dataflow import Dataflow, Producers
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing import copies, xla
from jax_cutlass._fusion.pricing.gain import problem_of
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.core import gemm, gemm_p

_MOST_ROWS = 64


def pair_calls(body: Body) -> Body:
    calls = [eqn for eqn in body.equations if eqn.primitive is gemm_p]
    producers = Producers(body.equations)
    inputs = variables(behind_reshapes(producers, eqn.invars[0]) for eqn in calls)
    if not body.policy.is_tuned or len(set(inputs)) == len(inputs):
        return body
    flow, waiting, pairs = body.flow, dict[Hashable, DotSite](), []
    for site in (region.site for region in flow.regions if _may_pair(flow, region.site)):
        if (first := waiting.pop(kind := _kind(body, site), None)) is None:
            waiting[kind] = site
        elif pair := _pair(body, first, site):
            pairs.append(pair)
    return splice(body, pairs)


def _may_pair(flow: Dataflow, site: DotSite) -> bool:
    """Weights must be given. Any that the program computes would have to be held together."""
    spec, atoms = site.spec, site.equations[0].invars
    if not (site.is_ours and spec.is_plain and spec.config == GemmConfig()):
        return False
    if spec.ragged or spec.quantizes or site.is_batched or site.is_too_long:
        return False
    if not (has_one_device(atoms) and all(isinstance(aval_of(x).size, int) for x in atoms)):
        return False
    rows = math.prod(site.sizes[label] for label in spec.a if label in spec.space)
    is_given = all(flow.producer(behind_reshapes(flow, x)) is None for x in spec.factors(atoms)[1])
    has_no_literal = all(isinstance(behind_reshapes(flow, atom), Var) for atom in atoms)
    return rows <= _MOST_ROWS and is_given and has_no_literal


def _kind(body: Body, site: DotSite) -> tuple[Any, ...]:
    """Returns what a pair's halves share. They may differ in reshapes, as into heads."""
    spec, call = site.spec, site.equations[0]
    local, costs = problem_of(spec, site.inputs), body.policy.device.profile.xla
    layout: Hashable = local.folded.problem, spec.nominal_dtype, spec.is_precise
    # Even Explicit axes of size 1 are part of a type, and a reshape may not keep them.
    has_axes = any(aval_of(x).sharding.mesh.explicit_axes for x in (*call.invars, *call.outvars))
    if has_axes or any(spec.scalings) or copies.transposed_sizes(local, site.inputs, costs):
        layout = spec, tuple(atom.aval for atom in call.invars)
    a = tuple(behind_reshapes(body.flow, atom) for atom in spec.factors(call.invars)[0])
    return layout, call.ctx, a, tuple(aval_of(x).manual_axis_type for x in call.invars)


def _pair(body: Body, first: DotSite, second: DotSite) -> Replacement | None:
    single, device, call = first.spec, body.policy.device, first.equations[0]
    dtypes = single.factor_dtypes(list(map(aval_of, call.invars)))
    a, b = single.factors(first.inputs)
    spec, inputs = single.bare(dtypes, single.result_dtypes * 2).on_factors([a, b, b], ())
    spec = replace(spec, space=single.space, results=single.results * 2)
    try:
        apart = 2 * problem_of(single, first.inputs).seconds(device)
        saved = apart - problem_of(spec, inputs).seconds(device)
    except UnfitError:
        return None
    if saved <= xla.error_seconds(apart, device):
        return None

    def function(*arrays: jax.Array) -> list[jax.Array]:
        factors, others = single.factors(arrays[: len(call.invars)]), arrays[len(call.invars) :]
        alike = [other.reshape(own.shape) for own, other in zip(factors[1], others, strict=True)]
        results = gemm(spec, *spec.on_factors([*factors, alike], ())[1])
        return [results[0], results[1].reshape(aval_of(second.outputs[0]).shape)]

    gains = (body.outer.place.of(site.equations[0]).gain or 0 for site in (first, second))
    atoms = [*call.invars, *second.spec.factors(second.equations[0].invars)[1]]
    outputs = first.outputs + second.outputs
    return Replacement(call, function, atoms, outputs, saved + sum(gains), signature=spec)
