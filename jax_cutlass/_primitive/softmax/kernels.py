"""Gets a product's statistics from a forward kernel, and its cotangent by recomputation.

The backward kernel multiplies again, with the finished statistics as operands. That suits any
cotangent, at the price of a fourth product. `exponentials.py` and `stored_product.py` derive the
methods that need only three.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_cutlass._base.dtypes import BOOL, FLOAT32, INT32, DType, computed_as
from jax_cutlass._base.integers import round_up
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.optimize import is_moderate
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._epilogue.reducers import Reducer
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Request, Statistics, Values
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.softmax.cotangent import Cotangent, cropped, padded

# TMA needs rows of whole 16-byte vectors, which hold this many 16-bit elements.
_VECTOR = 8
# Rows are read fastest as whole 128-byte lines of L2.
_LINE = 64
# Beyond this length, padding a row to whole lines adds less than 1/64 to the products.
_LONG_ROW = _LINE * 64


def stored_width(size: Any) -> Any:
    """How many columns a cotangent is stored with, so that no product needs a padded copy."""
    if not isinstance(size, int) or size % _VECTOR == 0:
        return size
    return round_up(size, _LINE if size > _LONG_ROW else _VECTOR)


def with_repeatable_exponents(program: Program) -> Program:
    """Makes exponents cheap, and such that a backward kernel cannot round them differently."""

    def rewrite(builder: Builder, node: Node) -> int | None:
        if node.dtype != FLOAT32 or node.detail is not None:
            return None
        divisor = builder.constant_value(node.arguments[1]) if node.operation == "div" else None
        if divisor is not None and is_moderate(float(divisor)):
            # XLA does the same. It is off by one rounding, since the reciprocal is a normal number.
            return builder.apply("mul", node.arguments[0], builder.constant(1 / divisor, FLOAT32))
        if (
            node.operation == "exp"
            and (power := builder.nodes[node.arguments[0]]).operation == "sub"
        ):
            return builder.apply("exp_difference", *power.arguments)
        return None

    return program.rewritten(rewrite)


@dataclass(frozen=True)
class KernelCall:
    """One kernel that computes the product, with an epilogue of the forward or backward pass."""

    spec: GemmSpec
    # The numbers of the operands that it reads.
    reads: Sequence[int]
    # How many columns the kernel computes.
    width: Any

    def inputs(self, factors: Sequence[Any], values: Values) -> list[jax.Array]:
        """Returns the kernel's inputs, which are padded unless a factor is quantised."""
        arrays = [*factors, *(values[number] for number in self.reads)]
        return arrays if any(self.spec.scalings) else self.with_padding(arrays)

    def with_padding(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """Pads the kernel's first inputs to its width."""
        pad = functools.partial(padded, label=self.spec.space[-1], size=self.width)
        return list(map(pad, arrays, self.spec.inputs))

    def __call__(self, factors: Sequence[Any], values: Values) -> list[jax.Array]:
        """Runs the kernel, and returns its results with any padding."""
        return list(gemm(self.spec, *self.inputs(factors, values)))


class SoftmaxKernels:
    """The kernels of a softmax's forward and backward passes.

    Call `add_sum` before anything else. The methods raise UnfusableError.
    """

    def __init__(
        self, bare: GemmSpec, statistics: Statistics, cotangent: int | None, dtype: DType
    ) -> None:
        """`cotangent` is a node, to be stored in `dtype`."""
        self.bare, self.statistics = bare, statistics
        self._cotangent, self._dtype = cotangent, dtype
        self._sums: list[Request] = []

    def add_sum(self, number: int, reducer: Reducer, labels: Labels) -> None:
        """Has `backward` also reduce a late node down to these labels."""
        is_whole = len(labels) == len(self.bare.space)
        self._sums.append((number, Result(labels, None if is_whole else reducer)))

    @functools.cached_property
    def forward_call(self) -> KernelCall:
        return self._call_for(list(self.statistics.requests), pads=False)

    @functools.cached_property
    def backward_call(self) -> KernelCall | None:
        requests = list(self._sums)
        if self._cotangent is not None:
            rounded = self.statistics.builder.convert(self._cotangent, self._dtype)
            requests.append((rounded, Result(self.bare.space)))
        return self._call_for(requests, pads=self._cotangent is not None) if requests else None

    @property
    def calls(self) -> list[KernelCall]:
        return list(filter(None, [self.forward_call, self.backward_call]))

    @property
    def forward_reads(self) -> Sequence[int]:
        return self.forward_call.reads

    @property
    def backward_reads(self) -> Sequence[int]:
        return self.backward_call.reads if self.backward_call else ()

    def forward(self, factors: Sequence[Any], values: Values) -> dict[int, jax.Array]:
        """Runs the forward kernel, and returns the statistics by their operands' numbers."""
        numbers = map(self.statistics.number_of, self.statistics.requests.values())
        return dict(zip(numbers, self.forward_call(factors, values), strict=True))

    def backward(
        self, factors: Sequence[Any], values: Values
    ) -> tuple[Cotangent | None, list[jax.Array]]:
        """Returns the product's cotangent, and what `add_sum` asked for."""
        arrays = (
            self._run_backward(self.backward_call, factors, values) if self.backward_call else []
        )
        sums = [
            self._cropped(array, result.labels)
            for array, (_, result) in zip(arrays, self._sums, strict=False)
        ]
        if self._cotangent is None:
            return None, sums
        return Cotangent(self._padded(arrays[-1].shape[-1]), arrays[-1]), sums

    def _run_backward(
        self, call: KernelCall, factors: Sequence[Any], values: Values
    ) -> list[jax.Array]:
        return call(factors, values)

    def _padded(self, width: Any) -> GemmSpec:
        """The bare product, with this many columns."""
        last = self.bare.space[-1]
        size = self.statistics.sizes[last]
        return self.bare if width == size else replace(self.bare, unpadded=((last, size),))

    def _cropped(self, array: jax.Array, labels: Labels) -> jax.Array:
        return cropped(array, [self.statistics.sizes[label] for label in labels])

    def _call_for(self, requests: Sequence[Request], *, pads: bool) -> KernelCall:
        statistics, builder = self.statistics, self.statistics.builder
        last = self.bare.space[-1]
        size = statistics.sizes[last]
        width = stored_width(size) if pads and self._may_pad() else size
        nodes = [node for node, _ in requests]
        if width != size:
            edge = (builder.add("index", (), INT32, last), builder.constant(size, INT32))
            is_inside = builder.add("lt", edge, BOOL)
            nodes = [
                _masked(builder, node, is_inside, _nothing(builder.nodes[node].dtype, result))
                for node, result in requests
            ]
        program, reads = builder.finish(nodes).compacted()
        spec = replace(
            self._padded(width),
            program=program,
            results=tuple(result for _, result in requests),
            operands=tuple(statistics.operands[number] for number in reads),
        )
        return KernelCall(spec, reads, width)

    def _may_pad(self) -> bool:
        sharding, last = self.statistics.sharding, self.bare.space[-1]
        # A function with its own derivative keeps the shapes that it was traced with.
        is_custom = any(node.operation == "custom" for node in self.statistics.builder.nodes)
        is_batch = last in self.bare.a and last in self.bare.b
        return not (is_custom or is_batch or (sharding and sharding.spec[-1]))


def _masked(builder: Builder, number: int, mask: int, otherwise: Any) -> int:
    """Masks a node before any cast, and as part of any like mask, which costs less than after."""
    node = builder.nodes[number]
    if node.operation == "weighted":
        value, weight = node.arguments
        masked = (_masked(builder, value, mask, otherwise), _masked(builder, weight, mask, 0))
        return builder.apply("weighted", *masked)
    if node.operation == "stop_gradient" or (
        node.operation == "convert_element_type" and otherwise == 0
    ):
        return builder.add(
            node.operation, [_masked(builder, node.arguments[0], mask, otherwise)], node.dtype
        )
    match node.operation, node.arguments:
        case "select_n", (which, other, value) if builder.constant_value(other) == otherwise:
            if builder.nodes[which].dtype == BOOL:
                return builder.masked(value, builder.apply("and", which, mask), otherwise)
    return builder.masked(number, mask, otherwise)


def _nothing(dtype: DType, result: Result) -> Any:
    """What a column of padding holds."""
    return result.reducer.identity(computed_as(dtype)) if result.reducer else 0
