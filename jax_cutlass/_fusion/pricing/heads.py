"""Estimates how much time a head's kernels save over XLA's product and its passes over that."""

from dataclasses import dataclass, replace

import jax
from jax.extend.core import Var

from jax_cutlass._base.dtypes import BFLOAT16
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._fusion.analysis.candidates import Candidate
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.factors import narrow_factors
from jax_cutlass._fusion.analysis.head_plans import HeadPlan
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.choice import MORE_MEMORY, NO_GAIN
from jax_cutlass._fusion.pricing.gain import aval_as_read
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.dots import Input
from jax_cutlass._primitive.softmax.derivative import Derivative
from jax_cutlass._primitive.softmax.exponentials import StoredExponentials
from jax_cutlass._primitive.softmax.kernels import KernelCall, SoftmaxKernels
from jax_cutlass._primitive.softmax.stored_product import StoredProduct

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
    # The bytes of the factors that XLA must write for these kernels alone.
    copied_bytes: int = 0

    def with_copied_factors(self, device: Device) -> "HeadOffer":
        copies = [size_in_bytes(factor.atom) for factor in self.factors]
        seconds = sum(xla.pass_seconds(2 * size, device) for size in copies)
        return replace(self, gain=self.gain - seconds, copied_bytes=sum(copies))

    @property
    def objection(self) -> str | None:
        """Returns the cost model's reason to leave the head to XLA, if it has one."""
        if self.gain <= self.error:
            return NO_GAIN
        if self.copied_bytes > size_in_bytes(self.plan.source.head.product):
            return MORE_MEMORY
        # XLA's gradient of a bare logsumexp takes one array, and a padded factor would be more.
        is_padded = any(call.spec.unpadded for call in self.plan.kernels.calls)
        return MORE_MEMORY if is_padded and not self.plan.has_labels else None


def best_offer(
    flow: Dataflow, residency: Residency, plans: list[HeadPlan], scattered: float, policy: Policy
) -> HeadOffer:
    """Prices a head's plans. Raises UnfusableError if no kernel can compute its product.

    `scattered` is the bytes of the zeros into which XLA would scatter the gradients of picks.
    """
    head, device = plans[0].source.head, policy.device
    stage, costs = flow.stage(head.product), device.profile.softmax
    residency.advance_to(stage)
    try:
        appraiser = policy.appraise(flow, residency, flow.regions[stage])
    except UnfitError:
        raise UnfusableError("dot_general is too large for a kernel") from None
    if appraiser.plain.is_partial_sum:
        raise UnfusableError("dot_general sums over an axis that is sharded")
    narrow = None if head.gradients else narrow_factors(flow, residency, head.site)

    def pass_seconds(bytes_per_element: int) -> float:
        return xla.pass_seconds(bytes_per_element * head.site.elements / appraiser.shards, device)

    def offer(plan: HeadPlan, factors: tuple[Input, ...]) -> HeadOffer:
        is_expected = policy.expects_gradient and not head.gradients
        later = _kernels_under_grad(plan, factors) if is_expected else None
        kernels = later or plan.kernels
        forward = _candidate(plan, kernels.forward_call, factors)
        lost = appraiser.lost_seconds(forward)
        if isinstance(kernels, StoredProduct):
            # A pass reads the stored product, and writes its cotangent.
            lost += pass_seconds(2 * BFLOAT16.itemsize)
        elif kernels.backward_call:
            lost += appraiser.kernel_seconds(_candidate(plan, kernels.backward_call, factors))
        if isinstance(kernels, StoredExponentials):
            # A bias's gradient reads the exponentials once more.
            lost += costs.storing_seconds + len(plan.sums) * pass_seconds(BFLOAT16.itemsize)
        # The backward products are taken to be as fast as XLA's, and as uncertain as this one.
        error = (1 + (2 if later else len(head.gradients))) * appraiser.bare_error_seconds
        error += appraiser.error_seconds(forward) - appraiser.bare_error_seconds
        saved = sum(map(pass_seconds, _xla_passes(flow, plan, device)))
        if later:
            saved += pass_seconds(2 * aval_of(head.product).dtype.itemsize)
        if later or head.gradients:
            saved += xla.memory_seconds(costs.scatter_passes * scattered / appraiser.shards, device)
        return HeadOffer(plan, factors, saved - lost, error)

    choices = filter(None, [head.site.inputs, narrow])
    offers = [offer(plan, factors) for factors in choices for plan in plans]
    return max(offers, key=lambda offer: offer.gain)


def _kernels_under_grad(plan: HeadPlan, factors: tuple[Input, ...]) -> SoftmaxKernels | None:
    """What JAX's differentiation will make of a head that has no backward pass yet."""
    kernel = _candidate(plan, plan.kernels.forward_call, factors)
    avals = list(map(aval_as_read, kernel.inputs))
    try:
        return Derivative(kernel.spec, avals, [("product", 0)]).kernels
    except UnfusableError:
        return None


def _xla_passes(flow: Dataflow, plan: HeadPlan, device: Device) -> list[int]:
    """The fewest passes that XLA could make, each as the bytes that it moves for one logit."""
    head, late = plan.source.head, plan.source.late
    passes = set()
    for reduction in head.reductions:
        is_short = reduction.is_along_rows_up_to(device.profile.xla.longest_row)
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
        return [widths[0] + max(caps), *(later - width + max(caps) for later in widths[1:])]
    return widths


def _candidate(plan: HeadPlan, call: KernelCall, factors: tuple[Input, ...]) -> Candidate:
    """A kernel with stand-ins for the inputs that only its head will make."""
    site, statistics = plan.source.head.site, plan.kernels.statistics
    product, last = aval_of(site.outputs[0]), call.spec.space[-1]
    sizes = site.sizes | {last: call.width}

    def stand_in(labels: Labels, dtype: jax.typing.DTypeLike) -> Input:
        shape, sharding = [sizes[i] for i in labels], plan.source.head.views.sharding_for(labels)
        aval = product.update(shape=shape, dtype=dtype, sharding=sharding)
        return Input(Var(aval), labels, aval.dtype)

    is_padded = call.width != statistics.sizes[last]
    inputs = [
        stand_in(labels, factor.dtype) if is_padded and last in labels else factor
        for factor, labels in zip(factors, call.spec.inputs, strict=False)
    ]
    nodes = call.spec.program.nodes
    dtypes = {node.detail: node.dtype for node in nodes if node.operation == "operand"}
    inputs += [stand_in(labels, dtypes[i]) for i, labels in enumerate(call.spec.operands)]
    return Candidate(site, call.spec, tuple(inputs), ())
