"""Lists the kernels worth trying for a region, and takes the one that saves most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var

from jax_cutlass._base.jaxprs import size_in_bytes
from jax_cutlass._epilogue import errors
from jax_cutlass._fusion.analysis.candidates import (
    Candidate,
    bare_candidate,
    candidate_of,
    epilogue_of,
)
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.factors import narrow_factors
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.analysis.selections import selections
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.gain import Appraiser
from jax_cutlass._kernels.device import Device
from jax_cutlass._primitive.lowering.folding import summed_outside

NOTHING_TO_FUSE = "nothing follows that XLA does not fuse itself"
NO_GAIN = "our kernel is not expected to be faster"
TOO_LARGE = "its epilogue is beyond a kernel's limits"
SHARDED_SUM = "K is sharded, so nothing can be fused before the sum"
TOO_LONG = "it is too large for our kernels"


@dataclass(frozen=True)
class Choice:
    """The decision for one site."""

    # None leaves the site as it is, for this reason.
    candidate: Candidate | None
    reason: str
    # The values of the region that end up in memory.
    stored: Sequence[Var]
    # In seconds.
    gain: float = 0.0


def choose_candidates(flow: Dataflow, device: Device) -> list[Choice]:
    """One for each region. They go in order, as a kernel can read what earlier ones have stored."""
    residency, choices = Residency(flow), []
    for stage, region in enumerate(flow.regions):
        choice = _choose(flow, residency, region, device)
        residuals = 0 if choice.candidate else xla.dot_call(flow, residency, region).residuals
        residency.finish_stage(stage, choice.stored, residuals > 0)
        choices.append(choice)
    return choices


def _choose(flow: Dataflow, residency: Residency, region: SiteRegion, device: Device) -> Choice:
    site = region.site
    try:
        appraiser = Appraiser(flow, residency, region, device)
    except ValueError:
        return Choice(None, TOO_LONG, site.outputs)
    kept = list(appraiser.xla_dot.results)
    if appraiser.plain.is_partial_sum:
        is_long = summed_outside(site.spec, site.sizes)
        return Choice(None, TOO_LONG if is_long else SHARDED_SUM, kept)
    problem = appraiser.plain.folded.problem
    if problem.k == 1:
        return Choice(None, "it sums nothing", kept)

    if not flow.reranked.isdisjoint(site.outputs):
        return Choice(
            None, "a checkpoint ranks its values again, and must get the same order", kept
        )

    narrow = narrow_factors(flow, residency, site)
    is_slow_in_xla = xla.misalignment(problem, device) > 1 or problem.groups is not None
    wins_alone = not site.is_ours and (is_slow_in_xla or narrow is not None)
    reason, candidates = NOTHING_TO_FUSE, []
    for selection in selections(flow, region):
        epilogue = epilogue_of(flow, residency, region, selection.stored, selection.reductions)
        if len(epilogue.program.nodes) > errors.MAX_OPERATIONS:
            reason = TOO_LARGE
        elif (saved := appraiser.saved_seconds(epilogue, selection.is_reread)) > 0 or wins_alone:
            candidates.append((candidate_of(epilogue), saved))
    if wins_alone and all(candidate.spec != site.spec for candidate, _ in candidates):
        # With a bare kernel, a bias that XLA's GEMM would have added takes a pass of its own.
        left = appraiser.xla_dot.results - set(site.starts)
        lost = sum(xla.pass_seconds(2 * size_in_bytes(var), device) for var in left)
        candidates.append((bare_candidate(site), -lost))
    if narrow is not None:
        candidates += [
            (replace(candidate, inputs=narrow + candidate.inputs[len(narrow) :]), saved)
            for candidate, saved in candidates
        ]

    best, most = None, 0.0
    for candidate, saved in candidates:
        try:
            errors.check_limits(
                candidate.spec.program, len(candidate.spec.operands), len(candidate.spec.results)
            )
            gain = saved - appraiser.lost_seconds(candidate)
        except ValueError:
            reason = TOO_LARGE if reason == NOTHING_TO_FUSE else reason
            continue
        reason = NO_GAIN
        if gain > most:
            best, most = candidate, gain
    stored = kept if best is None else [output.var for output in best.outputs]
    return Choice(best, reason, stored, most)
