"""Computes each part of a concatenation by itself, so that a chain can go on past it.

    p = softmax(concatenate([s, sink]))[:, :-1]    ->    m = maximum(s.max(), sink.max()); ...

No element changes, and only the order of a sum does.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import Atom, aval_of, read, variables
from jax_cutlass._base.labels import drop_unit_axes, labels_of, spread
from jax_cutlass._base.placement import divided_axes
from jax_cutlass._epilogue.chains.graph import Store
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._epilogue.reducers import MAXIMUM, MINIMUM, SUM, reducer_for
from jax_cutlass._fusion.analysis.chain_regions import ChainRegion, ChainSearch
from jax_cutlass._fusion.analysis.equations import is_constraint
from jax_cutlass._fusion.analysis.replacement import Replacement, Values

# Gives the parts of a value along an axis.
PartsOf = Callable[[Var, int], Sequence[jax.Array]]

_MERGES: dict[Any, Any] = {SUM: lax.add, MAXIMUM: lax.max, MINIMUM: lax.min}


def in_parts(search: ChainSearch, found: ChainRegion) -> Replacement | None:
    """Returns None unless a region stops at a concatenation that can be done without."""
    for item in (item for item in found.items if isinstance(item, Store)):
        for eqn in search.readers[item.source]:
            if eqn.primitive is lax.concatenate_p and not divided_axes(aval_of(item.source)):
                return _Parts(search, eqn).replacement()
    return None


class _Parts:
    def __init__(self, search: ChainSearch, join: JaxprEqn) -> None:
        self._search, self._flow, self._join = search, search.flow, join
        self._sizes = [aval_of(atom).shape[join.params["dimension"]] for atom in join.invars]
        self._bounds = list(itertools.pairwise(itertools.accumulate(self._sizes, initial=0)))
        # The joined axis of each value that is computed in parts.
        self._axes: dict[Var, int] = {}

    def replacement(self) -> Replacement | None:
        flow, ends = self._flow, list[JaxprEqn]()
        pending = [(self._join.outvars[0], self._join.params["dimension"])]
        while pending:
            var, axis = pending.pop()
            if self._axes.setdefault(var, axis) != axis or var in flow.outputs:
                return None
            for eqn in self._search.readers[var]:
                if self._is_elementwise(eqn):
                    sources = zip(
                        eqn.invars, flow.element_maps[eqn.outvars[0]].sources, strict=True
                    )
                    targets = {(eqn.outvars[0], own[axis]) for atom, own in sources if atom is var}
                    pending += targets - self._axes.items()
                elif not self._ends(eqn, axis):
                    return None
                elif eqn not in ends:
                    ends.append(eqn)
        atoms: list[Atom] = []
        seen, pending = set[tuple[Var, int]](), list(self._axes.items())
        while pending:
            if (key := pending.pop()) not in seen:
                seen.add(key)
                for atom, axis in self._sources(*key):
                    if isinstance(atom, Var) and axis is not None:
                        pending.append((atom, axis))
                    else:
                        atoms.append(atom)

        def function(values: Values) -> list[jax.Array]:
            parts: PartsOf = functools.cache(
                lambda var, axis: self._compute(var, axis, parts, values)
            )
            sources = zip(ends, variables(eqn.invars[0] for eqn in ends), strict=True)
            return [x for eqn, var in sources for x in self._finish(eqn, var, parts)]

        outputs = [var for eqn in ends for var in eqn.outvars]
        return Replacement.on_values(self._join, function, atoms, outputs).in_steps()

    def _is_elementwise(self, eqn: JaxprEqn) -> bool:
        """Whether it has an element map, and no parameter that depends on its shape otherwise."""
        step = next(filter(None, map(self._flow.element_maps.get, eqn.outvars)), None)
        return step is not None and step.body is None and bool(eqn.invars)

    def _ends(self, eqn: JaxprEqn, axis: int) -> bool:
        """Whether an equation reduces the joined axis, or takes parts out again."""
        if reducer_for(eqn) in _MERGES:
            return axis in eqn.params["axes"]
        if eqn.primitive.name == "split":
            return bool(eqn.params["axis"] == axis and list(eqn.params["sizes"]) == self._sizes)
        return self._sliced_part(eqn, axis) is not None

    def _sliced_part(self, eqn: JaxprEqn, axis: int) -> int | None:
        if eqn.primitive is not lax.slice_p:
            return None
        bounds = list(zip(eqn.params["start_indices"], eqn.params["limit_indices"], strict=True))
        whole = [(0, size) for size in aval_of(eqn.invars[0]).shape]
        own, whole[axis] = bounds[axis], bounds[axis]
        is_part = (
            bounds == whole and own in self._bounds and set(eqn.params["strides"] or [1]) == {1}
        )
        return self._bounds.index(own) if is_part else None

    def _padded_part(self, eqn: JaxprEqn, axis: int) -> int | None:
        """For the gradient of a slice, the part that its input is."""
        if eqn.primitive is not lax.pad_p:
            return None
        low, high, between = eqn.params["padding_config"][axis]
        others = (own for i, own in enumerate(eqn.params["padding_config"]) if i != axis)
        own = (low, sum(self._sizes) - high)
        is_part = own in self._bounds and not between and not any(map(any, others))
        return self._bounds.index(own) if is_part else None

    def _sources(self, var: Var, axis: int) -> Sequence[tuple[Atom, int | None]]:
        """What a value's parts are computed from: each atom in parts along an axis, or whole."""
        eqn = self._flow.producer(var)
        if eqn and self._is_elementwise(eqn):
            sources = zip(eqn.invars, self._flow.element_maps[var].sources, strict=True)
            return [(atom, own.index(axis) if axis in own else None) for atom, own in sources]
        if eqn and (eqn is self._join or self._padded_part(eqn, axis) is not None):
            return [(atom, None) for atom in eqn.invars]
        return [(var, None)]

    def _compute(self, var: Var, axis: int, parts: PartsOf, values: Values) -> list[Any]:
        sources, shape = self._sources(var, axis), aval_of(var).shape
        shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in self._sizes]

        def sliced(array: Any, axis: int) -> list[Any]:
            return [lax.slice_in_dim(array, *bounds, axis=axis) for bounds in self._bounds]

        def parts_of(atom: Atom, own: int | None) -> list[Any]:
            if own is not None and isinstance(atom, Var):
                return list(parts(atom, own))
            array = read(atom, values)
            return [array] * len(shapes) if own is None else sliced(array, own)

        inputs = [parts_of(*source) for source in sources]
        if sources[0][0] is var:
            return sliced(values[var], axis)
        eqn = self._flow.definitions[var]
        if eqn is self._join:
            return [own[0] for own in inputs]
        if (place := self._padded_part(eqn, axis)) is not None:
            array, filler = (own[0] for own in inputs)
            return [array if i == place else lax.broadcast(filler, x) for i, x in enumerate(shapes)]
        if is_elementwise(eqn) or is_constraint(eqn):
            return [bind(eqn, arguments)[0] for arguments in zip(*inputs, strict=True)]
        (source,), space = self._flow.element_maps[var].sources, tuple(range(len(shape)))
        moved = (spread(drop_unit_axes(x, source), labels_of(source), space) for x in inputs[0])
        return list(map(jnp.broadcast_to, moved, shapes))

    def _finish(self, eqn: JaxprEqn, source: Var, parts_of: PartsOf) -> Sequence[jax.Array]:
        parts = parts_of(source, self._axes[source])
        if merge := _MERGES.get(reducer_for(eqn)):
            return [functools.reduce(merge, (bind(eqn, [part])[0] for part in parts))]
        place = self._sliced_part(eqn, self._axes[source])
        return parts if place is None else [parts[place]]
