"""What the scales of a quantised factor mean, in XLA's own operations."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._base.blocks import dequantize
from jax_cutlass._primitive.gemm_spec import GemmSpec


def dense_factor(spec: GemmSpec, place: int, *arrays: Any) -> jax.Array:
    """The factor at this position, from its values and any scale and zero point."""
    scaling = spec.scalings[place > 0]
    if scaling is None:
        return arrays[0]
    return dequantize(scaling.block(spec.inputs[place]), scaling.dtype, *arrays)


def dequantized(spec: GemmSpec, inputs: Sequence[Any]) -> tuple[GemmSpec, list[Any]]:
    """The same call with no quantised factor."""
    if not any(spec.scalings):
        return spec, list(inputs)
    factors = [(dense_factor(spec, i, *own),) for i, own in enumerate(spec.factors(inputs))]
    return spec.on_factors(factors, spec.named(inputs).group_sizes, spec.named(inputs).operands)
