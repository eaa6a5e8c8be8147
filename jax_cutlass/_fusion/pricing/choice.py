"""Lists the kernels worth trying for a region, and takes the one that saves most."""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.sources import operation_name
from jax_cutlass._base.jaxprs import size_in_bytes
from jax_cutlass._epilogue import errors
from jax_cutlass._fusion.analysis.assemblies import assembly_of
from jax_cutlass._fusion.analysis.candidates import (
    Candidate,
    bare_candidate,
    candidate_of,
    epilogue_of,
)
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.factors import narrow_factors
from jax_cutlass._fusion.analysis.placements import copied_factors, has_one_device
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.analysis.selections import selections
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.absorption import Absorption, is_merged
from jax_cutlass._fusion.pricing.gain import Appraiser
from jax_cutlass._fusion.pricing.memory import copy_limit
from jax_cutlass._fusion.pricing.policy import NOT_TUNED, Policy
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.lowering.folding import summed_outside

NOTHING_TO_FUSE = "nothing follows that XLA does not fuse itself"
NO_GAIN = "our kernel is not expected to be faster"
MORE_MEMORY = "padded copies of odd-sized factors would raise the peak memory"
SMALL_SHARE = "the gain is too small a share of XLA's other work to be certain"
TOO_LARGE = "its epilogue is beyond a kernel's limits"
SHARDED_SUM = "K is sharded, so nothing can be fused before the sum"
RERANKED = "a checkpoint ranks its values again, and must get the same order"
TOO_LONG = "it is too large for our kernels"


@dataclass(frozen=True)
class Choice:
    """The decision for one site."""

    # None leaves the site as it is, for this reason.
    candidate: Candidate | None
    reason: str
    # The values of the region that end up in memory.
    stored: Sequence[Var]
    # The seconds that the best candidate would save, whether it is taken or not.
    estimate: float | None = None
    # The factors that the candidate needs padded.
    padded: Sequence[Var] = ()
    # Whether the reason is only that the region had nothing to gain.
    lacks_gain: bool = False

    @property
    def gain(self) -> float:
        return (self.estimate or 0.0) if self.candidate else 0.0


def choose_candidates(
    flow: Dataflow, policy: Policy, baselines: Mapping[Var, float]
) -> list[Choice]:
    """Decides on each region in order, as a kernel can read what earlier ones have stored."""
    if not policy.may_take_dots:
        return [Choice(None, NOT_TUNED, ())] * len(flow.regions)
    choose = functools.partial(_choose_in_order, flow, policy, baselines)
    residency, choices = choose(_Veto())
    padded = {var for choice in choices for var in choice.padded}
    limit = copy_limit(flow, residency, padded, policy.device.profile.padding)
    if limit is not None:
        residency, choices = choose(_Veto(most_padded=limit))
    gain = sum(choice.gain for choice in choices)
    if 0 < gain < xla.disturbance_seconds(flow, residency, policy.device):
        return choose(_Veto(everything=True))[1]
    return choices


@dataclass(frozen=True)
class _Veto:
    """The objections of the body as a whole to kernels that would pay by themselves."""

    # The bytes of the factors that a kernel may need padded.
    most_padded: float = math.inf
    everything: bool = False


def _choose_in_order(
    flow: Dataflow, policy: Policy, baselines: Mapping[Var, float], veto: _Veto
) -> tuple[Residency, list[Choice]]:
    residency, choices = Residency(flow), []
    for stage, region in enumerate(flow.regions):
        shares = [baselines[var] for var in region.site.outputs if var in baselines]
        baseline = sum(shares) * len(region.site.equations) / len(shares) if shares else None
        choice = _choose(flow, residency, region, policy, veto, baseline)
        if not choice.candidate and not region.site.is_ours:
            if Absorption(flow, residency, region).by_cublas(policy.has_triton).arrays:
                residency.results_with_residual.update(choice.stored)
            if is_merged(flow, region, policy.device.profile.xla):
                residency.merged_results.update(choice.stored)
        residency.finish_stage(stage, choice.stored)
        choices.append(choice)
    return residency, choices


def _choose(
    flow: Dataflow,
    residency: Residency,
    region: SiteRegion,
    policy: Policy,
    veto: _Veto,
    baseline: float | None,
) -> Choice:
    """Decides on one region. `baseline` is XLA's time for the dots that a pass replaced."""
    site = region.site
    try:
        appraiser = policy.appraise(flow, residency, region)
    except UnfitError as error:
        return Choice(None, f"{TOO_LONG}: {str(error).removesuffix('.')}", site.outputs)
    if baseline is not None:
        copied = copied_factors(flow, site, works_in_place=policy.works_in_place)
        if any(assembly_of(flow, x) and not has_one_device([x]) for x in copied):
            # To join factors along a sharded K, the devices would have to exchange them.
            return Choice(None, SHARDED_SUM, site.outputs)
        weights = (x for x in copied if site.spec.ragged and x is not site.inputs[0].atom)
        if sum(map(size_in_bytes, weights)) > sum(map(size_in_bytes, site.outputs)):
            # Anything beats XLA's grouped product, but our own needs no copy of every expert.
            return Choice(None, NO_GAIN, site.outputs)
        appraiser.measure_against(baseline, copied)
    kept = list(appraiser.xla_dot.results)
    if not flow.reranked.isdisjoint(site.outputs):
        return Choice(None, RERANKED, kept)

    offer = _best_offer(appraiser, at_any_cost=False)
    objection = None if policy.is_tuned and _pays(offer, appraiser) else offer.reason
    padded = appraiser.padded_factors(offer.candidate) if offer.candidate and not objection else []
    if sum(map(size_in_bytes, padded)) > veto.most_padded:
        objection = MORE_MEMORY
    objection = objection or (SMALL_SHARE if veto.everything else None)
    if objection and policy.take and not site.is_ours:
        offer = _best_offer(appraiser, at_any_cost=True)
    estimate, candidate = offer.gain if policy.is_tuned else None, offer.candidate
    offers = [candidate.replacement(estimate)] if candidate else []
    if (reason := policy.decide(offers, objection, flow.outer.place)) is None:
        return Choice(candidate, "", offers[0].outputs, estimate, padded)
    lacks_gain = reason in (NOTHING_TO_FUSE, NO_GAIN)
    if lacks_gain and (operation := _obstacle(flow, region)):
        reason = f"{reason}; fusion stops at {operation}"
    return Choice(None, reason, kept, estimate, lacks_gain=lacks_gain)


@dataclass(frozen=True)
class _Offer:
    """The best kernel for a region, and the reason to give if the cost model leaves it."""

    candidate: Candidate | None
    gain: float | None
    reason: str


def _pays(offer: _Offer, appraiser: Appraiser) -> bool:
    if offer.candidate is None or offer.gain is None:
        return False
    return offer.gain > appraiser.error_seconds(offer.candidate)


def _best_offer(appraiser: Appraiser, *, at_any_cost: bool) -> _Offer:
    """Returns the kernel that saves most. Only `at_any_cost` does it price one that must lose."""
    flow, residency, region = appraiser.flow, appraiser.residency, appraiser.region
    site, problem = region.site, appraiser.plain.folded.problem
    if appraiser.plain.is_partial_sum:
        reason = TOO_LONG if summed_outside(site.spec, site.sizes) else SHARDED_SUM
        bare = bare_candidate(site)
        gain = -appraiser.lost_seconds(bare) if appraiser.is_rewritten else None
        if len(moved := flow.transposed_products(region)) == len(site.outputs):
            bare = candidate_of(epilogue_of(flow, residency, region, moved, ()))
        return _Offer(bare, gain, reason)
    if problem.k == 1:
        return _Offer(bare_candidate(site), None, "it sums nothing")

    narrow = narrow_factors(flow, residency, site)
    may_be_bare = not site.is_ours and (at_any_cost or appraiser.is_slow_in_xla or bool(narrow))
    reason, candidates = NOTHING_TO_FUSE, []
    for selection in selections(flow, region):
        epilogue = epilogue_of(flow, residency, region, selection.stored, selection.reductions)
        if len(epilogue.program.nodes) > errors.MAX_OPERATIONS:
            reason = TOO_LARGE
        elif (saved := appraiser.saved_seconds(epilogue, selection.is_reread)) > 0 or may_be_bare:
            candidates.append((candidate_of(epilogue), saved))
    if may_be_bare and all(candidate.spec != site.spec for candidate, _ in candidates):
        # With a bare kernel, a bias that XLA's GEMM would have added takes a pass of its own.
        left = appraiser.xla_dot.results - set(site.starts)
        lost = appraiser.copy_seconds(size_in_bytes(var) / appraiser.shards for var in left)
        candidates.append((bare_candidate(site), -lost))
    if narrow is not None:
        candidates += [
            (replace(candidate, inputs=narrow + candidate.inputs[len(narrow) :]), saved)
            for candidate, saved in candidates
        ]

    offers = []
    for candidate, saved in candidates:
        spec = candidate.spec
        try:
            errors.check_limits(spec.program, len(spec.operands), len(spec.results))
            offers.append(_Offer(candidate, saved - appraiser.lost_seconds(candidate), NO_GAIN))
        except errors.EpilogueError:
            reason = TOO_LARGE
        except UnfitError as error:
            reason = str(error).removesuffix(".")
    return max(offers, key=lambda offer: offer.gain or 0, default=_Offer(None, None, reason))


def _obstacle(flow: Dataflow, region: SiteRegion) -> str | None:
    """Names the first consumer of a region that no epilogue can hold, other than a product.

    In softmax, `z - max(z)` is such a reader only because it needs the finished maximum. It is then
    the reduction that is named.
    """
    reductions = {each.eqn for each in region.reductions}
    for var in region.axes:
        for eqn in reversed(flow.users.get(var, ())):
            if eqn in reductions or is_product(eqn) or any(v in region.axes for v in eqn.outvars):
                continue
            if eqn.outvars and eqn.outvars[0] in flow.element_maps:
                if needed := _reduction_behind(flow, region, flow.inputs(eqn)):
                    return f"{needed}, whose result {eqn.primitive.name} needs"
                if flow.stage(eqn.outvars[0]) != flow.stage(var):
                    continue
            return operation_name(eqn)
    return None


def _reduction_behind(flow: Dataflow, region: SiteRegion, values: list[Var]) -> str | None:
    """Names one of the region's reductions that these values are computed from."""
    names = {each.result: each.eqn.primitive.name for each in region.reductions}
    stage = flow.stage(region.site.outputs[0])

    def is_end(var: Var) -> bool:
        return var in names or var in region.axes or flow.stage(var) != stage

    return next((names[var] for var in flow.ancestors(values, is_end) if var in names), None)


def replaceable_seconds(
    flow: Dataflow, policy: Policy, dots: Container[JaxprEqn], baselines: Mapping[Var, float]
) -> dict[JaxprEqn, float]:
    """Returns XLA's seconds for each of the dots, less the work that any kernel's factors need."""
    residency, seconds = Residency(flow), dict[JaxprEqn, float]()
    for stage, region in enumerate(flow.regions):
        equations = region.site.equations
        if any(eqn in dots for eqn in equations):
            residency.advance_to(stage)
            share = policy.appraise(flow, residency, region).replaceable_seconds / len(equations)
            seconds |= {eqn: baselines.get(eqn.outvars[0], share) for eqn in equations}
    return seconds
