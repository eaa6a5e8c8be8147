"""One device's share of a quantiser, as a custom call to our kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.labels import Labels, spread
from jax_cutlass._kernels import plan
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Tensor
from jax_cutlass._kernels.quantizing import quantizing_launch
from jax_cutlass._primitive.float8.quantizer import Matrices, Quantizer
from jax_cutlass._primitive.lowering.misaligned_slices import VECTOR_BYTES, with_suspects_copied
from jax_cutlass._runtime.target import Target


def run_quantizer(target: Target, *inputs: jax.Array, quantizer: Quantizer) -> list[jax.Array]:
    sizes, buffers = quantizer.sizes(inputs), list(inputs)
    for place, labels in enumerate(quantizer.operands):
        if (wanted := _whole_groups(quantizer.axes, labels)) != labels:
            shape = [sizes[label] for label in wanted]
            buffers[place] = jnp.broadcast_to(spread(inputs[place], labels, wanted), shape)
    launch, types = launch_of(quantizer, inputs), quantizer.result_types(inputs)
    arrays: list[Any] = [*buffers, *types]
    needs = [(math.prod(own.shape) * own.dtype.itemsize, _alignment(own)) for own in arrays]
    steps, images = plan.encode([launch], needs, target.compile)
    buffers = with_suspects_copied(buffers, needs, target.suspects)
    results = jax.ffi.ffi_call(target.call_name, types)(*buffers, plan=steps, images=images)
    # As for a product, XLA must not have the kernel write inside an array that it reads.
    return list(map(lax.optimization_barrier, results))


def _alignment(array: Any) -> int:
    """All that the kernel can assume, and so all that a slice of a stack must have."""
    return math.gcd(VECTOR_BYTES, math.prod(array.shape) * array.dtype.itemsize)


def _whole_groups(axes: Matrices, labels: Labels) -> Labels:
    """An operand varies along all of the batch, the rows or the columns, or along none of them."""
    groups = (axes.batch, axes.rows, axes.columns)
    return sum((group for group in groups if not set(group).isdisjoint(labels)), ())


def launch_of(quantizer: Quantizer, inputs: Sequence[Any]) -> Launch:
    axes, sizes = quantizer.axes, quantizer.sizes(inputs)
    groups = (axes.batch, axes.rows, axes.columns)
    matrices, rows, columns = (math.prod(sizes[label] for label in group) for group in groups)

    def operand(buffer: int, labels: Labels) -> Tensor:
        batched, has_rows, has_columns = (not set(own).isdisjoint(labels) for own in groups)
        line = columns if has_columns else 1
        strides = line * has_rows, int(has_columns), (line * rows**has_rows * batched,)
        return Tensor(buffer, inputs[buffer].dtype, rows, columns, *strides)

    arrays = [*inputs, *quantizer.result_types(inputs)]

    def packed(buffer: int, lines: int) -> Tensor:
        length = math.prod(arrays[buffer].shape) // (matrices * lines)
        return Tensor(buffer, arrays[buffer].dtype, lines, length, length, 1, (lines * length,))

    given = iter(range(len(quantizer.operands), len(inputs)))
    written = iter(range(len(inputs), len(arrays)))
    copies = []
    for copy in quantizer.copies:
        lines = columns if copy.is_transposed else rows
        values = next(written)
        # A copy without values names its scales twice.
        scales = next(written if copy.has_blocks else given) if copy.has_values else values
        copies.append((copy, packed(values, lines), packed(scales, lines)))
    operands = [operand(*pair) for pair in enumerate(quantizer.operands)]
    return quantizing_launch(quantizer.program, matrices, operands, copies)
