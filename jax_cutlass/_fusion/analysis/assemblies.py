"""Recognises an array that is cut from a larger one, or put together from smaller ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._primitive.pieces import Shape, Window

Definitions = Mapping[Var, JaxprEqn]


class Ranges(NamedTuple):
    """Counts of elements, in the units of one axis."""

    axis: int
    counts: list[int]
    # How often they repeat along it: once for each head, say, if the heads share the axis.
    repeats: int


@dataclass(frozen=True)
class Assembly:
    """A concatenation, however it is spelled. The gradient of two slices is a sum of two pads."""

    whole: Var
    axis: int
    parts: Sequence[Atom]

    def along(self, shape: Shape) -> Ranges | None:
        """For the whole in another shape: the axis that the parts divide, and their sizes."""
        whole = aval_of(self.whole)
        pitch = math.prod(whole.shape[self.axis :])
        return ranges_along(
            shape, pitch, [aval_of(x).size * pitch // whole.size for x in self.parts]
        )

    @property
    def windows(self) -> Iterator[Window[Atom]]:
        whole, start = aval_of(self.whole), 0
        for aval in map(aval_of, self.parts):
            yield Window(self.whole, aval.shape, self.axis, start)
            start += aval.size * whole.shape[self.axis] // whole.size


def ranges_along(shape: Shape, pitch: int, lengths: Sequence[int]) -> Ranges | None:
    """For lengths within a pattern that starts again every `pitch` elements."""
    for axis in reversed(range(len(shape))):
        inner = math.prod(shape[axis + 1 :])
        repeats, rest = divmod(shape[axis] * inner, pitch)
        if not rest and not any(length % inner for length in (pitch, *lengths)):
            return Ranges(axis, [length // inner for length in lengths], repeats)
    return None


def is_reshape(eqn: JaxprEqn) -> bool:
    """Whether it keeps every element, in its order."""
    if eqn.primitive.name not in ("reshape", "squeeze", "broadcast_in_dim") or not is_ordinary(eqn):
        return False
    permutes = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    return not permutes and aval_of(eqn.invars[0]).size == aval_of(eqn.outvars[0]).size


def behind_reshapes(definitions: Definitions, atom: Atom) -> Atom:
    while isinstance(atom, Var) and (eqn := definitions.get(atom)) and is_reshape(eqn):
        atom = eqn.invars[0]
    return atom


def window_of(definitions: Definitions, atom: Atom, shape: Shape) -> Window[Atom] | None:
    """None unless it is a range along one axis of another array."""
    part = behind_reshapes(definitions, atom)
    if not isinstance(part, Var) or (eqn := definitions.get(part)) is None or not is_ordinary(eqn):
        return None
    name, params, index = eqn.primitive.name, eqn.params, eqn.outvars.index(part)
    if name in ("split", "unstack"):
        start = sum(params["sizes"][:index]) if name == "split" else index
        return Window(eqn.invars[0], shape, int(params["axis"]), int(start))
    if name != "slice" or max(params["strides"] or [1]) > 1:
        return None
    sizes = zip(aval_of(part).shape, aval_of(eqn.invars[0]).shape, strict=True)
    match [axis for axis, (own, whole) in enumerate(sizes) if own != whole]:
        case [axis]:
            return Window(eqn.invars[0], shape, axis, int(params["start_indices"][axis]))
    return None


def assembly_of(definitions: Definitions, atom: Atom) -> Assembly | None:
    if not isinstance(atom, Var) or (eqn := definitions.get(atom)) is None:
        return None
    if eqn.primitive.name not in ("concatenate", "stack", "add_any") or not is_ordinary(eqn):
        return None
    if not isinstance(aval_of(atom).size, int) or any(aval_of(x).size == 0 for x in eqn.invars):
        return None
    if eqn.primitive.name != "add_any":
        axis = eqn.params["dimension" if eqn.primitive.name == "concatenate" else "axis"]
        return Assembly(atom, int(axis), eqn.invars) if len(eqn.invars) > 1 else None

    found, pending = [], list(eqn.invars)
    while pending:
        addend = pending.pop()
        inner = definitions.get(addend) if isinstance(addend, Var) else None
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


def _padded(eqn: JaxprEqn) -> tuple[int, int, Atom] | None:
    """For an array with zeros around it along one axis: that axis, its start, and the array."""
    if eqn.primitive.name != "pad" or not isinstance(zero := eqn.invars[1], Literal) or zero.val:
        return None
    match [(axis, *own) for axis, own in enumerate(eqn.params["padding_config"]) if any(own)]:
        case [(axis, before, after, 0)] if min(before, after) >= 0 and aval_of(eqn.invars[0]).size:
            return axis, int(before), eqn.invars[0]
    return None
