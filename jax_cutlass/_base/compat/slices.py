"""Finds the slices that a module has so far, while JAX lowers it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from jax import lax
from jax.extend.mlir import ir

from jax_cutlass._base.compat.extended_dtypes import stored_bytes

_VIEWS = ("stablehlo.reshape", "stablehlo.transpose")


@dataclass(frozen=True)
class Slice:
    # The shape of the array that it is cut from.
    whole: tuple[int, ...]
    shape: tuple[int, ...]
    itemsize: int
    # Along each axis, a number of which the start is a multiple. 0 means that it starts at 0.
    steps: tuple[int, ...]


def lowered_slices(context: Any) -> Iterator[Slice]:
    """Every distinct slice, in any function. A dynamic one is taken to start anywhere."""
    for key in context.module_context.lowering_cache:
        if key.primitive not in (lax.slice_p, lax.split_p, lax.dynamic_slice_p):
            continue
        whole, itemsize = key.avals_in[0].shape, stored_bytes(key.avals_in[0].dtype)
        if all(isinstance(size, int) for size in whole):
            for shape, steps in _parts(key.primitive, dict(key.params), whole):
                yield Slice(whole, tuple(shape), itemsize, tuple(steps))


def _parts(primitive: Any, params: dict[str, Any], whole: tuple[int, ...]) -> Iterator[Any]:
    """The shape and the steps of each result."""
    if primitive is lax.dynamic_slice_p:
        yield params["slice_sizes"], [1] * len(whole)
    elif primitive is lax.split_p:
        sizes, axis = params["sizes"], params["axis"]
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
            shape = (*whole[:axis], size, *whole[axis + 1 :])
            yield shape, [start * (other == axis) for other in range(len(whole))]
    elif set(params["strides"] or ()) <= {1}:
        starts, ends = params["start_indices"], params["limit_indices"]
        yield [end - start for start, end in zip(starts, ends, strict=True)], starts


def slice_behind(value: Any, itemsize: int) -> Slice | None:
    """The slice that a value is a view of, if the function that has the value also cuts it."""
    while (producer := _producer(value)) is not None and producer.name in _VIEWS:
        value = producer.operands[0]
    if producer is None or producer.name not in ("stablehlo.slice", "stablehlo.dynamic_slice"):
        return None
    array, *indices = producer.operands
    whole, shape = _shape(array), _shape(value)
    if producer.name == "stablehlo.slice":
        starts = ir.DenseI64ArrayAttr(producer.attributes["start_indices"])
        return Slice(whole, shape, itemsize, tuple(starts))
    # A start that is too large is moved back, so that the slice ends with the array.
    last = [total - size for total, size in zip(whole, shape, strict=True)]
    return Slice(whole, shape, itemsize, tuple(map(math.gcd, map(_factor, indices), last)))


def _producer(value: Any) -> Any:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape)


def _factor(index: Any, depth: int = 12) -> int:
    """A number of which an integer scalar is known to be a multiple."""
    if depth == 0 or (operation := _producer(index)) is None:
        return 1
    name, operands = operation.name.removeprefix("stablehlo."), list(operation.operands)
    if not isinstance(ir.RankedTensorType(index.type).element_type, ir.IntegerType):
        return 1
    if name == "constant":
        return abs(ir.DenseIntElementsAttr(operation.attributes["value"])[0])
    if name == "multiply":
        return math.prod(_factor(own, depth - 1) for own in operands)
    if name in ("add", "subtract", "convert", "minimum", "maximum", "select"):
        return math.gcd(*(_factor(own, depth - 1) for own in operands[name == "select" :]))
    return 1
