"""The derivative of a call that ends in `SUM_EXP`, in both directions."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cutlass._base.dtypes import accumulator_for, computed_as, product_dtype
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.differentiate import Differentiator
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.extremes import Extreme
from jax_cutlass._epilogue.program import Builder, Program, keep
from jax_cutlass._epilogue.reducers import (
    LEAST_EXPONENT,
    MAXIMUM,
    SUM,
    SUM_EXP,
    SUM_MOMENT,
    shift_for,
)
from jax_cutlass._epilogue.statistics import Finish, Statistics, Values
from jax_cutlass._kernels.device import H100
from jax_cutlass._kernels.profiles.profile import SoftmaxCosts
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.assignment import space_sharding
from jax_cutlass._primitive.softmax.cotangent import Cotangent
from jax_cutlass._primitive.softmax.exponentials import StoredExponentials
from jax_cutlass._primitive.softmax.kernels import SoftmaxKernels
from jax_cutlass._primitive.softmax.stored_product import StoredProduct
from jax_cutlass._runtime.devices import target_device

# ("product", 0), or "operand" and its number.
Source = tuple[str, int]


def softmax_costs() -> SoftmaxCosts:
    """Returns the constants of the GPU that the program is for, or else an H100's."""
    return (target_device() or H100).profile.softmax


class Derivative:
    """Differentiates a call that ends in a softmax with respect to the inputs `perturbed`.

    It raises UnfusableError for a call of any other kind.
    """

    def __init__(self, spec: GemmSpec, avals: Sequence[Any], perturbed: Sequence[Source]) -> None:
        is_dense = not (spec.ragged or any(spec.scalings))
        if not is_dense or spec.products > 1 or spec.space != spec.product_labels:
            raise UnfusableError("cutlass_gemm has groups, scales or more than one plain product")
        self._spec, self._perturbed = spec, perturbed
        # More operands follow those of the call: the reducers' shifts, and then the linear inputs.
        self._shifted = [
            i for i, result in enumerate(spec.results) if result.reducer and result.reducer.shifts
        ]
        self._operands = [*spec.operands, *(spec.results[index].labels for index in self._shifted)]
        self._differentiator = differentiator = Differentiator(self._elements())
        partials = [differentiator.partials(*source) for source in perturbed]
        self._slopes = list(zip(*partials, strict=True))
        # The results that have a tangent.
        self.live = [index for index, slopes in enumerate(self._slopes) if any(slopes)]
        others = {spec.results[index].reducer for index in self.live if index not in self._shifted}
        if set(self.live).isdisjoint(self._shifted) or not others <= {SUM, None}:
            raise UnfusableError(
                "cutlass_gemm has no softmax with a tangent, or a maximum with one"
            )

        dtypes = (avals[0].dtype, avals[1].dtype)
        self._dtype = spec.rounded_dtype(dtypes)
        self.bare = spec.bare(dtypes, [accumulator_for(*dtypes)])
        if self._dtype != product_dtype(*dtypes):
            self.bare = self.bare.in_float32()
        sizes = spec.sizes([aval.shape for aval in avals])
        work = math.prod(sizes.values())
        if isinstance(work, int) and work >= softmax_costs().least_work_to_store:
            for method in (StoredExponentials, StoredProduct):
                with contextlib.suppress(UnfusableError):
                    self._plan(method, avals)
                    return
        self._plan(SoftmaxKernels, avals)

    def _elements(self) -> Program:
        """The call's program, with each `weighted` node as the term that it adds."""
        builder = Builder()
        outputs = builder.inline(self._spec.program, keep)
        for index in self._shifted:
            if (node := builder.nodes[outputs[index]]).operation == "weighted":
                value, weight = node.arguments
                difference = builder.apply("sub", value, self._shift(builder, index))
                outputs[index] = builder.apply("mul", weight, difference)
        return builder.finish(outputs)

    def _shift(self, builder: Builder, index: int) -> int:
        number = len(self._spec.operands) + self._shifted.index(index)
        return builder.add("operand", (), self._spec.output_dtypes[index], number)

    def _plan(self, method: type[SoftmaxKernels], avals: Sequence[Any]) -> None:
        spec, differentiator = self._spec, self._differentiator
        builder, first = differentiator.builder, len(self._operands)
        gradients = []
        for place in range(len(self._perturbed)):
            dtypes = (spec.result_dtypes[index] for index in self.live)
            cotangents = [
                builder.add("operand", (), dtype, first + i) for i, dtype in enumerate(dtypes)
            ]
            terms = [
                self._term(index, place, cotangent)
                for index, cotangent in zip(self.live, cotangents, strict=True)
            ]
            gradients.append(self._sum(terms))
        operands = [*self._operands, *(spec.results[index].labels for index in self.live)]
        sizes = spec.sizes([aval.shape for aval in avals])
        statistics = Statistics(
            builder.finish([*builder.inline(spec.program, keep), *gradients]),
            {label: sizes[label] for label in spec.space},
            operands,
            range(len(spec.operands), len(operands)),
            space_sharding(spec, avals),
        )
        nodes, count = statistics.outputs, len(spec.results)
        self._results = list(map(statistics.request, nodes[:count], spec.results))
        self._maxima = []
        for number, index in enumerate(self._shifted, len(spec.operands)):
            node, over = (
                statistics.builder.nodes[nodes[index]],
                set(spec.space) - set(spec.results[index].labels),
            )
            value = node.arguments[0] if node.operation == "weighted" else nodes[index]
            self._maxima.append(statistics.maximum(value, over))
            statistics.extremes[number] = Extreme(value, MAXIMUM)
        by_source = dict(zip(self._perturbed, nodes[count:], strict=True))
        self.kernels = method(
            self.bare, statistics, by_source.pop(("product", 0), None), self._dtype
        )
        for (_, number), gradient in by_source.items():
            self.kernels.add_sum(gradient, SUM, spec.operands[number])

    def _term(self, index: int, place: int, number: int) -> int | None:
        """The slope of one result's elements in one perturbed input, times a node."""
        if (slope := self._slopes[index][place]) is None:
            return None
        wide = max(
            computed_as(self._spec.output_dtypes[index]), computed_as(self._dtype), key=_size
        )
        if self._spec.results[index].reducer in (SUM_EXP, SUM_MOMENT):
            builder, outer = self._differentiator.builder, self._reducer_slope(index)
            number = builder.apply(
                "mul", builder.convert(number, builder.nodes[outer].dtype), outer
            )
        return self._differentiator.times(slope, number, wide)

    def _reducer_slope(self, index: int) -> int:
        """The derivative of exp(d) or of exp(d) * d, where d is an element less its shift."""
        builder, element = self._differentiator.builder, self._differentiator.outputs[index]
        shift, dtype = self._shift(builder, index), builder.nodes[element].dtype
        power = builder.apply("exp_difference", element, shift)
        if self._spec.results[index].reducer is SUM_EXP:
            return power
        difference = builder.apply("sub", element, shift)
        bounded = builder.apply("max", difference, builder.constant(LEAST_EXPONENT, dtype))
        factor = builder.apply("add", bounded, builder.constant(1, dtype))
        return builder.apply("mul", power, factor)

    def _sum(self, terms: Sequence[int | None]) -> int:
        builder = self._differentiator.builder
        present = [term for term in terms if term is not None]
        dtypes = [computed_as(self._dtype), *(builder.nodes[term].dtype for term in present)]
        wide = max(dtypes, key=_size)
        widened = [builder.convert(term, wide) for term in present] or [builder.constant(0, wide)]
        return functools.reduce(functools.partial(builder.apply, "add"), widened)

    def forward(self, inputs: Sequence[Any]) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        """Returns the call's results, and what to save for `tangents` and `backward`."""
        number_of, kernels = self.kernels.statistics.number_of, self.kernels
        values = dict(enumerate(inputs[2:]))
        values |= kernels.forward(inputs[:2], values)
        statistics = kernels.statistics
        for number, maximum in enumerate(self._maxima, len(self._spec.operands)):
            finish = Finish(
                maximum, statistics.operands[number_of(maximum)], self._operands[number]
            )
            values[number] = shift_for(statistics.evaluate(finish, values))
        needed = {*range(len(self._operands)), *kernels.backward_reads}
        saved = {number: array for number, array in values.items() if number in needed}
        return [values[number_of(node)] for node in self._results], saved

    def tangents(self, factors: Sequence[Any], saved: Values, dots: Sequence[Any]) -> list[Any]:
        """Returns the tangents of the live results, given those of the perturbed inputs."""
        spec, builder, first = self._spec, self._differentiator.builder, len(self._operands)
        nodes = [builder.add("operand", (), dot.dtype, first + i) for i, dot in enumerate(dots)]
        outputs, results = [], []
        for index in self.live:
            total = self._sum([self._term(index, place, node) for place, node in enumerate(nodes)])
            outputs.append(builder.convert(total, spec.output_dtypes[index]))
            results.append(
                replace(spec.results[index], reducer=spec.results[index].reducer and SUM)
            )
        labels: list[Labels] = [
            spec.space if kind == "product" else spec.operands[i] for kind, i in self._perturbed
        ]
        linear = replace(
            spec,
            program=builder.finish(outputs),
            results=tuple(results),
            operands=(*self._operands, *labels),
        )
        return list(gemm(linear, *factors, *(saved[number] for number in range(first)), *dots))

    def backward(
        self, factors: Sequence[Any], saved: Values, cotangents: Sequence[Any]
    ) -> tuple[Cotangent | None, list[jax.Array]]:
        """Returns the cotangents of the product and the perturbed operands, given the results'."""
        values = {**saved, **dict(enumerate(cotangents, len(self._operands)))}
        return self.kernels.backward(factors, values)


def _size(dtype: Any) -> int:
    return int(dtype.itemsize)
