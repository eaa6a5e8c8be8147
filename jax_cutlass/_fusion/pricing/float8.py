"""Estimates what a product saves in float8, quantising included."""

import math

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.products import as_multiplied, launched_problem
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.gain import aval_as_read
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._kernels.heuristic import best_seconds
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.products import forms_of
from jax_cutlass._primitive.lowering.local_problem import local_problem


def gain_and_error(
    flow: Dataflow, site: DotSite, call: JaxprEqn, policy: Policy
) -> tuple[float, float]:
    """In seconds, over our own kernel on the factors as they are. `call` would replace the site."""
    device = policy.device
    assert device is not None
    avals = list(map(aval_as_read, site.inputs))
    plain, narrow = local_problem(site.spec, avals), launched_problem(as_multiplied(call))
    before, after = (
        best_seconds(own.folded.problem, own.spec.config, device) for own in (plain, narrow)
    )
    for source, local, form in zip(
        site.inputs, plain.avals, forms_of(site.spec, avals), strict=False
    ):
        sharers = 1
        if isinstance(source.atom, Var) and not policy.expects_gradient:
            sharers = max(1, sum(map(is_product, flow.users[source.atom])))
        elements = math.prod(local.shape)
        stored = elements * aval_of(source.atom).dtype.itemsize
        # The quantiser reads it once for all its products. A pass for its scales is this one's own.
        after += xla.pass_seconds(stored / sharers + elements, device)
        after += xla.pass_seconds(stored, device) * (not form.has_blocks)
        after += xla.pass_seconds(2 * stored, device) * (not form.layout.is_in_order)
    costs = device.profile.xla
    return before - after, costs.error_seconds + costs.error_share * before
