"""Applies scales that do not vary along K in the epilogue, so that 8-bit factors need no copy.

    (a * row_scales) @ (b * column_scales)    ->    (a @ b) * row_scales * column_scales

Only the lowering does this, so derivatives and sharding still see two quantised factors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cutlass._base.blocks import WHOLE, refined
from jax_cutlass._base.dtypes import (
    BOOL,
    EPILOGUE_DTYPES,
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT8,
    accumulator_for,
)
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._primitive.gemm_spec import GemmSpec

# A longer sum of int8's products could overflow int32.
_LONGEST_INT8_SUM = 2**17 - 1


def with_outer_scales(spec: GemmSpec, inputs: Sequence[Any]) -> tuple[GemmSpec, list[Any]]:
    """The same call with any such scales as its first operands. `inputs` may be arrays or types."""
    arrays = list(inputs)
    if not _has_outer_scales(spec, inputs):
        return spec, arrays
    sizes = spec.sizes([array.shape for array in inputs])
    for place in spec.places.scales:
        arrays[place] = _as_operand(spec, place, sizes, inputs[place])
    return _with_scales_as_operands(spec, arrays), arrays


def _has_outer_scales(spec: GemmSpec, inputs: Sequence[Any]) -> bool:
    """Whether tensor cores can multiply both factors as stored, with their scales left for later.

    A ragged product is left out: its rows beyond the last group are zero whatever their scales.
    """
    has_scales = all(own and not own.extra and own.dtype != FLOAT64 for own in spec.scalings)
    if not has_scales or spec.ragged or spec.config.kernel == "mixed":
        return False
    sizes, dtypes = spec.sizes([x.shape for x in inputs]), {x.dtype for x in inputs[:2]}
    is_short = math.prod(sizes[label] for label in spec.contracted) <= _LONGEST_INT8_SUM
    return (dtypes <= set(FLOAT8S) or (dtypes == {INT8} and is_short)) and all(
        inputs[place].shape[spec.inputs[place].index(label)] == 1
        for place in spec.places.scales
        for label in spec.contracted
    )


def _with_scales_as_operands(spec: GemmSpec, inputs: Sequence[Any]) -> GemmSpec:
    accumulator, count = accumulator_for(inputs[0].dtype, inputs[1].dtype), 1 + spec.products
    dtypes = [inputs[place].dtype for place in spec.places.scales]

    def rewrite(builder: Builder, node: Node) -> int | None:
        if node.operation == "operand":
            return builder.add("operand", (), node.dtype, count + node.detail)
        if node.operation != "product":
            return None
        product, of_a, of_b = (
            builder.convert(number, node.dtype)
            for number in (
                builder.add("product", (), accumulator, node.detail),
                *(builder.add("operand", (), dtypes[i], i) for i in (0, 1 + node.detail)),
            )
        )
        # A's scale comes first if it shrinks the sum and last if not, so that neither a large
        # scale nor a small one takes the sum out of range on the way.
        one = builder.constant(1, node.dtype)
        is_large = builder.add("gt", (builder.apply("abs", of_a), one), BOOL)
        first = builder.apply("select_n", is_large, of_a, one)
        last = builder.apply("select_n", is_large, one, of_a)
        for factor in (first, of_b, last):
            product = builder.apply("mul", product, factor)
        return product

    return replace(
        spec,
        scalings=(None, None),
        program=spec.program.rewritten(rewrite),
        operands=(*(_varying(spec, place) for place in spec.places.scales), *spec.operands),
        donated=tuple(count + number for number in spec.donated),
        has_factor_scales=False,
    )


def _as_operand(spec: GemmSpec, place: int, sizes: Mapping[int, int], scale: Any) -> Any:
    labels, varying = spec.inputs[place], _varying(spec, place)
    shape = [sizes[label] for label in varying]
    dtype = scale.dtype if scale.dtype in EPILOGUE_DTYPES else FLOAT32
    if not isinstance(scale, jax.Array):
        return jax.ShapeDtypeStruct(shape, dtype)
    finer = [1 if label in varying else WHOLE for label in labels]
    scale = refined(scale, [sizes[label] for label in labels], spec.block_of(place), finer)
    return scale.reshape(shape).astype(dtype)


def _varying(spec: GemmSpec, place: int) -> Labels:
    pairs = zip(spec.inputs[place], spec.block_of(place), strict=True)
    return tuple(label for label, length in pairs if length != WHOLE and label in spec.space)
