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
from jax_cutlass._base.compat.lowering import devices_outside_shard_map
from jax_cutlass._base.compat.rules import define_dead_code_as
from jax_cutlass._base.loops import count_inputs
from jax_cutlass._primitive.sharding.allocation import allocate_p, zeros
from jax_cutlass._primitive.sharding.assignment import mesh_of

unfilled_scan_p = StagedPrimitive("cutlass_unfilled_scan")


def unfilled(scan: JaxprEqn) -> JaxprEqn:
    return scan.replace(primitive=unfilled_scan_p)


def _is_plain(aval: Any) -> bool:
    """Keys and other extended dtypes have axes that their types do not show."""
    is_array = type(aval) is jax.core.ShapedArray
    return is_array and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)


def _stacks(avals: Sequence[Any], awaited: jax.Array) -> list[jax.Array]:
    """Allocates the stacks once an array is ready. Those of extended dtypes are filled."""
    # A constant's stack is on no mesh, but the loop's body is.
    mesh = mesh_of(avals)
    types = [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]
    plain = tuple(filter(_is_plain, types))
    bare = iter(allocate_p.bind(awaited, types=plain) if plain else ())
    return [next(bare) if _is_plain(x) else zeros(awaited, types=[x])[0] for x in types]


def _as_while(context: Any, *inputs: jax.Array, **params: Any) -> list[jax.Array]:
    jaxpr, length, avals = params["jaxpr"], params["length"], context.avals_out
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

    count, carry = lax.full((), 0, "int32"), list(inputs[constants:first_stack])
    awaited, sizes = count, {i: x.size for i, x in enumerate(carry) if _is_plain(jax.typeof(x))}
    if sizes and (devices_outside_shard_map(context) or mesh_of(avals).size) > 1:
        # XLA would shard each use of a constant by itself, and the allocation's not at all.
        largest = max(sizes, key=sizes.__getitem__)
        awaited = carry[largest] = lax.optimization_barrier(carry[largest])
    start = count, carry, _stacks(avals[carried:], awaited)
    _, carry, stacks = lax.while_loop(lambda state: state[0] < length, turn, start)
    return [*carry, *stacks]


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    return mlir.lower_fun(functools.partial(_as_while, context, **params))(context, *values)


unfilled_scan_p.spelled_out = lax.scan_p.bind
unfilled_scan_p.def_effectful_abstract_eval(lax.scan_p.abstract_eval)
mlir.register_lowering(unfilled_scan_p, _lower)
define_dead_code_as(unfilled_scan_p, lax.scan_p)
