"""Finds the indices that send each token to the same number of rows, as a layer of experts does.

    order = argsort(experts.ravel()); tokens = order // k    ->    Route(order, k)

An index may be any function of a permutation, such as `repeat(arange(n), k)[order]` or the wrapping
of negative indices that `jnp` adds. NumPy evaluates that function for each value that the
permutation takes, so no spelling of it needs a rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.dtypes import is_float
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.constants import evaluate_static, is_static
from jax_cutlass._epilogue.operations import add_equation, is_elementwise
from jax_cutlass._epilogue.program import Builder
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.equations import keeps_size

# An index that takes more evaluations than this is not worth following.
_MOST_STEPS = 256


@dataclass(frozen=True)
class Permutation:
    """The result of an `argsort` of some keys, or its inverse."""

    root: Var
    is_inverse: bool = False

    @property
    def inverse(self) -> "Permutation":
        return Permutation(self.root, not self.is_inverse)

    def array(self, values: Mapping[Var, Any]) -> jax.Array:
        """XLA turns the `argsort` of a permutation into a scatter, and runs equal ones once."""
        order = values[self.root]
        return jnp.argsort(order).astype(order.dtype) if self.is_inverse else order


@dataclass(frozen=True)
class Route:
    """Row i holds the copy `permutation[i]`, of `copies` copies of each token."""

    permutation: Permutation
    copies: int
    # Whether a token's copies are neighbours, as after `repeat`, or far apart, as after `tile`.
    is_repeated: bool


class _UnknownError(Exception):
    """An index depends on more than one permutation and constants."""


def route_of(producers: Producers, eqn: JaxprEqn) -> Route | None:
    """Returns the route of a gather or a scatter of whole rows, whose indices are all in bounds."""
    return _route_of_indices(producers, eqn) if is_float(aval_of(eqn.invars[0]).dtype) else None


def _route_of_indices(producers: Producers, eqn: JaxprEqn) -> Route | None:
    tokens, indices = (aval_of(atom) for atom in eqn.invars[:2])
    rows = aval_of(eqn.outvars[0] if eqn.primitive is lax.gather_p else eqn.invars[2])
    # `.at[order].apply(f)` is a scatter too.
    applies = eqn.primitive is lax.scatter_p and eqn.params["update_jaxpr"] is not None
    if applies or not moves_whole_rows(eqn) or indices.shape[1:] != (1,):
        return None
    count, length = tokens.shape[0], indices.shape[0]
    if rows.shape != (length, *tokens.shape[1:]) or 0 in (rows.size, count) or length % count:
        return None
    evaluation, copies = _Evaluation(producers), np.arange(length)
    try:
        owners = evaluation.elements(eqn.invars[1])
    except _UnknownError:
        return None
    is_repeated = np.array_equal(owners, copies // (length // count))
    if evaluation.permutation and (is_repeated or np.array_equal(owners, copies % count)):
        return Route(evaluation.permutation, length // count, is_repeated)
    return None


def follows_permutation(producers: Producers, indices: Atom) -> bool:
    evaluation = _Evaluation(producers)
    try:
        evaluation.elements(indices)
    except _UnknownError:
        return False
    return evaluation.permutation is not None


def permuted(producers: Producers, eqn: JaxprEqn) -> tuple[Atom, Permutation] | None:
    """Returns `rows` and `order`, if a gather or a scatter gives `rows[order]`."""
    is_gather = eqn.primitive is lax.gather_p
    if not is_gather and eqn.primitive not in (lax.scatter_p, lax.scatter_add_p):
        return None
    source = eqn.invars[0 if is_gather else 2]
    if aval_of(source).shape != aval_of(eqn.outvars[0]).shape:
        return None
    if eqn.primitive is lax.scatter_add_p and not is_zero(producers, eqn.invars[0]):
        return None
    if (route := route_of(producers, eqn)) is None:
        return None
    return (source, route.permutation if is_gather else route.permutation.inverse)


def is_zero(producers: Producers, atom: Atom) -> bool:
    while (eqn := producers.producer(atom)) and traits_of(eqn).keeps_values:
        atom = eqn.invars[0]
    return isinstance(atom, Literal) and not np.any(atom.val)


def take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """`array[indices]`, for indices that are in bounds."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def picks_rows(eqn: JaxprEqn) -> bool:
    """Whether an equation is `matrix[vector]`, and takes the nearest row for any bad index."""
    if eqn.primitive is not lax.gather_p or not is_ordinary(eqn) or not moves_whole_rows(eqn):
        return False
    matrix, indices = (aval_of(atom).shape for atom in eqn.invars)
    is_whole = (
        len(matrix) == 2 and eqn.params["slice_sizes"][1] == matrix[1] and indices[1:] == (1,)
    )
    return is_whole and eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP


def moves_whole_rows(eqn: JaxprEqn) -> bool:
    shapes = [aval_of(atom).shape for atom in (*eqn.invars, *eqn.outvars)]
    rest = tuple(range(1, len(shapes[0])))
    wanted = (
        lax.GatherDimensionNumbers(rest, (0,), (0,)),
        lax.ScatterDimensionNumbers(rest, (0,), (0,)),
    )
    is_known = all(isinstance(size, int) for shape in shapes for size in shape)
    return is_known and tuple(eqn.params["dimension_numbers"]) in map(tuple, wanted)


def before_pvary(producers: Producers, atom: Atom) -> Atom:
    while (eqn := producers.producer(atom)) and eqn.primitive.name == "pvary":
        atom = eqn.invars[0]
    return atom


def permutation_of(producers: Producers, atom: Atom) -> Permutation | None:
    """Recognises `argsort(keys)`, `argsort(order)` and `zeros.at[order].set(arange(n))`."""
    eqn, aval = producers.producer(atom), aval_of(atom)
    if eqn is None or eqn.primitive not in (lax.sort_p, lax.scatter_p) or aval.ndim != 1:
        return None
    assert isinstance(atom, Var)
    is_sort, place = eqn.primitive is lax.sort_p, eqn.outvars.index(atom)
    positions = eqn.invars[place if is_sort else 2]
    source = producers.producer(before_pvary(producers, positions))
    has_range = aval.dtype.kind in "iu" and aval.size - 1 <= np.iinfo(aval.dtype).max
    if not has_range or source is None or source.primitive is not lax.iota_p:
        return None
    if is_sort:
        keys = permutation_of(producers, before_pvary(producers, eqn.invars[0])) if place else None
        return keys.inverse if keys else Permutation(atom)
    route = _route_of_indices(producers, eqn) if aval_of(positions).shape == aval.shape else None
    return route.permutation.inverse if route else None


class _Evaluation:
    """Each array that it returns has an element for each value of the permutation."""

    def __init__(self, producers: Producers) -> None:
        self._producers, self._steps = producers, 0
        self.permutation: Permutation | None = None

    def elements(self, atom: Atom, places: Any = None) -> Any:
        """Returns the elements of a flattened array at these places.

        By default they are the places where the permutation has 0, 1, 2 and so on.
        """
        aval, eqn = aval_of(atom), self._producers.producer(atom)
        if isinstance(atom, Literal) and not aval.shape:
            return np.asarray(atom.val, aval.dtype)
        # A scalar has the same element for every place.
        places = places if aval.shape else np.zeros(1, int)
        self._steps += 1
        if eqn is None or is_float(aval.dtype) or self._steps > _MOST_STEPS:
            raise _UnknownError
        if places is None and (found := permutation_of(self._producers, atom)):
            if self.permutation not in (None, found):
                raise _UnknownError
            self.permutation = found
            return np.arange(aval.size, dtype=aval.dtype)
        if eqn.primitive is lax.gather_p:
            return self._looked_up(eqn, places)
        if eqn.primitive is lax.iota_p and places is not None:
            return np.unravel_index(places, aval.shape)[eqn.params["dimension"]].astype(aval.dtype)
        return self._computed(eqn, places) if is_elementwise(eqn) else self._moved(eqn, places)

    def _looked_up(self, gather: JaxprEqn, places: Any) -> Any:
        table, indices = gather.invars
        if aval_of(table).ndim != 1 or not moves_whole_rows(gather):
            raise _UnknownError
        entries = self.elements(indices, places)
        if np.any((entries < 0) | (entries >= aval_of(table).size)):
            raise _UnknownError
        return self.elements(table, entries)

    def _moved(self, eqn: JaxprEqn, places: Any) -> Any:
        is_reshape = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None
        if not is_reshape and eqn.primitive not in (lax.squeeze_p, lax.broadcast_in_dim_p):
            raise _UnknownError
        (source,), shape = eqn.invars, aval_of(eqn.invars[0]).shape
        axes = list(eqn.params.get("broadcast_dimensions", ()))
        if (keeps_size(eqn) and axes == sorted(axes)) or not shape:
            return self.elements(source, places)
        if places is None:
            raise _UnknownError
        at = np.unravel_index(places, aval_of(eqn.outvars[0]).shape)
        kept = [at[x] for x in axes]
        return self.elements(source, np.ravel_multi_index(kept, shape, mode="wrap"))

    def _computed(self, eqn: JaxprEqn, places: Any) -> Any:
        builder, sources = Builder(), list(map(aval_of, eqn.invars))
        arguments = [builder.add("index", (), x.dtype, i) for i, x in enumerate(sources)]
        program = builder.finish([add_equation(builder, eqn, arguments)])
        shapes = ((), aval_of(eqn.outvars[0]).shape)
        if not is_static(program) or any(source.shape not in shapes for source in sources):
            raise _UnknownError
        values = (self.elements(atom, places) for atom in eqn.invars)
        return evaluate_static(program, dict(enumerate(values)))[0]
