"""Has XLA copy the slices that it would otherwise hand to a kernel at a misaligned address.

XLA passes a contiguous slice in place if its size is a multiple of 256 bytes, wherever it starts.
The handler can copy such a buffer itself, but only to memory outside XLA's pool. And XLA cannot
update a loop's CUDA graph if only some iterations have that copy. A barrier before the call makes
the copy XLA's own.

A lowering rule cannot follow an input out of the `jit` or the loop that it is in. So an input is
suspect if it has as many bytes as any misaligned slice of the module, unless it is plainly an
aligned one. A barrier on an array that is no slice costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE
from jax_cutlass._base.compat.slices import Slice, lowered_slices, slice_behind

VECTOR_BYTES = 16
_IN_PLACE_BYTES = 256


def register_beside_slices(
    primitive: Primitive, rule: Callable[..., Any], platform: str | None
) -> None:
    """Registers a lowering rule that also gets `suspects`: the positions of suspect inputs.

    JAX lowers equal calls once, whatever surrounds them. So each call first finds its suspects, and
    then binds a twin of the primitive that has them as a parameter. The twin is lowered once.
    """
    twin = Primitive(primitive.name)
    twin.multiple_results = True
    twin.def_abstract_eval(lambda *_, result_types, **params: result_types)

    def lower_twin(context: Any, *values: Any, result_types: Any, **params: Any) -> Any:
        return rule(context, *values, **params)

    def lower(context: Any, *values: Any, **params: Any) -> Any:
        params |= {"result_types": tuple(context.avals_out), "suspects": _suspects(context, values)}
        return mlir.lower_fun(lambda *inputs: twin.bind(*inputs, **params))(context, *values)

    mlir.register_lowering(twin, lower_twin)
    mlir.register_lowering(primitive, lower, platform=platform, cacheable=False)


def with_suspects_copied(
    buffers: Sequence[jax.Array], needs: Sequence[tuple[int, int]], suspects: frozenset[int]
) -> list[jax.Array]:
    """`needs` has each buffer's size and alignment. Any slice is aligned to its own elements."""
    return [
        lax.optimization_barrier(buffer)
        if place in suspects and alignment > buffer.dtype.itemsize
        else buffer
        for place, (buffer, (_, alignment)) in enumerate(zip(buffers, needs, strict=False))
    ]


def _suspects(context: Any, values: Sequence[Any]) -> frozenset[int]:
    if not PASSES_SLICES_IN_PLACE:
        return frozenset()
    misaligned = {
        math.prod(part.shape) * part.itemsize
        for part in lowered_slices(context)
        if _is_misaligned(part)
    }
    suspects = set()
    for place, (aval, value) in enumerate(zip(context.avals_in, values, strict=True)):
        size = aval.size * aval.dtype.itemsize
        if size in misaligned and size % _IN_PLACE_BYTES == 0:
            part = slice_behind(value, aval.dtype.itemsize)
            if part is None or _is_misaligned(part):
                suspects.add(place)
    return frozenset(suspects)


def _is_misaligned(part: Slice) -> bool:
    """Whether a slice is contiguous, and may start between two multiples of 16 bytes."""
    first = next((axis for axis, size in enumerate(part.shape) if size > 1), len(part.shape))
    offsets = [
        step * math.prod(part.whole[axis + 1 :]) * part.itemsize
        for axis, step in enumerate(part.steps)
        if part.shape[axis] < part.whole[axis]
    ]
    is_contiguous = part.shape[first + 1 :] == part.whole[first + 1 :]
    return is_contiguous and any(offset % VECTOR_BYTES for offset in offsets)
