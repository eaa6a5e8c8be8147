"""Works out a value's rows in the order of the experts, where the program has them by token.

    (shares[t, j] * dy[t, :]).reshape(rows, -1)[order]  ->  shares.ravel()[order] * dy[order // k]
    y[argsort(order)][order]                            ->  y

A permutation commutes with elementwise work, so no element changes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import FLOAT32, HALVES
from jax_cutlass._base.index import Digit
from jax_cutlass._base.jaxprs import Atom, aval_of, read
from jax_cutlass._base.placement import broadcast_alike, varying_axes, varying_over
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.assemblies import is_reshape
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.equations import element_map_of, widens
from jax_cutlass._fusion.analysis.replacement import Values
from jax_cutlass._fusion.analysis.routes import Permutation, permuted, take_rows
from jax_cutlass._primitive.dots import input_axes

COLUMN = Digit(0, 0)
# For each axis: COLUMN, a digit of the row's number, or None if it has the size 1.
Roles = tuple[Digit | None, ...]
# Computes a scalar, or a matrix that broadcasts to the sorted rows, given the permutation.
Rows = Callable[[Values, jax.Array], Any]

_MOST_STEPS = 32


class UnsortableError(Exception):
    """The sorted rows would need a gather of an array of their own size."""


class _Leaf(NamedTuple):
    atom: Atom
    roles: Roles


def roles_of(lead: Sequence[int]) -> Roles:
    """Returns the roles of axes that together number the rows."""
    strides = (math.prod(lead[axis + 1 :]) for axis in range(len(lead)))
    return tuple(Digit(*pair) if pair[0] > 1 else None for pair in zip(lead, strides, strict=True))


class SortedRows:
    """Follows values of `rows` by `width` elements back to arrays that are sorted or smaller."""

    def __init__(
        self, producers: Producers, rows: int, width: int, order: Permutation | None = None
    ) -> None:
        self._producers, self._size, self._width = producers, rows * width, width
        # If it is not given, the first sorted array decides it.
        self.order, self.steps = order, 0
        self.leaves: list[_Leaf] = []

    @property
    def atoms(self) -> list[Atom]:
        assert self.order
        return [self.order.root, *(leaf.atom for leaf in self.leaves)]

    def of(self, atom: Atom, roles: Roles) -> Rows:
        """Raises UnsortableError."""
        eqn, is_whole = self._producers.producer(atom), aval_of(atom).size == self._size
        self.steps += 1
        if self.steps > _MOST_STEPS or (is_whole and eqn is None):
            raise UnsortableError
        step = eqn and element_map_of(eqn)
        if eqn and step and step.body is None and eqn.invars and (is_whole or _only_copies(eqn)):
            moved = step.input_axes(roles)  # type: ignore[arg-type]
            inputs = list(map(self.of, eqn.invars, moved))  # type: ignore[arg-type]
            is_work = is_elementwise(eqn) and eqn.primitive.name != "pvary"
            return functools.partial(_apply, eqn, inputs) if is_work else inputs[0]
        if eqn is None or not is_whole:
            self.leaves.append(leaf := _Leaf(atom, roles))
            return functools.partial(_picked, leaf)
        if eqn.primitive is lax.dot_general_p and not eqn.params["dimension_numbers"][0][0]:
            terms, dtype = self.terms_of(eqn, roles), aval_of(atom).dtype
            return lambda *given: terms(*given).astype(dtype)
        if roles != (*roles_of(aval_of(atom).shape[:-1]), COLUMN):
            raise UnsortableError
        if is_reshape(eqn) and aval_of(eqn.invars[0]).shape[-1] == self._width:
            return self.of(eqn.invars[0], (*roles_of(aval_of(eqn.invars[0]).shape[:-1]), COLUMN))
        source, by = permuted(self._producers, eqn) or (None, None)
        if source is None or by is None or self.order not in (None, by.inverse):
            raise UnsortableError
        if aval_of(source).ndim != 2:
            raise UnsortableError
        self.order = by.inverse
        self.leaves.append(_Leaf(source, ()))
        return lambda values, _: read(source, values)

    def terms_of(self, dot: JaxprEqn, roles: Roles) -> Rows:
        """Returns a dot's terms in float32. `roles` has those of its result, and then of its K."""
        dtypes = {aval_of(atom).dtype for atom in (*dot.invars, *dot.outvars)}
        has_algorithm = not isinstance(dot.params["precision"], tuple | None)
        if has_algorithm or not dtypes <= {FLOAT32, *HALVES}:
            raise UnsortableError
        a, b = (
            self.of(atom, tuple(None if label is None else roles[label] for label in axes))
            for atom, axes in zip(dot.invars, input_axes(dot), strict=True)
        )
        return lambda *given: a(*given).astype(FLOAT32) * b(*given).astype(FLOAT32)


def _only_copies(eqn: JaxprEqn) -> bool:
    return widens(eqn) or not is_elementwise(eqn) or eqn.primitive.name == "pvary"


def _apply(eqn: JaxprEqn, inputs: Sequence[Rows], values: Values, order: jax.Array) -> jax.Array:
    arrays = [jnp.atleast_2d(rows(values, order)) for rows in inputs]
    varying = varying_axes(map(jax.typeof, arrays))
    return bind(eqn, [varying_over(array, varying) for array in broadcast_alike(*arrays)])[0]


def _picked(leaf: _Leaf, values: Values, order: jax.Array) -> jax.Array:
    """Gives each sorted row its part of a smaller array."""
    array, roles = jnp.asarray(read(leaf.atom, values), aval_of(leaf.atom).dtype), leaf.roles
    if COLUMN in roles:
        array = jnp.moveaxis(array, roles.index(COLUMN), -1)
    table = array.reshape(-1, array.shape[-1] if COLUMN in roles else 1)
    index = None
    for digit in (role for role in roles if role not in (None, COLUMN)):
        assert digit
        own = lax.div(order, order.dtype.type(digit.stride)) if digit.stride > 1 else order
        if digit.size * digit.stride < len(order):
            own = lax.rem(own, order.dtype.type(digit.size))
        index = own if index is None else index * digit.size + own
    return table if index is None else take_rows(table, index)


def is_gathered(leaf: _Leaf) -> bool:
    """Whether a leaf has whole rows, each of which serves several sorted ones."""
    return COLUMN in leaf.roles and isinstance(leaf.atom, Var) and len(set(leaf.roles) - {None}) > 1
