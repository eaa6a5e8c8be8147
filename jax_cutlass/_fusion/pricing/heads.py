"""Estimates how much time a head's kernels save over XLA's product and its passes over that."""

from dataclasses import dataclass

import jax
from jax.extend.core import Var

from jax_cutlass._base.dtypes import BFLOAT16
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._fusion.analysis.candidates import Candidate
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.factors import narrow_factors
from jax_cutlass._fusion.analysis.head_plans import HeadPlan
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.gain import Appraiser, aval_as_read
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.dots import Input
from jax_cutlass._primitive.softmax.derivative import Derivative
from jax_cutlass._primitive.softmax.exponentials import StoredExponentials
from jax_cutlass._primitive.softmax.stored_product import StoredProduct
from jax_cutlass._primitive.softmax.visits import Visit, Visits

# The soft caps that XLA stores in its first pass, to spare the later ones their arithmetic.
_STORED_CAPS = frozenset(["atan", "logistic", "tanh"])


@dataclass(frozen=True)
class HeadOffer:
    plan: HeadPlan
    # A and B, as the kernels read them.
    factors: tuple[Input, ...]
    gain: float
    # How far off that may be.
    error: float

    @property
    def pays(self) -> bool:
        """XLA's gradient of a bare logsumexp takes one array, and a padded factor would be more."""
        visits = filter(None, [self.plan.visits.first, self.plan.visits.second])
        is_padded = any(visit.spec.unpadded for visit in visits)
        return self.gain > self.error and (self.plan.has_labels or not is_padded)


def best_offer(
    flow: Dataflow, residency: Residency, plans: list[HeadPlan], scattered: float, policy: Policy
) -> HeadOffer | None:
    """None if K is sharded, or the product too large for a kernel.

    `scattered` is the bytes of the zeros into which XLA would scatter the gradients of picks.
    """
    head, device = plans[0].source.head, policy.device
    stage, costs = flow.stage(head.product), device.profile.softmax
    residency.advance_to(stage)
    try:
        appraiser = policy.appraise(flow, residency, flow.regions[stage])
    except UnfitError:
        return None
    if appraiser.plain.is_partial_sum:
        return None
    narrow = None if head.gradients else narrow_factors(flow, residency, head.site)

    def offer(plan: HeadPlan, factors: tuple[Input, ...]) -> HeadOffer:
        is_expected = policy.expects_gradient and not head.gradients
        later = _visits_under_grad(plan, factors) if is_expected else None
        visits = later or plan.visits
        first = _candidate(plan, visits.first, factors)
        lost = appraiser.lost_seconds(first)
        if isinstance(visits, StoredProduct):
            # A pass reads the stored product, and writes its cotangent.
            lost += _pass_seconds(plan, 2 * BFLOAT16.itemsize, appraiser, device)
        elif visits.second:
            lost += appraiser.kernel_seconds(_candidate(plan, visits.second, factors))
        if isinstance(visits, StoredExponentials):
            # A bias's gradient reads the exponentials once more.
            lost += costs.storing_seconds + len(plan.sums) * _pass_seconds(
                plan, BFLOAT16.itemsize, appraiser, device
            )
        # The backward products are taken to be as fast as XLA's, and as uncertain as this one.
        error = (1 + (2 if later else len(head.gradients))) * appraiser.bare_error_seconds
        error += appraiser.error_seconds(first) - appraiser.bare_error_seconds
        saved = _xla_seconds(flow, plan, appraiser, device)
        if later:
            saved += _pass_seconds(
                plan, 2 * aval_of(head.product).dtype.itemsize, appraiser, device
            )
        if later or head.gradients:
            saved += xla.memory_seconds(costs.scatter_passes * scattered / appraiser.shards, device)
        return HeadOffer(plan, factors, saved - lost, error)

    choices = filter(None, [head.site.inputs, narrow])
    offers = [offer(plan, factors) for factors in choices for plan in plans]
    return max(offers, key=lambda offer: offer.gain)


def _visits_under_grad(plan: HeadPlan, factors: tuple[Input, ...]) -> Visits | None:
    """What JAX's differentiation will make of a head that has no backward pass yet."""
    kernel = _candidate(plan, plan.visits.first, factors)
    try:
        return Derivative(
            kernel.spec, list(map(aval_as_read, kernel.inputs)), [("product", 0)]
        ).visits
    except UnfusableError:
        return None


def _xla_seconds(flow: Dataflow, plan: HeadPlan, appraiser: Appraiser, device: Device) -> float:
    """The fewest passes that XLA could make, each reading only the product or its capped copy."""
    head, late = plan.source.head, plan.source.late
    passes = set()
    for reduction in head.reductions:
        shape = aval_of(reduction.source).shape
        is_short = (
            reduction.positions == (len(shape) - 1,) and shape[-1] <= device.profile.xla.longest_row
        )
        if reduction not in (*plan.picks, *plan.sums):
            # XLA takes a short row's maximum and sum in one kernel.
            passes.add((reduction.reduced_labels, reduction.source in late and not is_short))
    width = aval_of(head.product).dtype.itemsize
    widths = [width] * len(passes)
    widths += [width + aval_of(each.cotangent).dtype.itemsize for each in head.gradients[:1]]
    caps = [
        aval_of(var).dtype.itemsize
        for var in head.axes
        if var not in late and flow.definitions[var].primitive.name in _STORED_CAPS
    ]
    if caps and len(widths) > 1:
        widths = [widths[0] + max(caps), *(own - width + max(caps) for own in widths[1:])]
    return sum(_pass_seconds(plan, own, appraiser, device) for own in widths)


def _pass_seconds(plan: HeadPlan, width: int, appraiser: Appraiser, device: Device) -> float:
    return xla.pass_seconds(width * plan.source.head.site.elements / appraiser.shards, device)


def _candidate(plan: HeadPlan, visit: Visit, factors: tuple[Input, ...]) -> Candidate:
    """A kernel with stand-ins for the inputs that only its head will make."""
    site, statistics = plan.source.head.site, plan.visits.statistics
    product, last = aval_of(site.outputs[0]), visit.spec.space[-1]
    sizes = site.sizes | {last: visit.width}
    sharded = dict(zip(site.starts[site.outputs[0]], product.sharding.spec, strict=False))

    def stand_in(labels: Labels, dtype: jax.typing.DTypeLike) -> Input:
        sharding = product.sharding.update(spec=jax.P(*map(sharded.get, labels)))
        aval = product.update(
            shape=[sizes[label] for label in labels], dtype=dtype, sharding=sharding
        )
        return Input(Var(aval), labels, aval.dtype)

    is_padded = visit.width != statistics.sizes[last]
    inputs = [
        stand_in(labels, factor.dtype) if is_padded and last in labels else factor
        for factor, labels in zip(factors, visit.spec.inputs, strict=False)
    ]
    nodes = visit.spec.program.nodes
    dtypes = {node.detail: node.dtype for node in nodes if node.operation == "operand"}
    inputs += [stand_in(labels, dtypes[i]) for i, labels in enumerate(visit.spec.operands)]
    return Candidate(site, visit.spec, tuple(inputs), ())
