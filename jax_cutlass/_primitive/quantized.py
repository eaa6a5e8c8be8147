"""What the scales of a quantised factor mean, in XLA's own operations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._base.blocks import dequantize, in_kernel_dtype
from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._base.labels import Axes, drop_unit_axes
from jax_cutlass._primitive.gemm_spec import GemmSpec, Scaling


def as_inputs(scaling: Scaling, axes: Axes, arrays: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Turns the arrays that `dequantize` takes into the primitive's inputs."""
    inputs = list(map(in_kernel_dtype, arrays))
    if scaling.shared:
        inputs[2] = inputs[2].astype(FLOAT32)
    if scaling.extra == "codebook":
        inputs[2] = inputs[2].swapaxes(axes.index(scaling.shared[-1]), -1).squeeze(-1)
    return tuple(drop_unit_axes(array, axes) for array in inputs)


def dense_factor(spec: GemmSpec, place: int, *arrays: Any) -> jax.Array:
    """The factor at this position, from its values and any arrays of its scaling."""
    scaling = spec.scalings[place > 0]
    if scaling is None:
        return arrays[0]
    labels = spec.inputs[place]
    if scaling.extra == "codebook":
        codebook = jnp.expand_dims(arrays[2], -1).swapaxes(labels.index(scaling.shared[-1]), -1)
        arrays = (*arrays[:2], codebook)
    return dequantize(scaling.block(labels), scaling.dtype, scaling.extra, *arrays)


def dequantized(spec: GemmSpec, inputs: Sequence[Any]) -> tuple[GemmSpec, list[Any]]:
    """The same call with no quantised factor."""
    if not any(spec.scalings):
        return spec, list(inputs)
    factors = [(dense_factor(spec, i, *own),) for i, own in enumerate(spec.factors(inputs))]
    return spec.on_factors(factors, spec.named(inputs).group_sizes, spec.named(inputs).operands)
