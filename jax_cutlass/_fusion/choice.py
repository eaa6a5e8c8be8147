"""Lists the kernels worth trying for a region, and takes the one that saves most."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var

from jax_cutlass._base.jaxprs import aval_of, size_in_bytes, variables
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._fusion import xla
from jax_cutlass._fusion.cut import cheapest_cut
from jax_cutlass._fusion.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.equations import is_move, may_round, widens
from jax_cutlass._fusion.factors import narrow_factors
from jax_cutlass._fusion.gain import Appraiser
from jax_cutlass._fusion.kernel import Kernel, bare_kernel, epilogue_of, kernel_of
from jax_cutlass._fusion.memory import Memory
from jax_cutlass._kernels.device import Device
from jax_cutlass._primitive.lowering.folding import summed_outside

NOTHING_TO_FUSE = "nothing follows that XLA does not fuse itself"
NO_GAIN = "our kernel is not expected to be faster"
TOO_LARGE = "its epilogue is beyond a kernel's limits"
SHARDED_SUM = "K is sharded, so nothing can be fused before the sum"
TOO_LONG = "it is too large for our kernels"


@dataclass(frozen=True)
class Choice:
    # None leaves the site as it is, for this reason.
    kernel: Kernel | None
    reason: str
    # The values of the region that end up in memory.
    stored: Sequence[Var]
    # In seconds.
    gain: float = 0.0


@dataclass(frozen=True)
class _Selection:
    stored: list[Var]
    reductions: list[Reduction]
    # Whether anything after the kernel recomputes from what it stores.
    is_reread: bool


def choose_kernel(flow: Dataflow, memory: Memory, region: SiteRegion, device: Device) -> Choice:
    site = region.site
    try:
        appraiser = Appraiser(flow, memory, region, device)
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

    narrow = narrow_factors(flow, memory, site)
    is_slow_in_xla = xla.misalignment(problem, device) > 1 or problem.groups is not None
    wins_alone = not site.is_ours and (is_slow_in_xla or narrow is not None)
    reason, candidates = NOTHING_TO_FUSE, []
    for selection in _selections(flow, region):
        epilogue = epilogue_of(flow, memory, region, selection.stored, selection.reductions)
        if len(epilogue.program.nodes) > errors.MAX_OPERATIONS:
            reason = TOO_LARGE
        elif (saved := appraiser.saved_seconds(epilogue, selection.is_reread)) > 0 or wins_alone:
            candidates.append((kernel_of(epilogue), saved))
    if wins_alone and all(kernel.spec != site.spec for kernel, _ in candidates):
        # XLA's own call would have added the bias, which now takes a pass.
        left = appraiser.xla_dot.results - set(site.seeds)
        lost = sum(xla.pass_seconds(2 * size_in_bytes(var), device) for var in left)
        candidates.append((bare_kernel(site), -lost))
    if narrow is not None:
        candidates += [
            (replace(kernel, inputs=narrow + kernel.inputs[len(narrow) :]), saved)
            for kernel, saved in candidates
        ]

    best, most = None, 0.0
    for kernel, saved in candidates:
        try:
            errors.check_limits(
                kernel.spec.program, len(kernel.spec.operands), len(kernel.spec.results)
            )
            gain = saved - appraiser.lost_seconds(kernel)
        except ValueError:
            reason = TOO_LARGE if reason == NOTHING_TO_FUSE else reason
            continue
        reason = NO_GAIN
        if gain > most:
            best, most = kernel, gain
    stored = kept if best is None else [output.var for output in best.outputs]
    return Choice(best, reason, stored, most)


def _selections(flow: Dataflow, region: SiteRegion) -> Iterator[_Selection]:
    """With every reduction that a kernel can do, with those over rows alone, and with none."""
    spec, sizes = region.site.spec, region.site.sizes
    sides = [
        [label for label in own if label in spec.space and label not in other]
        for own, other in [(spec.a, spec.b), (spec.b, spec.a)]
    ]
    longest = {max(side, key=sizes.__getitem__) for side in sides if side}
    possible = [each for each in region.reductions if longest & each.reduced_labels]
    over_rows = [each for each in possible if len(each.source_axes) - 1 not in each.positions]

    seen = []
    for reductions in (possible, over_rows, []):
        selection = _selection(flow, region, reductions)
        while unsafe := [e for e in selection.reductions if not _is_safe(flow, e, selection)]:
            selection = _selection(
                flow, region, [e for e in selection.reductions if e not in unsafe]
            )
        if selection.reductions not in seen:
            seen.append(selection.reductions)
            yield selection


def _selection(flow: Dataflow, region: SiteRegion, reductions: list[Reduction]) -> _Selection:
    """Stores the roots, and the fewest further bytes from which all else can be recomputed."""
    values = region.axes
    inputs = {
        var: [source for source in flow.inputs(flow.definitions[var]) if source in values]
        for var in values
    }
    inside = {flow.definitions[var] for var in values} | {each.eqn for each in reductions}
    wanted = [
        var for var in values if var not in flow.roots and not inside.issuperset(flow.users[var])
    ]
    # Of two choices of equal size, the one with fewer arrays is a little cheaper.
    prices = {var: 8 * aval_of(var).dtype.itemsize + 1 for var in values}
    kept = set(flow.roots.intersection(values))
    reduced = [each.source for each in reductions]
    while True:
        prices = {var: 0 if var in kept else price for var, price in prices.items()}
        chosen = kept.union(cheapest_cut(inputs, prices, wanted))
        twice = _sources(inputs, [*chosen, *reduced], ()) & _sources(inputs, wanted, chosen)
        # A guard in one kernel and the code that it guards in another must read one array.
        tested = [v for v in values if v in twice and v in flow.tested and may_round(flow.steps[v])]
        if not tested:
            return _Selection([var for var in values if var in chosen], reductions, bool(wanted))
        kept.add(tested[-1])


def _sources(
    inputs: Mapping[Var, Sequence[Var]], results: Iterable[Var], given: Container[Var]
) -> set[Var]:
    """What must be computed to get these results from the values `given`."""
    found = set(results)
    for var in reversed(list(inputs)):
        if var in found and var not in given:
            found.update(inputs[var])
    return {var for var in found if var not in given}


def _is_safe(flow: Dataflow, reduction: Reduction, selection: _Selection) -> bool:
    """A maximum must be among the values that later work sees, as softmax relies on that."""
    if not reduction.reducer.selects or not selection.stored:
        return True
    var = reduction.source
    while var not in selection.stored:
        step = flow.steps.get(var)
        if step is None or not (is_move(step) or widens(step.eqn)):
            return False
        (var,) = variables(step.eqn.invars)
    return True
