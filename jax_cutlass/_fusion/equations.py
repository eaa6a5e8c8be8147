"""What kind of equation this is, to an epilogue and to XLA."""

import functools
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._epilogue.scalarize import REDUCTIONS, Step, unsharded_step_for

MOVES = frozenset(["broadcast_in_dim", "transpose", "squeeze", "reshape"])

# XLA runs no kernel for these: their input is in memory exactly if their output is.
TRANSPARENT = frozenset(["reshape", "sharding_constraint", "name", "pvary"])

# XLA computes the elementwise work before one of these inside the same kernel.
_LOOPS = """
    argmax argmin concatenate dynamic_slice dynamic_update_slice gather pad random_bits reduce_prod
    rev slice split stack tile unstack
"""
XLA_LOOPS = frozenset([*_LOOPS.split(), *REDUCTIONS])


def is_ordinary(eqn: JaxprEqn) -> bool:
    """Whether it is a pure function of arrays, so that only its inputs decide when it may run."""
    atoms = (*eqn.invars, *eqn.outvars)
    return not eqn.effects and all(type(atom.aval) is ShapedArray for atom in atoms)


def is_on_host(eqn: JaxprEqn) -> bool:
    return _is_host_context(eqn.ctx)


@functools.lru_cache(maxsize=64)
def _is_host_context(context: Any) -> bool:
    # From JAX 0.12 a context has no attribute for its `compute_on`.
    return "device_host" in repr(context)


def step_of(eqn: JaxprEqn) -> Step | None:
    """None unless `fuse` may move the equation into an epilogue."""
    if len(eqn.outvars) != 1 or not is_ordinary(eqn) or is_on_host(eqn):
        return None
    # A checkpoint policy must still find the name, unless differentiation has been there.
    if eqn.primitive.name == "name" and "jvp(" not in str(eqn.source_info.name_stack):
        return None
    if has_pending_sum(eqn) or (eqn.primitive.name == "reshard" and _communicates(eqn)):
        return None
    return unsharded_step_for(eqn, eqn.outvars[0])


def has_pending_sum(eqn: JaxprEqn) -> bool:
    specs = (aval_of(atom).sharding.spec for atom in (*eqn.invars, *eqn.outvars))
    return any(spec.unreduced or spec.reduced for spec in specs)


def _communicates(reshard: JaxprEqn) -> bool:
    before, after = (aval_of(atom).sharding.spec for atom in (*reshard.invars, *reshard.outvars))
    return any(old is not None and old != new for old, new in zip(before, after, strict=False))


def is_move(step: Step) -> bool:
    """Whether it only adds, drops or permutes axes, and repeats no element."""
    eqn = step.eqn
    moves = eqn.primitive.name in MOVES or eqn.primitive.name in REDUCTIONS
    return moves and aval_of(eqn.invars[0]).size == aval_of(eqn.outvars[0]).size


def size_in_bytes(atom: Any) -> int:
    return aval_of(atom).size * aval_of(atom).dtype.itemsize
