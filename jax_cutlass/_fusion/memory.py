"""Tracks which arrays exist, and which of the others an epilogue can recompute from them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from jax.extend.core import Var

from jax_cutlass._base.dtypes import is_float
from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._epilogue.operations import COMPARISONS
from jax_cutlass._epilogue.scalarize import Step
from jax_cutlass._fusion.dataflow import Dataflow
from jax_cutlass._fusion.equations import MOVES, TRANSPARENT, XLA_LOOPS, is_move, may_round

# These keep a residual stream from being summed up again in every layer.
_MOST_ARRAYS = 2
_MOST_DEPTH = 24


@dataclass(frozen=True)
class _Recipe:
    # The arrays of the value's own size that it is computed from.
    arrays: frozenset[Var]
    depth: int


class Memory:
    """It learns of the stages in order, as each kernel's results are decided."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._stored: set[Var] = set()
        self._results: set[Var] = set()
        self._with_xlas_residual: set[Var] = set()
        self._recipes: dict[Var, _Recipe] = {}
        self._by_stage: dict[int, list[Var]] = defaultdict(list)
        for var in flow.definitions:
            self._by_stage[flow.stage(var)].append(var)
        self.finish_stage(-1, ())

    def holds(self, var: Var) -> bool:
        """Whether the array is written even if no epilogue reads it."""
        return var in self._stored or var not in self._flow.definitions

    def is_result(self, var: Var) -> bool:
        return var in self._results

    def has_xlas_residual(self, var: Var) -> bool:
        """Whether XLA's own GEMM call writes it, and adds a full array as it does."""
        return var in self._with_xlas_residual

    def step(self, var: Var, elements: int) -> Step | None:
        """How an epilogue over this many elements computes a value. None means that it reads it."""
        step = self._flow.steps.get(var)
        if step is None or var in self._stored:
            return None
        if aval_of(var).size == elements:
            return step if var in self._recipes else None
        # Arithmetic on a vector is cheaper before the kernel than once for each element.
        name = step.eqn.primitive.name
        return step if name in MOVES or name in ("iota", "pvary", "reshard") else None

    def finish_stage(
        self, stage: int, results: Collection[Var], has_xlas_residual: bool = False
    ) -> None:
        """`results` are what the stage's GEMM writes, whether we run it or XLA does."""
        flow = self._flow
        self._results.update(results)
        self._with_xlas_residual.update(results if has_xlas_residual else ())
        self._stored.update(results)
        for var in self._by_stage[stage]:
            eqn = flow.definitions[var]
            name = eqn.primitive.name
            if var in self._stored:
                continue
            if var in flow.roots and not (var in flow.steps and name == "broadcast_in_dim"):
                self._stored.add(var)
            elif var in flow.steps:
                if recipe := self._recipe(var, flow.steps[var]):
                    self._recipes[var] = recipe
            elif name in TRANSPARENT:
                self._stored.update([var] if all(map(self.holds, variables(eqn.invars))) else [])
            elif name not in XLA_LOOPS:
                self._stored.add(var)

    def _recipe(self, var: Var, step: Step) -> _Recipe | None:
        size = aval_of(var).size
        sources = [v for v in variables(step.eqn.invars) if aval_of(v).size == size]
        parts = [self._recipes.get(source, _Recipe(frozenset([source]), 0)) for source in sources]
        arrays = frozenset().union(*(part.arrays for part in parts))
        depth = 1 + max((part.depth for part in parts), default=0)
        if is_move(step):
            return _Recipe(arrays, depth - 1)
        if len(arrays) > _MOST_ARRAYS or depth > _MOST_DEPTH:
            return None
        # A guard in XLA and the code that it guards here could round it differently.
        if var in self._flow.tested and may_round(step):
            return None
        # If XLA must run a kernel for this value anyway, it may as well finish the job.
        width = sum(aval_of(array).dtype.itemsize for array in arrays)
        if width >= aval_of(var).dtype.itemsize and not all(map(self.holds, arrays)):
            return None
        # A maximum's gradient finds it by equality, among values that XLA rounded its own way.
        compares = step.eqn.primitive.name in COMPARISONS
        if compares and any(is_float(aval_of(v).dtype) and not self.holds(v) for v in sources):
            return None
        return _Recipe(arrays, depth)
