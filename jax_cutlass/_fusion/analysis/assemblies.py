"""Recognises an array that is cut from a larger one, or put together from smaller ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.index import Digit, Index, take
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.dataflow import Producers
from jax_cutlass._fusion.analysis.equations import keeps_size
from jax_cutlass._primitive.pieces import Shape, Window

_JOINS = ("concatenate", "stack", "add_any")


class Ranges(NamedTuple):
    """Says how parts divide one axis of an array.

    An axis of `H * 3 * K` that holds q, k and v for one head after another has H repeats of three
    ranges of K. Each part then has `H * K` along it.
    """

    axis: int
    counts: list[int]
    repeats: int

    def cut(self, array: jax.Array, axis: int) -> Iterator[jax.Array]:
        """Yields the parts of another array that is divided in the same way along `axis`."""
        for start, count in zip(accumulate(self.counts, initial=0), self.counts, strict=False):
            digits = (Digit(self.repeats, sum(self.counts)), Digit(count, 1))[self.repeats == 1 :]
            yield lax.collapse(take(array, axis, digits, start), axis, axis + len(digits))

    def join(self, parts: Sequence[jax.Array], axis: int) -> jax.Array:
        """Puts parts together along `axis`, as they lay before `cut`."""
        if self.repeats == 1:
            return lax.concatenate(parts, axis)
        divided = [
            x.reshape(*x.shape[:axis], self.repeats, -1, *x.shape[axis + 1 :]) for x in parts
        ]
        return lax.collapse(lax.concatenate(divided, axis + 1), axis, axis + 2)


@dataclass(frozen=True)
class Assembly:
    """A concatenation, however it is spelled. The gradient of two slices is a sum of two pads."""

    whole: Var
    axis: int
    parts: Sequence[Atom]

    def along(self, shape: Shape) -> Ranges | None:
        """Returns how the parts divide the whole, once that has another shape."""
        whole = aval_of(self.whole)
        pitch = math.prod(whole.shape[self.axis :])
        lengths = [aval_of(part).size * pitch // whole.size for part in self.parts]
        for axis in reversed(range(len(shape))):
            inner = math.prod(shape[axis + 1 :])
            repeats, rest = divmod(shape[axis] * inner, pitch)
            if not rest and not any(length % inner for length in (pitch, *lengths)):
                return Ranges(axis, [length // inner for length in lengths], repeats)
        return None

    @property
    def windows(self) -> Iterator[Window[Atom]]:
        whole, start = aval_of(self.whole), 0
        for aval in map(aval_of, self.parts):
            yield Window(self.whole, aval.shape, self.axis, start)
            start += aval.size * whole.shape[self.axis] // whole.size


def is_reshape(eqn: JaxprEqn) -> bool:
    """Whether an equation keeps every element of its input, in its order."""
    if eqn.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim") or not is_ordinary(eqn):
        return False
    permutes = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    axes = list(eqn.params.get("broadcast_dimensions", ()))
    return not permutes and axes == sorted(axes) and keeps_size(eqn)


def behind_reshapes(flow: Producers, atom: Atom) -> Atom:
    while (eqn := flow.producer(atom)) and is_reshape(eqn):
        atom = eqn.invars[0]
    return atom


def sole_source(flow: Producers, atom: Atom, readers: Mapping[Var, int]) -> Var | None:
    """Returns the value behind any reshapes, unless it or one of those has a second consumer."""
    while isinstance(atom, Var) and readers[atom] == 1:
        if (eqn := flow.producer(atom)) is None or not is_reshape(eqn):
            return atom
        atom = eqn.invars[0]
    return None


def window_of(flow: Producers, atom: Atom, shape: Shape) -> Window[Atom] | None:
    """Returns a value as a range along one axis of another array, or None if it is not one."""
    part = behind_reshapes(flow, atom)
    eqn = flow.producer(part)
    if eqn is None or not traits_of(eqn).cuts or not is_ordinary(eqn):
        return None
    if not isinstance(aval_of(eqn.invars[0]).size, int):
        return None
    whole = aval_of(eqn.invars[0]).shape
    index = Index.of(whole).through(eqn, [var is part for var in eqn.outvars].index(True))
    if not isinstance(index, Index) or (cut := index.along_axes(whole)) is None:
        return None
    long_axes = (axis for axis, size in enumerate(whole) if size > 1)
    match [axis for axis in long_axes if cut.digits(axis) != ((whole[axis], 1),)]:
        case [axis] if all(digit.stride == 1 for digit in cut.digits(axis)):
            return Window(eqn.invars[0], shape, axis, cut.starts[axis])
    return None


def assembly_of(flow: Producers, atom: Atom) -> Assembly | None:
    """Returns a value as the parts that it is put together from, or None."""
    if not isinstance(atom, Var) or (eqn := flow.producer(atom)) is None:
        return None
    if eqn.primitive.name not in _JOINS or not is_ordinary(eqn):
        return None
    if not isinstance(aval_of(atom).size, int) or any(aval_of(x).size == 0 for x in eqn.invars):
        return None
    if eqn.primitive.name != "add_any":
        axis = eqn.params["dimension" if eqn.primitive.name == "concatenate" else "axis"]
        return Assembly(atom, int(axis), eqn.invars) if len(eqn.invars) > 1 else None

    found, pending = [], list(eqn.invars)
    while pending:
        inner = flow.producer(pending.pop())
        if inner and inner.primitive.name == "add_any":
            pending += inner.invars
        elif inner and (padded := _padded(inner)):
            found.append(padded)
        else:
            return None
    found.sort(key=lambda padded: padded[1])
    assembly = Assembly(atom, found[0][0], [part for _, _, part in found])
    places = [(window.axis, window.start) for window in assembly.windows]
    is_full = sum(aval_of(part).size for part in assembly.parts) == aval_of(atom).size
    return assembly if is_full and places == [padded[:2] for padded in found] else None


def all_assemblies(flow: Producers) -> Iterator[Assembly]:
    joined = (var for var, eqn in flow.definitions.items() if eqn.primitive.name in _JOINS)
    return filter(None, (assembly_of(flow, var) for var in joined))


def is_piecewise(flow: Producers, atom: Atom) -> bool:
    """Whether a value is a range of another array, or is put together from parts."""
    return bool(window_of(flow, atom, ()) or assembly_of(flow, behind_reshapes(flow, atom)))


def _padded(eqn: JaxprEqn) -> tuple[int, int, Atom] | None:
    """Returns the axis, the start and the array, if the equation pads one axis with zeros."""
    if eqn.primitive.name != "pad" or not isinstance(zero := eqn.invars[1], Literal) or zero.val:
        return None
    paddings = enumerate(eqn.params["padding_config"])
    match [(axis, *padding) for axis, padding in paddings if any(padding)]:
        case [(axis, before, after, 0)] if min(before, after) >= 0 and aval_of(eqn.invars[0]).size:
            return axis, int(before), eqn.invars[0]
    return None
