"""Makes a row of the benchmark from a program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.row import Program, Row
from jax_cutlass import fuse

NEVER_SLOWER = 0.98


def fused_row(
    name: str,
    arguments: Callable[[jax.Array], Sequence[Any]],
    program: Program,
    *,
    target: float = NEVER_SLOWER,
    reference: Program | None = None,
) -> Row:
    return Row("programs", name, target, arguments, fuse(program), program, reference)
