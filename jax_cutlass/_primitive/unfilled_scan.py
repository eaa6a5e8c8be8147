"""A `scan` whose stacks start out as bare memory, where JAX's own fills them with zeros first.

It has the parameters of that `scan`, and every transformation turns it back into one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters import mlir

from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._base.compat.rules import define_dead_code_as
from jax_cutlass._base.loops import count_inputs
from jax_cutlass._primitive.sharding.allocation import allocate_p

unfilled_scan_p = StagedPrimitive("cutlass_unfilled_scan")


def unfilled(scan: JaxprEqn) -> JaxprEqn:
    return scan.replace(primitive=unfilled_scan_p)


def _as_while(avals: Sequence[Any], *inputs: jax.Array, **params: Any) -> list[jax.Array]:
    jaxpr, length = params["jaxpr"], params["length"]
    constants, carried = count_inputs(jaxpr, inputs, avals)
    first_stack = constants + carried

    def turn(state: Any) -> Any:
        count, carry, stacks = state
        # XLA reads and writes slices in place only at an index that plainly follows the count.
        place = {"index": length - 1 - count if params["reverse"] else count, "axis": 0}
        options = place | {"allow_negative_indices": False}
        slices = (
            lax.dynamic_index_in_dim(x, keepdims=False, **options) for x in inputs[first_stack:]
        )
        results = jaxpr_as_fun(jaxpr)(*inputs[:constants], *carry, *slices)
        pairs = zip(stacks, results[carried:], strict=True)
        stacks = [lax.dynamic_update_index_in_dim(stack, x, **options) for stack, x in pairs]
        return count + 1, results[:carried], stacks

    count = lax.full((), 0, "int32")
    stacks = list(allocate_p.bind(count, types=tuple(avals[carried:])))
    start = count, list(inputs[constants:first_stack]), stacks
    _, carry, stacks = lax.while_loop(lambda state: state[0] < length, turn, start)
    return [*carry, *stacks]


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    function = functools.partial(_as_while, context.avals_out, **params)
    return mlir.lower_fun(function)(context, *values)


unfilled_scan_p.spelled_out = lax.scan_p.bind
unfilled_scan_p.def_effectful_abstract_eval(lax.scan_p.abstract_eval)
mlir.register_lowering(unfilled_scan_p, _lower)
define_dead_code_as(unfilled_scan_p, lax.scan_p)
