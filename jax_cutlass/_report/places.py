"""Says where in the user's program an equation is: under which scopes, and on which line."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.sources import frames_in, scopes_in, transposes_in
from jax_cutlass._primitive.notes import (
    Gain,
    NotChained,
    NoteScope,
    NotInFloat8,
    last_note,
    with_note,
)

# A line in one of these would tell users nothing: every dense layer has the same.
_LIBRARIES = ("jax", "jax_cutlass", "flax", "equinox", "haiku", "keras", "optax")


@dataclass(frozen=True)
class Place:
    """The name stacks of an equation and of the loops and calls around it, put together."""

    scopes: tuple[str, ...] = ()
    transposes: int = 0

    def within(self, name_stack: Any) -> "Place":
        return Place(
            self.scopes + scopes_in(name_stack), self.transposes + transposes_in(name_stack)
        )

    def of(self, eqn: JaxprEqn) -> "Place":
        return self.within(eqn.source_info.name_stack)

    @property
    def path(self) -> str:
        return "/".join(scope for scope in self.scopes if not isinstance(scope, NoteScope))

    @property
    def float8_reason(self) -> str | None:
        note = last_note(self.scopes, NotInFloat8)
        return note.reason if note else None

    @property
    def chain_reason(self) -> str | None:
        note = last_note(self.scopes, NotChained)
        return note.reason if note else None

    @property
    def gain(self) -> float | None:
        note = last_note(self.scopes, Gain)
        return note.seconds if note and note.transposes == self.transposes else None


def current_place() -> Place:
    return Place().within(source_info_util.current_name_stack())


def with_gain(eqn: JaxprEqn, seconds: float, around: Place) -> JaxprEqn:
    return with_note(eqn, Gain(rounded_gain(seconds), around.of(eqn).transposes))


def rounded_gain(seconds: float) -> float:
    return float(f"{seconds:.3g}")


def users_line(nest: Sequence[JaxprEqn]) -> str:
    """Returns the innermost line outside any library. `nest` lists equations, outermost first."""
    modules = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
    folders = (folder + os.sep for module in modules for folder in module.__path__)
    libraries = ("<frozen", contextlib.__file__, *folders)
    for eqn in reversed(nest):
        for file, line, function in frames_in(eqn.source_info):
            if not file.startswith(libraries):
                usual = source_info_util.summarize(eqn.source_info)
                return usual if usual.startswith(f"{file}:") else f"{file}:{line} ({function})"
    return source_info_util.summarize(nest[-1].source_info)
