"""A call that repeats kernels which the program has run already, should their results not do.

It holds its equations out of sight, so that `explain` lists each kernel once and `fuse` does not
rewrite the repeats. It has no derivative and no batching rule: its caller must bring both.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from jax_cutlass._base.compat.interpreters import DefinedPrimitive

_repetition_p = DefinedPrimitive("cutlass_repetition")


@dataclass(frozen=True, eq=False, repr=False)
class _Body:
    jaxpr: Any

    def __repr__(self) -> str:
        return "repeats"


def as_repetition(function: Callable[..., Sequence[jax.Array]], *inputs: Any) -> list[jax.Array]:
    """`function(*inputs)`. The inputs are pytrees, and the function may not close over a tracer."""
    body = _Body(jax.make_jaxpr(function)(*inputs))
    return list(_repetition_p.bind(*jax.tree.leaves(inputs), body=body))


def _run(*inputs: Any, body: _Body) -> Sequence[jax.Array]:
    return jaxpr_as_fun(body.jaxpr)(*inputs)


_repetition_p.spelled_out = _run
_repetition_p.def_impl(_run)
_repetition_p.def_abstract_eval(lambda *_, body: body.jaxpr.out_avals)
mlir.register_lowering(_repetition_p, mlir.lower_fun(_run))
