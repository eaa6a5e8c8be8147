"""What kind of equation this is, to an epilogue and to XLA."""

import functools
from collections.abc import Iterator
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jax_cutlass._epilogue.dtypes import is_float
from jax_cutlass._epilogue.graph import variables
from jax_cutlass._epilogue.operations import aval_of, is_discontinuous, is_elementwise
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

_EXACT = MOVES | TRANSPARENT | {"abs", "copy", "max", "min", "neg", "reshard", "stop_gradient"}

# These choose among elements by their order.
RANKINGS = frozenset(["approx_top_k", "argmax", "argmin", "sort", "top_k"])

# Calls that fuse keeps whole, but that XLA inlines.
_XLA_INLINES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def needed_in_memory(eqn: JaxprEqn) -> list[Var]:
    """The inputs that XLA must write before an equation, and cannot compute in its kernel."""
    name = eqn.primitive.name
    if name in XLA_LOOPS or name in MOVES or (is_ordinary(eqn) and is_elementwise(eqn)):
        return []
    has_barrier = name == "remat2" and eqn.params["differentiated"] and eqn.params["prevent_cse"]
    if name not in _XLA_INLINES or has_barrier:
        return variables(eqn.invars)
    body = open_jaxpr(eqn.params[_XLA_INLINES[name]])
    needed = set(variables(body.outvars))
    for inner in reversed(body.eqns):
        passes_on = inner.primitive.name in TRANSPARENT
        if passes_on and inner.outvars[0] in needed:
            needed.update(variables(inner.invars))
        elif not passes_on:
            needed.update(needed_in_memory(inner))
    return variables(a for a, var in zip(eqn.invars, body.invars, strict=True) if var in needed)


def open_jaxpr(jaxpr: Any) -> Any:
    """JAX 0.10 wraps a jaxpr that has constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations_in(jaxpr: Any) -> Iterator[JaxprEqn]:
    """In order, with those of loops, branches and calls in their places."""
    for eqn in open_jaxpr(jaxpr).eqns:
        yield from with_nested(eqn)


def with_nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation, and then all those inside it."""
    yield eqn
    # A dot inside a Pallas kernel is neither ours nor XLA's.
    if eqn.primitive.name != "pallas_call":
        for body in jaxprs_in_params(eqn.params):
            yield from equations_in(body)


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


def is_test(eqn: JaxprEqn) -> bool:
    """Whether it compares, rounds or quantizes floats, so that their last bit can matter."""
    if not eqn.outvars or not is_ordinary(eqn) or not any(map(holds_floats, eqn.invars)):
        return False
    name, dtype = eqn.primitive.name, aval_of(eqn.outvars[0]).dtype
    quantizes = name == "reduce_precision" or (
        name == "convert_element_type" and dtype.itemsize < 2
    )
    return quantizes or is_discontinuous(name, dtype)


def holds_floats(atom: Any) -> bool:
    return type(atom.aval) is ShapedArray and is_float(atom.aval.dtype)


def may_round(step: Step) -> bool:
    """Whether it makes new floats, and does not just move, negate or widen those that it reads."""
    eqn = step.eqn
    if not holds_floats(eqn.outvars[0]) or eqn.primitive.name in _EXACT or is_move(step):
        return False
    return not widens(eqn)


def widens(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    before, after = aval_of(eqn.invars[0]).dtype, aval_of(eqn.outvars[0]).dtype
    return is_float(before) and is_float(after) and before.itemsize < after.itemsize
