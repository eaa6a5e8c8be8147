"""Chooses which of a region's values and reductions a kernel would write.

Later work that needs other values of the region computes them again from those.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import Var

from jax_cutlass._base.graphs import cheapest_cut, reach
from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.equations import is_move, may_round, widens


@dataclass(frozen=True)
class Selection:
    """The values and reductions that a kernel writes."""

    stored: list[Var]
    reductions: list[Reduction]
    # Whether anything after the kernel recomputes from what it stores.
    is_reread: bool


def selections(flow: Dataflow, region: SiteRegion) -> Iterator[Selection]:
    """Yields up to three: with all possible reductions, with those over rows, and with none."""
    spec, sizes = region.site.spec, region.site.sizes
    sides = [
        [label for label in labels if label in spec.space and label not in other]
        for labels, other in [(spec.a, spec.b), (spec.b, spec.a)]
    ]
    longest = {max(side, key=sizes.__getitem__) for side in sides if side}
    possible = [each for each in region.reductions if longest & each.reduced_labels]
    over_rows = [each for each in possible if len(each.source_axes) - 1 not in each.positions]

    seen = []
    for reductions in dict.fromkeys([tuple(possible), tuple(over_rows), ()]):
        selection = _selection(flow, region, list(reductions))
        while unsafe := [e for e in selection.reductions if not _is_safe(flow, e, selection)]:
            safe = [each for each in selection.reductions if each not in unsafe]
            selection = _selection(flow, region, safe)
        if selection.reductions not in seen:
            seen.append(selection.reductions)
            yield selection


def _selection(flow: Dataflow, region: SiteRegion, reductions: list[Reduction]) -> Selection:
    """Stores the values that must be in memory, and the fewest bytes from which the rest follow."""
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
        compared = (var for var in values if var in twice and var in flow.compared)
        tested = [var for var in compared if may_round(flow.element_maps[var])]
        if not tested:
            return Selection([var for var in values if var in chosen], reductions, bool(wanted))
        kept.add(tested[-1])


def _sources(
    inputs: Mapping[Var, Sequence[Var]], results: Iterable[Var], given: Container[Var]
) -> set[Var]:
    """Returns the values that must be computed to get these results from the values `given`."""
    found = reach(results, lambda var: () if var in given else inputs[var])
    return {var for var in found if var not in given}


def _is_safe(flow: Dataflow, reduction: Reduction, selection: Selection) -> bool:
    """Whether later work sees the very values that a maximum or minimum was taken over.

    Softmax relies on `x - max(x) <= 0`, so x must be stored, and not be recomputed by XLA.
    """
    if not reduction.reducer.selects or not selection.stored:
        return True
    var = reduction.source
    while var not in selection.stored:
        element_map = flow.element_maps.get(var)
        if element_map is None or not (is_move(element_map) or widens(element_map.eqn)):
            return False
        (var,) = variables(element_map.eqn.invars)
    return True
