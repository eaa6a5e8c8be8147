"""Finds values that need no product, but follow from arrays that some epilogue reads anyway.

The backward kernel of a gate reads `g` and `u`. If a weight's gradient needs `silu(g) * u` once
more, that kernel can write it too, and no pass has to read them again.
"""

from collections import defaultdict

from jax.extend.core import Var

from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._base.labels import Axes, own_axes
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion


def with_byproducts(flow: Dataflow) -> Dataflow:
    """Adds byproducts to regions. They keep their stages, so consumers may have to be delayed."""
    written = [var for var in flow.element_maps if var in flow.roots]
    factors = [var for var in written if all(map(flow.site_of, flow.users[var]))]
    awaited = _awaited(flow) if factors else set()
    # A value can wait if only products read it, and no other kernel can need their results.
    waiting = [
        var
        for var in factors
        if var not in flow.outputs and all(awaited.isdisjoint(e.outvars) for e in flow.users[var])
    ]
    readers: dict[Var, list[tuple[SiteRegion, Axes, set[Var]]]] = defaultdict(list)
    for region in flow.regions if waiting else ():
        for axes, arrays in _arrays_read(flow, region).items():
            for array in arrays:
                readers[array].append((region, axes, arrays))
    for var in waiting:
        needed, users, holder = _arrays_behind(flow, var), flow.users[var], flow.region_with(var)
        fewest = min((readers[array] for array in needed), key=len, default=[])
        places = (
            (region, axes)
            for region, axes, arrays in fewest
            if needed <= arrays
            and (holder is None or _may_take_over(flow, region, var))
            and region.site.elements == aval_of(var).size
            and not any(eqn in users for eqn in region.site.equations)
            and region.admits(flow.definitions[var], axes)
        )
        if (place := next(places, None)) and var not in flow.compared:
            region, axes = place
            region.axes[var] = axes
            if holder:
                # It would otherwise stay in memory from the forward pass on.
                del holder.axes[var]
    return flow


def _may_take_over(flow: Dataflow, region: SiteRegion, var: Var) -> bool:
    """Whether a region's kernel can take a value over from an earlier one's.

    Its consumers must be gradients of experts' weights, which can always wait.
    """
    sums_groups = all(site and site.spec.sums_groups for site in map(flow.site_of, flow.users[var]))
    return sums_groups and flow.stage(region.site.outputs[0]) > flow.stage(var)


def _awaited(flow: Dataflow) -> set[Var]:
    """Returns the values from which any value of a later stage is computed."""
    found: set[Var] = set()
    for eqn in reversed(flow.equations):
        inputs = flow.facts[eqn].variables
        if not found.isdisjoint(eqn.outvars):
            found.update(inputs)
        elif eqn.outvars:
            stage = flow.stage(eqn.outvars[0])
            found.update([var for var in inputs if flow.stage(var) != stage])
    return found


def _arrays_read(flow: Dataflow, region: SiteRegion) -> dict[Axes, set[Var]]:
    """Returns the arrays of the product's size that a region reads, by their labels."""
    found: dict[Axes, set[Var]] = defaultdict(set)
    for var, axes in region.axes.items():
        for source in _aligned_inputs(flow, var) or ():
            if source not in region.axes:
                found[axes] |= {source} if source in flow.roots else _arrays_behind(flow, source)
    return found


def _arrays_behind(flow: Dataflow, var: Var) -> set[Var]:
    """Returns the arrays at which a walk back through elementwise work of one shape ends."""

    def sources(value: Var) -> list[Var] | None:
        return None if value is not var and value in flow.roots else _aligned_inputs(flow, value)

    return {value for value in reach([var], lambda x: sources(x) or ()) if sources(value) is None}


def _aligned_inputs(flow: Dataflow, var: Var) -> list[Var] | None:
    """Returns a value's inputs of its size, or None unless it is elementwise and moves none."""
    if (element_map := flow.element_maps.get(var)) is None:
        return None
    aval, pairs = aval_of(var), zip(element_map.eqn.invars, element_map.sources, strict=True)
    whole = [(atom, source) for atom, source in pairs if aval_of(atom).size == aval.size]
    if any(s != own_axes(aval.shape) or aval_of(x).sharding != aval.sharding for x, s in whole):
        return None
    return variables(atom for atom, _ in whole)
