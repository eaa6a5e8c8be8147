"""Recognises the indices that only count, as `arange(m)` does in `z[arange(m), label]`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jax_cutlass._base.inlining import FlatJaxpr
from jax_cutlass._base.jaxprs import (
    Atom,
    aval_of,
)
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.scalarize import element_map_for

# Stands for the axis of `arange(1)`, which a reshape may have dropped.
UNIT_AXIS = -1


class Counting:
    def __init__(self, flat: FlatJaxpr) -> None:
        self._definitions = flat.definitions()
        self._constants: Mapping[Var, Any] = flat.constants

    def component_axis(self, indices: Atom, component: int) -> int | None:
        """For one position along the last axis of a gather's indices."""
        eqn = self._definitions.get(indices) if isinstance(indices, Var) else None
        shape = aval_of(indices).shape
        if eqn is not None and eqn.primitive.name == "concatenate":
            is_stack = eqn.params["dimension"] == len(shape) - 1 and len(eqn.invars) == shape[-1]
            return self._axis(eqn.invars[component]) if is_stack else None
        return self._axis(indices) if shape[-1] == 1 else None

    def _axis(self, atom: Atom) -> int | None:
        """The axis along which an array is 0, 1, 2 and so on, if it is constant along the rest."""
        if (value := self._constant(atom)) is not None:
            counts: Sequence[np.ndarray] = np.indices(value.shape, sparse=True)
            return next((i for i, own in enumerate(counts) if (value == own).all()), None)
        if not isinstance(atom, Var) or (eqn := self._definitions.get(atom)) is None:
            return None
        name = eqn.primitive.name
        if name == "iota":
            return int(eqn.params["dimension"]) if aval_of(atom).dtype.itemsize >= 4 else None
        if name == "select_n" and self._wraps_negatives(*eqn.invars[:2]):
            return self._axis(eqn.invars[1])
        widens = name == "convert_element_type" and aval_of(atom).dtype.itemsize >= 4
        is_copy = traits_of(eqn).keeps_values and traits_of(eqn).is_exact
        element_map = element_map_for(eqn, atom) if is_copy or widens else None
        if element_map is None or (axis := self._axis(eqn.invars[0])) is None:
            return None
        moved = None if axis == UNIT_AXIS else element_map.sources[0][axis]
        return UNIT_AXIS if moved is None else moved

    def _constant(self, atom: Atom) -> np.ndarray | None:
        value = atom.val if isinstance(atom, Literal) else self._constants.get(atom)
        return None if value is None or isinstance(value, jax.core.Tracer) else np.asarray(value)

    def _wraps_negatives(self, condition: Atom, value: Atom) -> bool:
        """Whether the condition is `value < 0`, which JAX works out itself for a NumPy array."""
        if (known := self._constant(condition)) is not None:
            return not known.any()
        eqn = self._definitions.get(condition) if isinstance(condition, Var) else None
        if eqn is None or eqn.primitive.name != "lt" or eqn.invars[0] is not value:
            return False
        return isinstance(eqn.invars[1], Literal) and not np.any(eqn.invars[1].val)
