"""A `scan` that moves less memory than JAX's own.

- Its stacks start out as bare memory, where JAX fills them with zeros first.
- It slices 4-bit stacks as bytes, since XLA copies any slice of 4-bit elements for a custom call.
- A stack whose slices are updated and stacked again, as a KV cache's are, is updated where it lies.

It has the parameters of that `scan`, and every transformation turns it back into one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import mlir

from jax_cutlass._base.compat.equations import constants_of, open_jaxpr
from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE, devices_outside_shard_map
from jax_cutlass._base.compat.rules import define_dead_code_as
from jax_cutlass._base.dtypes import DType, as_bytes, bits, from_bytes
from jax_cutlass._base.jaxprs import aval_of, read, run
from jax_cutlass._base.loops import count_inputs, updates_of_slices
from jax_cutlass._base.traits import traits_of
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.pieces import pieces_p
from jax_cutlass._primitive.sharding.allocation import allocate_p, zeros
from jax_cutlass._primitive.sharding.assignment import mesh_of

unfilled_scan_p = StagedPrimitive("cutlass_unfilled_scan")


def unfilled(scan: JaxprEqn) -> JaxprEqn:
    return scan.replace(primitive=unfilled_scan_p)


def _is_plain(aval: Any) -> bool:
    """Keys and other extended dtypes have axes that their types do not show."""
    is_array = type(aval) is jax.core.ShapedArray
    return is_array and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)


def is_sliced_as_bytes(body: Any, part: Var, devices: int = 1) -> bool:
    """Whether a slice is a 4-bit matrix for our kernels, with whole bytes in each device's rows."""
    aval = aval_of(part)
    if not (PASSES_SLICES_IN_PLACE and _is_plain(aval) and aval.ndim > 1 and bits(aval.dtype) == 4):
        return False
    is_even = isinstance(aval.size, int) and aval.size > 0 and aval.shape[-1] % (2 * devices) == 0
    return is_even and _goes_only_to_kernels(body, part)


def _goes_only_to_kernels(jaxpr: Any, var: Var) -> bool:
    """XLA's own passes read a slice of 4-bit elements in place, but would copy it from bytes."""

    def passes_on(eqn: JaxprEqn, place: int) -> bool:
        if eqn.primitive.name in ("jit", "remat2", "shard_map"):
            inner = open_jaxpr(eqn.params["jaxpr"])
            return _goes_only_to_kernels(inner, inner.invars[place])
        if traits_of(eqn).keeps_values and traits_of(eqn).is_exact:
            return _goes_only_to_kernels(jaxpr, eqn.outvars[0])
        return eqn.primitive in (gemm_p, pieces_p)

    reads = [(eqn, i) for eqn in jaxpr.eqns for i, atom in enumerate(eqn.invars) if atom is var]
    return bool(reads) and var not in jaxpr.outvars and all(passes_on(*read) for read in reads)


def _stacks(avals: Sequence[Any], awaited: jax.Array) -> list[jax.Array]:
    """Allocates the stacks once an array is ready. Those of extended dtypes are filled."""
    # A constant's stack is on no mesh, but the loop's body is.
    mesh = mesh_of(avals)
    types = [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in avals]
    plain = tuple(filter(_is_plain, types))
    bare = iter(allocate_p.bind(awaited, types=plain) if plain else ())
    return [next(bare) if _is_plain(x) else zeros(awaited, types=[x])[0] for x in types]


def _slice(stack: jax.Array, index: jax.Array, dtype: DType) -> jax.Array:
    part = lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
    return part if part.dtype == dtype else from_bytes(part, dtype)


def _updated(stack: jax.Array, index: jax.Array, update: jax.Array, *starts: Any) -> jax.Array:
    """Does the `dynamic_update_slice` of one slice inside its stack."""
    corner = [index.astype(jax.typeof(starts[0]).dtype), *starts]
    update = lax.expand_dims(update, [0])
    return lax.dynamic_update_slice(stack, update, corner, allow_negative_indices=False)


def _may_update_in_place(update: JaxprEqn, before: Any, after: Any) -> bool:
    """Whether a stack keeps its type, and the update's indices can also count the turns."""
    has_wide_starts = any(aval_of(start).dtype.itemsize >= 4 for start in update.invars[2:])
    return has_wide_starts and _is_plain(after) and before == after and bits(after.dtype) > 4


def _as_while(context: Any, *inputs: jax.Array, **params: Any) -> list[jax.Array]:
    jaxpr, length, avals = params["jaxpr"], params["length"], context.avals_out
    constants, carried = count_inputs(jaxpr, inputs, avals)
    first_stack, body = constants + carried, open_jaxpr(jaxpr)
    given, made = inputs[first_stack:], avals[carried:]
    devices = devices_outside_shard_map(context) or max(mesh_of(avals).size, 1)
    stored = [
        as_bytes(stack) if is_sliced_as_bytes(body, part, devices) else stack
        for stack, part in zip(given, body.invars[first_stack:], strict=True)
    ]
    # To update a sharded axis, XLA rewrites the whole array, which would now be the whole stack.
    is_local = devices == 1 or mesh_of(avals).are_all_axes_manual
    updates = {
        eqn: (source, result)
        for eqn, (source, result) in updates_of_slices(jaxpr, first_stack, carried).items()
        if is_local and _may_update_in_place(eqn, jax.typeof(given[source]), made[result])
    }
    kept = {result: given[source] for source, result in updates.values()}

    def turn(state: Any) -> Any:
        count, carry, (*stacks,) = state
        # XLA reads and writes slices in place only at an index that plainly follows the count.
        index = length - 1 - count if params["reverse"] else count
        slices = (_slice(x, index, own.dtype) for x, own in zip(stored, given, strict=True))
        values = dict(zip(body.invars, [*inputs[:constants], *carry, *slices], strict=True))
        values |= constants_of(jaxpr)
        for eqn in body.eqns:
            if eqn in updates:
                _, place = updates[eqn]
                arguments = (read(atom, values) for atom in eqn.invars[1:])
                stacks[place] = _updated(stacks[place], index, *arguments)
                values[eqn.outvars[0]] = _slice(stacks[place], index, made[place].dtype)
            else:
                run([eqn], values)
        results = [read(atom, values) for atom in body.outvars]
        for place, result in enumerate(results[carried:]):
            if place not in kept:
                stacks[place] = lax.dynamic_update_index_in_dim(
                    stacks[place], result, index, 0, allow_negative_indices=False
                )
        return count + 1, results[:carried], stacks

    count, carry = lax.full((), 0, "int32"), list(inputs[constants:first_stack])
    awaited, sizes = count, {i: x.size for i, x in enumerate(carry) if _is_plain(jax.typeof(x))}
    fresh = [aval for place, aval in enumerate(made) if place not in kept]
    if sizes and fresh and devices > 1:
        # XLA would shard each use of a constant by itself, and the allocation's not at all.
        largest = max(sizes, key=sizes.__getitem__)
        awaited = carry[largest] = lax.optimization_barrier(carry[largest])
    bare = iter(_stacks(fresh, awaited))
    start = count, carry, [kept[i] if i in kept else next(bare) for i in range(len(made))]
    _, carry, stacks = lax.while_loop(lambda state: state[0] < length, turn, start)
    return [*carry, *stacks]


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    return mlir.lower_fun(functools.partial(_as_while, context, **params))(context, *values)


unfilled_scan_p.spelled_out = lax.scan_p.bind
unfilled_scan_p.def_effectful_abstract_eval(lax.scan_p.abstract_eval)
mlir.register_lowering(unfilled_scan_p, _lower)
define_dead_code_as(unfilled_scan_p, lax.scan_p)
