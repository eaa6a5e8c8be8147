"""Describes chained products as they stand in a jaxpr, for `epilogue=` and `fuse` alike.

First products start a region. *Items* end it: second products, reductions, and stored values.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import FLOAT32, HALVES
from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import Axes, Labels, labels_of
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._epilogue.front_end import Operand, Reduction, Region
from jax_cutlass._epilogue.reducers import MAXIMUM, MINIMUM, SUM
from jax_cutlass._epilogue.scalarize import ElementMap


@dataclass(frozen=True, eq=False)
class SecondProduct:
    """A dot of one of the region's values, its `source`, with a `factor` from outside."""

    eqn: JaxprEqn
    source: Var
    factor: Atom
    factor_axes: Axes
    # The label of the factor's last free axis. Any other free axis is a batch axis.
    width: int
    result_axes: Axes
    reduced_labels: frozenset[int]
    # The order in which the result's axes are wanted in memory.
    layout: Labels

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]


@dataclass(frozen=True, eq=False)
class Store:
    """One of the region's values, which something outside it reads."""

    source: Var
    result_axes: Axes
    reduced_labels: frozenset[int] = frozenset()

    @property
    def result(self) -> Var:
        return self.source


Item = Reduction | SecondProduct | Store


@dataclass(frozen=True)
class ChainGraph:
    region: Region
    # The labels of M and N, even if those have the size 1.
    row: int
    column: int
    products: Sequence[Var]
    # For each first product, the factor of its rows and that of its columns, if they are atoms.
    factors: Mapping[Var, tuple[Operand, Operand]]
    # In the order of their equations.
    items: Sequence[Item]
    # How a kernel computes a value. Besides the region's, it may compute masks and the like.
    element_maps: Mapping[Var, ElementMap]
    # Gives the results of the items that an atom is computed from. A result needs only itself.
    needs: Callable[[Atom], frozenset[Var]]
    # The reductions that an ordinary kernel runs, such as `argmax`.
    lone: Collection[Reduction] = ()

    @property
    def has_softmax(self) -> bool:
        return has_extreme(self.region)

    @property
    def all_factors(self) -> list[Operand]:
        """The factors of the first products, and then those of the second ones."""
        second = (item for item in self.items if isinstance(item, SecondProduct))
        first = (factor for pair in self.factors.values() for factor in pair)
        return [*first, *(Operand(item.factor, item.factor_axes) for item in second)]

    def sums_over_rows(self, item: Item) -> bool:
        """Whether an item's kernel has rows and columns swapped.

        A result that keeps both is written with its own last one as the columns.
        """
        kept = [label for label in labels_of(item.result_axes) if label in (self.row, self.column)]
        return kept[:1] == [self.column]


def has_extreme(region: Region) -> bool:
    """Whether a region has a maximum or a minimum, for which a kernel runs an online softmax."""
    return any(reduction.reducer in (MAXIMUM, MINIMUM) for reduction in region.reductions)


def is_chained(reduction: Reduction, column: int) -> bool:
    """Whether a chain's kernel can run a reduction."""
    is_real = aval_of(reduction.source).dtype in (FLOAT32, *HALVES)
    is_extreme = reduction.reducer in (MAXIMUM, MINIMUM) and column in reduction.reduced_labels
    return is_real and (reduction.reducer is SUM or is_extreme)


def second_product(
    eqn: JaxprEqn, region: Region, row: int, column: int, label_for: Callable[[int], int]
) -> SecondProduct | Refusal:
    """Labels a dot that reads one of a region's values. `label_for` labels a free axis by size."""
    sides = [isinstance(atom, Var) and atom in region.axes for atom in eqn.invars]
    if all(sides):
        return Refusal(
            "dot_general", "is a dot, and both of its factors follow from the first product"
        )
    own, other = sides.index(True), sides.index(False)
    (source,), factor = variables([eqn.invars[own]]), eqn.invars[other]
    summed, batch = eqn.params["dimension_numbers"]
    axes = list(region.axes[source])
    if column not in axes:
        # N has the size 1.
        for axis in [axis for axis in summed[own] if axes[axis] is None][:1]:
            axes[axis] = column
    reduced, paired = (
        labels_of(tuple(axes[axis] for axis in summed[own])),
        [*summed[own], *batch[own]],
    )
    if row not in reduced and column not in reduced:
        return Refusal("dot_general", "is a second product, which must sum over the first one's N")
    if {row, column} <= {axes[axis] for axis in paired}:
        return Refusal(
            "dot_general", "has another factor, which must not vary along the first one's M"
        )

    labels = dict(zip([*summed[other], *batch[other]], (axes[i] for i in paired), strict=True))
    shape = aval_of(factor).shape
    free = [axis for axis in range(len(shape)) if axis not in labels]
    labels |= {axis: None if shape[axis] == 1 else label_for(shape[axis]) for axis in free}
    free_axes = [labels[axis] for axis in free]
    width = next((x for x in reversed(free_axes) if x is not None), None)
    frees = [[x for axis, x in enumerate(axes) if axis not in paired], free_axes]
    result_axes = (*(axes[axis] for axis in batch[own]), *frees[own], *frees[other])
    return SecondProduct(
        eqn,
        source,
        factor,
        tuple(labels[axis] for axis in range(len(shape))),
        label_for(1) if width is None else width,
        result_axes,
        frozenset(reduced),
        labels_of(result_axes),
    )


class Dependencies:
    """Says which items each value is computed from, for all chains of a jaxpr in one sweep."""

    def __init__(self, equations: Sequence[JaxprEqn], chains: Sequence[Sequence[Item]]) -> None:
        # Each set of items is a mask, with a bit for each. Two chains may have one result.
        self._bits: list[dict[Var, int]] = []
        own: dict[Var, int] = defaultdict(int)
        siblings: dict[Var, int] = defaultdict(int)
        places = itertools.count()
        for items in chains:
            self._bits.append(bits := {item.result: 1 << next(places) for item in items})
            for var, bit in bits.items():
                own[var] |= bit
                siblings[var] |= sum(bits.values())
        self._masks: dict[Var, int] = {}
        for eqn in equations:
            mask = 0
            for var in variables(eqn.invars):
                mask |= self._masks.get(var, 0)
            for var in eqn.outvars:
                self._masks[var] = mask & ~siblings[var] | own[var] if var in own else mask

    def needs(self, chain: int, atom: Atom) -> frozenset[Var]:
        """Returns the results of one chain that an atom is computed from, with none between."""
        mask = self._masks.get(atom, 0) if isinstance(atom, Var) else 0
        return frozenset(var for var, bit in self._bits[chain].items() if mask & bit)
