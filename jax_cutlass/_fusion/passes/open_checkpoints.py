"""Lets a checkpoint in a backward `scan` read the slices of stacks where they lie.

    x, w, dy = optimization_barrier((xs[i], ws[i], dy))    ->    dy = optimization_barrier(dy)

XLA copies every slice that goes through a checkpoint's barrier. The barrier has two jobs: that XLA
does not reuse the forward pass's values, and that it recomputes nothing while other products
still work on the cotangent. Slices go around it only where it has neither.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import (
    call_body,
    is_recomputation,
    map_bodies,
    open_jaxpr,
    outside_its_barrier,
)
from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE
from jax_cutlass._base.jaxprs import Atom, dependent_on, variables, with_body, with_nested
from jax_cutlass._base.loops import Loop
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.equations import is_rolled, needed_in_memory, our_calls_in
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.quantizer import quantize_p
from jax_cutlass._primitive.pieces import pieces_p


def open_checkpoints(body: Body) -> Body:
    if not (PASSES_SLICES_IN_PLACE and body.policy.works_in_place):
        return body
    # An unrolled loop may end up beside the forward pass.
    rolled = (loop for loop in body.loops if is_rolled(loop.eqn))
    loops = (loop for loop in rolled if any(map(_recomputes_on_ours, loop.jaxpr.eqns)))
    return body.with_changed({loop.eqn: _opened(loop) for loop in loops})


def _recomputes_on_ours(eqn: JaxprEqn) -> bool:
    return is_recomputation(eqn) and bool(our_calls_in(eqn))


def _multiplies(eqn: JaxprEqn) -> bool:
    return is_product(eqn) or eqn.primitive is pieces_p


def _opened(loop: Loop) -> JaxprEqn:
    """Returns a loop in which slices go around each checkpoint's barrier where that is safe."""
    turn = loop.jaxpr
    readers = Counter(var for eqn in turn.eqns for var in set(variables(eqn.invars)))
    # Any other reader might be the forward pass.
    slices = {var for var in loop.slices if readers[var] == 1}
    products = (eqn for eqn in turn.eqns if any(map(_multiplies, with_nested(eqn))))
    awaited = dependent_on((var for eqn in products for var in eqn.outvars), turn.eqns)
    exposed = _reaching_other_calls(turn.eqns, ())

    def opened(eqn: JaxprEqn) -> JaxprEqn:
        if not _recomputes_on_ours(eqn) or not awaited.isdisjoint(variables(eqn.invars)):
            return eqn
        inner = open_jaxpr(call_body(eqn))
        ends = (end for end, var in zip(inner.outvars, eqn.outvars, strict=True) if var in exposed)
        unsafe = _reaching_other_calls(inner.eqns, ends)
        kept = (atom for atom, arg in zip(eqn.invars, inner.invars, strict=True) if arg in unsafe)
        return outside_its_barrier(eqn, slices - set(variables(kept)))

    equations = list(map(opened, turn.eqns))
    return map_bodies(loop.eqn, lambda jaxpr: with_body(jaxpr, equations, turn.outvars))


def _reaching_other_calls(equations: Sequence[JaxprEqn], ends: Iterable[Atom]) -> set[Var]:
    """Returns the values that reach `ends` or a foreign custom call, with no product between.

    Such a call may update its input in place. Given a slice of a stack, XLA ignores that it does,
    and passes it a result buffer that was never filled.
    """
    found = set(variables(ends))
    for eqn in reversed(equations):
        if _multiplies(eqn) or eqn.primitive is quantize_p:
            continue
        if not found.isdisjoint(eqn.outvars):
            found.update(variables(eqn.invars))
        elif not (traits_of(eqn).is_free_in_xla or traits_of(eqn).is_barrier):
            found.update(needed_in_memory(eqn))
    return found
