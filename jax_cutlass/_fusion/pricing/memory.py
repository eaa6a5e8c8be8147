"""Estimates a body's peak memory, to keep padded copies from doubling its largest arrays.

XLA can write a gradient over the logits that it comes from, but not a padded gradient.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection

from jax.extend.core import Var

from jax_cutlass._base.compat.equations import body_that_xla_inlines
from jax_cutlass._base.jaxprs import size_in_bytes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import needed_in_memory
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._kernels.profiles.profile import PaddingLimits
from jax_cutlass._primitive.dots import is_product


def copy_limit(
    flow: Dataflow, residency: Residency, padded: Collection[Var], limits: PaddingLimits
) -> float | None:
    """Returns the most bytes that a kernel may pad, or None if `padded` does not raise the peak."""
    computed = {var for var in padded if var in flow.definitions}
    if not computed:
        return None
    held = {
        var
        for var, eqn in flow.definitions.items()
        if residency.holds(var) and (var in residency.results or not is_product(eqn))
        if var in flow.roots or not _is_computed_by_its_reader(flow, var)
    }
    last_reads = _last_reads(flow, held)
    temporaries = {var: last_reads[var] for var in held - flow.outputs if var in last_reads}
    peak = _peak_bytes(flow, residency, temporaries, set())
    rise = _peak_bytes(flow, residency, temporaries, computed) - peak
    lasting = [var for var in last_reads if var in flow.outputs or var not in flow.definitions]
    whole = peak + sum(map(_bytes, lasting))
    is_raised = rise > max(limits.certain_rise * peak, limits.harmful_rise * whole)
    return limits.harmless_copy * peak if is_raised else None


def _is_computed_by_its_reader(flow: Dataflow, var: Var) -> bool:
    """Whether a value comes from a call that XLA inlines and then treats as elementwise work.

    A softmax with a custom derivative is such a call. XLA stores only its rows' statistics.
    """
    eqn = flow.definitions[var]
    if body_that_xla_inlines(eqn) is None or needed_in_memory(eqn):
        return False
    shapes = [getattr(source.aval, "shape", None) for source in flow.inputs(eqn)]
    return getattr(var.aval, "shape", ()) in shapes


def _bytes(var: Var) -> int:
    """Returns a value's size, or 0 for a token or an array of symbolic size."""
    return size_in_bytes(var) if isinstance(getattr(var.aval, "size", None), int) else 0


def _last_reads(flow: Dataflow, held: set[Var]) -> dict[Var, int]:
    """Returns the last step that needs each value. One that is not stored is recomputed there."""
    last_reads = dict.fromkeys(flow.outputs, len(flow.equations))
    for step, eqn in reversed(list(enumerate(flow.equations))):
        if needed := [var for var in eqn.outvars if var in last_reads]:
            is_kernel = is_product(eqn) or not held.isdisjoint(needed)
            until = step if is_kernel else max(last_reads[var] for var in needed)
            for var in flow.inputs(eqn):
                last_reads[var] = max(until, last_reads.get(var, until))
    return last_reads


def _peak_bytes(
    flow: Dataflow, residency: Residency, temporaries: dict[Var, int], padded: set[Var]
) -> int:
    """Returns the peak if equations run in order. `temporaries` gives each one's last read."""
    ending: dict[int, list[int]] = defaultdict(list)
    for var, step in temporaries.items():
        ending[step].append(_bytes(var))
    steps = {eqn: step for step, eqn in enumerate(flow.equations)}
    starting, passing = [0] * len(steps), [0] * len(steps)
    for var in temporaries:
        size, step = _bytes(var), steps[flow.definitions[var]]
        starting[step] += size
        is_elementwise = var in flow.element_maps or _is_computed_by_its_reader(flow, var)
        is_elementwise = is_elementwise and var not in residency.results
        # XLA pads a value as it computes it, unless something else needs it without padding.
        is_only_padded = is_elementwise and var in padded and all(map(is_product, flow.users[var]))
        if is_elementwise and not is_only_padded and size in ending[step]:
            passing[step] -= size
        if var in padded and not is_only_padded:
            for user in filter(is_product, flow.users[var]):
                passing[steps[user]] += size
    held = itertools.accumulate(size - sum(ending[step - 1]) for step, size in enumerate(starting))
    return max(map(sum, zip(held, passing, strict=True)))
