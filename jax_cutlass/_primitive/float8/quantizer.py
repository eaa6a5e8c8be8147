"""The primitive that computes factors element by element, and quantises them to float8.

It has no derivative. `program.py` keeps every transformation away from it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jax_cutlass._base.compat.interpreters import DefinedPrimitive
from jax_cutlass._base.dtypes import BFLOAT16, BOOL, E4M3, FLOAT32, DType
from jax_cutlass._base.integers import round_up
from jax_cutlass._base.labels import Labels, spread
from jax_cutlass._base.placement import varying_axes, varying_type
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.program import Builder, Program, keep
from jax_cutlass._kernels.problem import BLOCK
from jax_cutlass._kernels.quantizing import Copy
from jax_cutlass._primitive.sharding.assignment import MeshAxes

_GREATEST = np.float32(448)


@dataclass(frozen=True)
class Matrices:
    """Sees an array as a batch of matrices. Its labels are the positions of its axes."""

    batch: Labels
    rows: Labels
    columns: Labels
    # The rows, the columns or both, if as a copy's K they stay several axes and are not flattened.
    unflattened: Labels = ()

    @property
    def space(self) -> Labels:
        return self.batch + self.rows + self.columns

    def summed(self, is_transposed: bool) -> Labels:
        return self.rows if is_transposed else self.columns

    def kept(self, is_transposed: bool) -> Labels:
        return self.batch + (self.columns if is_transposed else self.rows)

    def parts_of_k(self, is_transposed: bool) -> list[Labels]:
        """Returns the labels in each axis of a copy's K. Blocks lie along the last axis."""
        summed = self.summed(is_transposed)
        return list(zip(summed)) if summed[0] in self.unflattened else [summed]


@dataclass(frozen=True)
class Quantizer:
    """The inputs are the program's operands, and then the scales of each copy without blocks.

    The results are each copy's values, `[*kept, *K]`, if any, and then its scales if it has blocks.
    """

    axes: Matrices
    # Its outputs are bfloat16.
    program: Program
    # Each in ascending order.
    operands: tuple[Labels, ...]
    copies: tuple[Copy, ...]
    # Over Auto axes, whether to quantise after any gather, which is needed in 16 bits anyway.
    shares_gather: bool = False

    @classmethod
    def reading(cls, dtype: DType, axes: Matrices, copy: Copy) -> "Quantizer":
        """For one copy of a factor that is in memory."""
        return cls(axes, as_it_is(dtype), (axes.space,), (copy,))

    def masked_along(self, label: int) -> "Quantizer":
        """Adds an operand of booleans along one label. Where it is false, the factors are 0."""
        builder = Builder()
        mask = builder.add("operand", (), BOOL, len(self.operands))
        outputs = [builder.masked(output, mask) for output in builder.inline(self.program, keep)]
        return replace(self, program=builder.finish(outputs), operands=(*self.operands, (label,)))

    def sizes(self, inputs: Sequence[Any]) -> dict[int, int]:
        pairs = zip(self.operands, inputs, strict=False)
        found = {x: n for own, array in pairs for x, n in zip(own, array.shape, strict=True)}
        return dict(sorted(found.items()))

    def partition_specs(self, mesh_axes: Sequence[MeshAxes]) -> tuple[list[jax.P], list[jax.P]]:
        """Of the inputs and of the results, given the mesh axes of each label."""

        def spec(*groups: Labels) -> jax.P:
            return jax.P(*(sum((mesh_axes[x] for x in own), ()) or None for own in groups))

        given = [self.axes.kept(own.is_transposed) for own in self.copies if not own.has_blocks]
        results = [
            spec(*zip(self.axes.kept(own.is_transposed)), *self.axes.parts_of_k(own.is_transposed))
            for own in self.copies
            for _ in range(own.has_values + own.has_blocks)
        ]
        return [spec(*zip(own)) for own in (*self.operands, *given)], results

    def result_types(self, inputs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        sizes, types = self.sizes(inputs), []
        for copy in self.copies:
            kept = [sizes[label] for label in self.axes.kept(copy.is_transposed)]
            parts = self.axes.parts_of_k(copy.is_transposed)
            *outer, k = (math.prod(sizes[label] for label in part) for part in parts)
            lines, k = (*kept, *outer), round_up(k, BLOCK)
            types += [jax.ShapeDtypeStruct((*lines, k), E4M3)] * copy.has_values
            types += [jax.ShapeDtypeStruct((*lines, k // BLOCK), FLOAT32)] * copy.has_blocks
        return types


def as_it_is(dtype: DType) -> Program:
    """The program of a factor that is in memory."""
    builder = Builder()
    return builder.finish([builder.convert(builder.add("operand", (), dtype, 0), BFLOAT16)])


def scale_along(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Takes the greatest magnitude, in bfloat16, to 448. A GPU flushes smaller scales."""
    greatest = lax.reduce_precision(abs(x).max(tuple(axes)).astype(FLOAT32), 8, 7)
    return jnp.maximum(greatest * (1 / _GREATEST), np.finfo(np.float32).tiny)


def _spelled_out(*inputs: jax.Array, quantizer: Quantizer) -> list[jax.Array]:
    axes, sizes = quantizer.axes, quantizer.sizes(inputs)
    operands = [
        spread(x, own, axes.space) for x, own in zip(inputs, quantizer.operands, strict=False)
    ]
    outputs = evaluate(quantizer.program, sizes, [], operands)
    given, results = iter(inputs[len(operands) :]), []
    for copy in quantizer.copies:
        kept = axes.kept(copy.is_transposed)
        x = jnp.broadcast_to(outputs[copy.output].astype(FLOAT32), tuple(sizes.values()))
        # XLA may skip a cast to bfloat16 and back, but not this.
        x = lax.reduce_precision(x, 8, 7).transpose(kept + axes.summed(copy.is_transposed))
        lines = x.shape[: len(kept) + len(axes.parts_of_k(copy.is_transposed)) - 1]
        x = x.reshape(*lines, -1)
        x = jnp.pad(x, [(0, 0)] * len(lines) + [(0, -x.shape[-1] % BLOCK)])
        x = x.reshape(*lines, -1, BLOCK)
        along_k = range(len(kept), x.ndim - 1)
        scale = scale_along(x, [-1]) if copy.has_blocks else lax.expand_dims(next(given), along_k)
        values = (x * (1 / scale)[..., None]).clip(-_GREATEST, _GREATEST)
        # Nor the rounding to float8, if a product widens the values again.
        if copy.has_values:
            results.append(lax.optimization_barrier(values.astype(E4M3).reshape(*lines, -1)))
        results += [scale] * copy.has_blocks
    return results


def _abstract_results(*avals: Any, quantizer: Quantizer) -> list[ShapedArray]:
    whole = avals[0].sharding.update(spec=jax.P())
    return [
        varying_type(ShapedArray(own.shape, own.dtype, sharding=whole), varying_axes(avals))
        for own in quantizer.result_types(avals)
    ]


quantize_p = DefinedPrimitive("cutlass_quantize")
quantize_p.spelled_out = _spelled_out
quantize_p.def_abstract_eval(_abstract_results)
