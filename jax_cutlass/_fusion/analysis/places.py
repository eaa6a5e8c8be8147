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
from jax_cutlass._primitive.reasons import is_reason

# A line in one of these would tell users nothing: every dense layer has the same.
_LIBRARIES = ("jax", "jax_cutlass", "flax", "equinox", "haiku", "keras", "optax")
_GAIN = "jax_cutlass_gain="
_NOT_FLOAT8 = "jax_cutlass_not_float8="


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
        notes = (_GAIN, _NOT_FLOAT8)
        return "/".join(s for s in self.scopes if not (is_reason(s) or s.startswith(notes)))

    @property
    def float8_reason(self) -> str | None:
        """What `with_float8_reason` last left here."""
        found = [scope for scope in self.scopes if scope.startswith(_NOT_FLOAT8)]
        return found[-1].removeprefix(_NOT_FLOAT8) if found else None

    @property
    def gain(self) -> float | None:
        """What `with_gain` left here. A later `grad` copies that to dots which it is not about."""
        for scope in reversed(self.scopes):
            if scope.startswith(_GAIN):
                seconds, transposes = scope.removeprefix(_GAIN).split(",")
                return float(seconds) if int(transposes) == self.transposes else None
        return None


def current_place() -> Place:
    return Place().within(source_info_util.current_name_stack())


def with_gain(eqn: JaxprEqn, seconds: float, around: Place) -> JaxprEqn:
    """Leaves an estimate in the name stack, which outlives transformations and changes no code."""
    return _with_scope(eqn, f"{_GAIN}{rounded_gain(seconds)},{around.of(eqn).transposes}")


def with_float8_reason(eqn: JaxprEqn, reason: str) -> JaxprEqn:
    return (
        eqn if Place().of(eqn).float8_reason == reason else _with_scope(eqn, _NOT_FLOAT8 + reason)
    )


def _with_scope(eqn: JaxprEqn, scope: str) -> JaxprEqn:
    source = eqn.source_info
    return eqn.replace(source_info=source.replace(name_stack=source.name_stack.extend(scope)))


def rounded_gain(seconds: float) -> float:
    return float(f"{seconds:.3g}")


def users_line(nest: Sequence[JaxprEqn]) -> str:
    """The innermost line outside any library. `nest` is an equation, after those around it."""
    modules = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
    folders = (folder + os.sep for module in modules for folder in module.__path__)
    libraries = ("<frozen", contextlib.__file__, *folders)
    for eqn in reversed(nest):
        for file, line, function in frames_in(eqn.source_info):
            if not file.startswith(libraries):
                usual = source_info_util.summarize(eqn.source_info)
                return usual if usual.startswith(f"{file}:") else f"{file}:{line} ({function})"
    return source_info_util.summarize(nest[-1].source_info)
