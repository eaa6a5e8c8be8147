"""Tracks which values are in memory, and which others an epilogue can recompute from those."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from jax.extend.core import Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.dtypes import is_float
from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import COMPARISONS
from jax_cutlass._epilogue.scalarize import ElementMap
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import is_move, may_round

# Limits on a recomputation. Without them, each layer would add up all earlier residuals again.
_MOST_ARRAYS = 2
_MOST_DEPTH = 24


class _Recomputation(NamedTuple):
    # The arrays of the value's own size that it is computed from.
    arrays: frozenset[Var]
    depth: int


class Residency:
    """The values that are in memory, so far as `finish_stage` has been called, stage by stage."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._stored: set[Var] = set()
        # The values that a GEMM writes, ours or XLA's.
        self.results: set[Var] = set()
        # The results to which XLA's own GEMM call adds a full array as it writes them.
        self.results_with_residual: set[Var] = set()
        # The results that are some of the columns which one GEMM of XLA's writes for several dots.
        self.merged_results: set[Var] = set()
        self._recomputations: dict[Var, _Recomputation] = {}
        # The values whose recomputations have not been worked out yet, in order.
        self._unexamined: list[Var] = []
        self._by_stage: dict[int, list[Var]] = defaultdict(list)
        for var in flow.definitions:
            self._by_stage[flow.stage(var)].append(var)
        self._finished = -1
        self.finish_stage(-1, ())

    def holds(self, var: Var) -> bool:
        """Whether the array is written even if no epilogue reads it."""
        return var in self._stored or var not in self._flow.definitions

    def element_map(self, var: Var, elements: int) -> ElementMap | None:
        """Returns how an epilogue computes a value outside its region, or None if it loads it.

        `elements` is the size of the product.
        """
        element_map = self._flow.element_maps.get(var)
        if element_map is None or var in self._stored:
            return None
        if aval_of(var).size == elements:
            for new in self._unexamined:
                if recomputation := self._recomputation(new, self._flow.element_maps[new]):
                    self._recomputations[new] = recomputation
            self._unexamined.clear()
            return element_map if var in self._recomputations else None
        # Arithmetic on a vector is cheaper before the kernel than once for each element.
        return element_map if traits_of(element_map.eqn).is_free_in_a_kernel else None

    def advance_to(self, stage: int) -> None:
        """Finishes the stages before this one, as if each GEMM wrote only its own outputs."""
        for earlier in range(self._finished + 1, stage):
            self.finish_stage(earlier, self._flow.regions[earlier].site.outputs)

    def finish_stage(self, stage: int, results: Collection[Var]) -> None:
        """Records what a stage stores. Its GEMM, ours or XLA's, writes `results`."""
        flow, self._finished = self._flow, stage
        self.results.update(results)
        self._stored.update(results)
        for var in self._by_stage[stage]:
            eqn = flow.definitions[var]
            is_broadcast = var in flow.element_maps and eqn.primitive.name == "broadcast_in_dim"
            if var in self._stored or (var in flow.roots and not is_broadcast):
                self._stored.add(var)
            elif var in flow.element_maps and not constrained_sharding(eqn):
                self._unexamined.append(var)
            elif traits_of(eqn).is_free_in_xla:
                self._stored.update([var] if all(map(self.holds, variables(eqn.invars))) else [])
            elif not traits_of(eqn).fuses_producers:
                self._stored.add(var)

    def _recomputation(self, var: Var, element_map: ElementMap) -> _Recomputation | None:
        """Returns what it takes to compute a value again in a later kernel, if that pays."""
        size = aval_of(var).size
        sources = [v for v in variables(element_map.eqn.invars) if aval_of(v).size == size]
        arrays: frozenset[Var] = frozenset()
        depth = 1
        for source in sources:
            part = self._recomputations.get(source) or _Recomputation(frozenset([source]), 0)
            arrays, depth = arrays | part.arrays, max(depth, 1 + part.depth)
        if is_move(element_map):
            return _Recomputation(arrays, depth - 1)
        if len(arrays) > _MOST_ARRAYS or depth > _MOST_DEPTH:
            return None
        # A guard in XLA and the code that it guards here could round it differently.
        if var in self._flow.compared and may_round(element_map):
            return None
        # If XLA would first have to write inputs as large as this value, it writes the value.
        width = sum(aval_of(array).dtype.itemsize for array in arrays)
        if width >= aval_of(var).dtype.itemsize and not all(map(self.holds, arrays)):
            return None
        # The gradient of a maximum tests `x == max(x)`, so it must read the x that XLA reduced.
        compares = element_map.eqn.primitive.name in COMPARISONS
        if compares and any(is_float(aval_of(v).dtype) and not self.holds(v) for v in sources):
            return None
        return _Recomputation(arrays, depth)
