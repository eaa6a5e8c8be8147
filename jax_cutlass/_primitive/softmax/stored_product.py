"""Gets the cotangent of a softmax along both axes from the product itself, stored in 16 bits.

The scales of rows and of columns cannot both move into the backward products, so exponentials will
not do. One pass over the product, in place, still costs less than multiplying again.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._base.dtypes import HALVES, DType
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.reducers import SUM_EXP
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Statistics, Values
from jax_cutlass._kernels.config import InheritedConfig
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.softmax.kernels import KernelCall, SoftmaxKernels


class StoredProduct(SoftmaxKernels):
    """The kernels of a softmax whose forward pass stores the rounded product.

    The constructor raises UnfusableError unless the program rounds the product before all else.
    """

    def __init__(
        self, bare: GemmSpec, statistics: Statistics, cotangent: int | None, dtype: DType
    ) -> None:
        super().__init__(bare, statistics, cotangent, dtype)
        nodes = statistics.builder.nodes
        axes = {result.labels for _, result in statistics.requests if result.reducer is SUM_EXP}
        read = {node for node, _ in statistics.requests} | {cotangent}
        live = statistics.builder.finish([number for number in read if number is not None]).nodes
        readers = [
            node for node in live if any(live[i].operation == "product" for i in node.arguments)
        ]
        is_rounded = [(node.operation, node.dtype) for node in readers] == [
            ("convert_element_type", dtype)
        ]
        if cotangent is None or len(axes) < 2 or dtype not in HALVES or not is_rounded:
            raise UnfusableError("exp is no softmax along both axes of a 16-bit product")
        product = next(i for i, node in enumerate(nodes) if node.operation == "product")
        self._request = statistics.builder.convert(product, dtype), Result(bare.space)
        self._product = statistics.number_of(statistics.add_operand(bare.space, dtype))

    @functools.cached_property
    def forward_call(self) -> KernelCall:
        return self._call_for([*self.statistics.requests, self._request], pads=True)

    @property
    def backward_reads(self) -> Sequence[int]:
        return [*super().backward_reads, self._product]

    def forward(self, factors: Sequence[Any], values: Values) -> dict[int, jax.Array]:
        *arrays, product = self.forward_call(factors, values)
        numbers = map(self.statistics.number_of, self.statistics.requests.values())
        return {self._product: product} | {
            number: self._cropped(array, self.statistics.operands[number])
            for number, array in zip(numbers, arrays, strict=True)
        }

    def _run_backward(
        self, call: KernelCall, factors: Sequence[Any], values: Values
    ) -> list[jax.Array]:
        """Runs the epilogue behind an outer product of zeros, with the stored product added."""
        spec, inputs = call.spec, call.inputs(factors, values)
        sizes, number = spec.sizes([array.shape for array in inputs]), len(spec.operands)
        a, b = (tuple(label for label in side if label in spec.space) for side in (spec.a, spec.b))
        outer = replace(
            spec,
            a=a,
            b=b,
            program=spec.program.with_addends(number, self._dtype),
            operands=(*spec.operands, spec.space),
            # On an H200 this is 6% faster than the model's choice, at 16384 x 16384.
            config=InheritedConfig(schedule="pingpong", cluster=(1, 1)),
            donated=() if self._request in self.statistics.requests else (number,),
        )
        zeros = [jnp.zeros([sizes[label] for label in side], self._dtype) for side in (a, b)]
        return list(gemm(outer, *zeros, *inputs[2:], values[self._product]))
