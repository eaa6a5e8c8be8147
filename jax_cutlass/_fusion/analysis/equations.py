"""Sorts equations into kinds, by what an epilogue can do with them and by what XLA does."""

from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import (
    body_that_xla_inlines,
    constrained_sharding,
    is_on_host,
    open_jaxpr,
)
from jax_cutlass._base.compat.extended_dtypes import stored_bytes
from jax_cutlass._base.dtypes import EPILOGUE_DTYPES, is_float
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, variables, with_nested
from jax_cutlass._base.placement import has_pending_sum
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import is_discontinuous, is_elementwise
from jax_cutlass._epilogue.reducers import reducer_for
from jax_cutlass._epilogue.scalarize import ElementMap, element_map_for
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.pieces import pieces_p
from jax_cutlass._primitive.sharding.constraints import divides_among_all_devices


def needed_in_memory(eqn: JaxprEqn) -> list[Var]:
    """Returns the inputs that XLA must write before an equation, and cannot fuse into it."""
    traits = traits_of(eqn)
    if traits.fuses_producers or traits.moves_axes or (is_ordinary(eqn) and is_elementwise(eqn)):
        return []
    if (closed := body_that_xla_inlines(eqn)) is None:
        return variables(eqn.invars)
    body = open_jaxpr(closed)
    needed = set(variables(body.outvars))
    for inner in reversed(body.eqns):
        if not traits_of(inner).is_free_in_xla:
            needed.update(needed_in_memory(inner))
        elif inner.outvars[0] in needed:
            needed.update(variables(inner.invars))
    return variables(a for a, var in zip(eqn.invars, body.invars, strict=True) if var in needed)


def element_map_of(eqn: JaxprEqn) -> ElementMap | None:
    """Returns how an epilogue would compute the equation, or None if it may not move there."""
    if len(eqn.outvars) != 1 or not is_ordinary(eqn) or is_on_host(eqn):
        return None
    # `without_names` leaves only those names that a checkpoint's policy may still look for.
    if eqn.primitive.name == "name":
        return None
    if is_constraint(eqn):
        # Any other constraint may gather, which costs less for one array than for all our results.
        shape = aval_of(eqn.outvars[0]).shape
        is_held = divides_among_all_devices(constrained_sharding(eqn), shape)
        return ElementMap.of_copy(eqn) if is_held else None
    if has_pending_sum(eqn) or (eqn.primitive.name == "reshard" and _communicates(eqn)):
        return None
    return element_map_for(eqn, eqn.outvars[0])


def is_constraint(eqn: JaxprEqn) -> bool:
    """Whether an equation is a sharding constraint that could move to a kernel's results."""
    if not constrained_sharding(eqn) or not is_ordinary(eqn) or is_on_host(eqn):
        return False
    return aval_of(eqn.outvars[0]).dtype in EPILOGUE_DTYPES and not has_pending_sum(eqn)


def _communicates(reshard: JaxprEqn) -> bool:
    before, after = (aval_of(atom).sharding.spec for atom in (*reshard.invars, *reshard.outvars))
    return any(old is not None and old != new for old, new in zip(before, after, strict=False))


def is_move(element_map: ElementMap) -> bool:
    """Whether an equation only adds, drops or permutes axes, and repeats no element."""
    eqn = element_map.eqn
    moves = traits_of(eqn).moves_axes or reducer_for(eqn) is not None
    return moves and keeps_size(eqn)


def keeps_size(eqn: JaxprEqn) -> bool:
    return bool(aval_of(eqn.invars[0]).size == aval_of(eqn.outvars[0]).size)


def is_rolled(scan: JaxprEqn) -> bool:
    """Whether a `scan` stays a loop, with one run of its body in each turn."""
    return bool(scan.params["unroll"] == 1 and scan.params["length"] != 1)


def is_stack_of(whole: Any, part: Any) -> bool:
    """Whether a value outside a loop has one more axis than its counterpart in the body."""
    return getattr(part.aval, "ndim", 0) < getattr(whole.aval, "ndim", 0)


def is_test(eqn: JaxprEqn) -> bool:
    """Whether an equation compares, rounds or quantises floats, so their last bit can matter."""
    if not eqn.outvars or not is_ordinary(eqn):
        return False
    name, dtype = eqn.primitive.name, aval_of(eqn.outvars[0]).dtype
    quantizes = name == "reduce_precision" or (
        name == "convert_element_type" and stored_bytes(dtype) < 2
    )
    return (quantizes or is_discontinuous(name, dtype)) and any(map(holds_floats, eqn.invars))


def picks_or_tests(eqn: JaxprEqn) -> bool:
    """Whether an equation is a test, or a reduction such as a maximum that picks an element.

    A softmax relies on `x - max(x) <= 0`, so it needs the very x that was reduced.
    """
    reducer = reducer_for(eqn)
    return is_test(eqn) or bool(reducer and reducer.selects)


def holds_floats(atom: Any) -> bool:
    return type(atom.aval) is ShapedArray and is_float(atom.aval.dtype)


def may_round(element_map: ElementMap) -> bool:
    """Whether an equation makes new floats, and does not just move, negate or widen its inputs."""
    eqn = element_map.eqn
    if not holds_floats(eqn.outvars[0]) or traits_of(eqn).is_exact or is_move(element_map):
        return False
    return not widens(eqn)


def widens(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    before, after = aval_of(eqn.invars[0]).dtype, aval_of(eqn.outvars[0]).dtype
    return is_float(before) and is_float(after) and before.itemsize < after.itemsize


def our_calls_in(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Returns the calls of our kernels among an equation and all those in its bodies."""
    return [inner for inner in with_nested(eqn) if inner.primitive in (gemm_p, pieces_p)]
