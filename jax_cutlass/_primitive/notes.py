"""Leaves on a product what `explain` will say of it: its expected gain, or why XLA runs it.

A note travels as a scope in the name stack, which outlives `jit`, `grad` and `vmap` and changes no
code.
"""

from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.sources import scopes_in


@dataclass(frozen=True)
class LeftToXla:
    reason: str


@dataclass(frozen=True)
class NotInFloat8:
    reason: str
    # Whether the reason lies in the product's place in the whole program, and not in its cost.
    is_exception: bool = False


@dataclass(frozen=True)
class NotChained:
    reason: str


@dataclass(frozen=True)
class Gain:
    seconds: float
    # How often the product had been transposed. A later `grad` copies the note to other products.
    transposes: int


Note = LeftToXla | NotInFloat8 | NotChained | Gain


class NoteScope(str):
    """JAX takes this for a scope's name, and shows its text in profiles."""

    note: Note


def scope_for(note: Note) -> NoteScope:
    scope = NoteScope(f"jax_cutlass[{note}]")
    scope.note = note
    return scope


def with_note(eqn: JaxprEqn, note: Note) -> JaxprEqn:
    source = eqn.source_info
    if last_note(scopes_in(source.name_stack), type(note)) == note:
        return eqn
    stack = source.name_stack.extend(scope_for(note))
    return eqn.replace(source_info=source.replace(name_stack=stack))


def last_note(scopes: tuple[str, ...], kind: type[Note]) -> Any:
    """Returns the latest note of one kind among these scopes, or None."""
    notes = (scope.note for scope in reversed(scopes) if isinstance(scope, NoteScope))
    return next((note for note in notes if isinstance(note, kind)), None)


def note_on(eqn: JaxprEqn, kind: type[Note]) -> Any:
    return last_note(scopes_in(eqn.source_info.name_stack), kind)


def reason_of(eqn: JaxprEqn) -> str | None:
    """Returns why XLA runs a dot, if that has been noted."""
    note = note_on(eqn, LeftToXla)
    return note.reason if note else None


class LeftToXlaError(Exception):
    """Our kernels cannot run a product. The message says why."""
