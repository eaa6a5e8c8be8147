"""Gets a softmax's cotangent from the forward kernel itself, so that three products will do.

Outside its label's column, a row of the cotangent is `scale * exp(z - shift) + offset`, for any
shift. So the forward kernel stores those exponentials, in a dtype with float32's range, and the
backward pass only fills in the label's column, which it computes in float32. The scale moves out of
the backward products, which is exact while it is finite and no stored value is infinite or NaN.

The shift must be near the row's maximum, which is not known until the kernel ends.
It is guessed from a few columns. If any row's guess was too far off, the kernel runs once more.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_cutlass._base.dtypes import BFLOAT16, BOOL, FLOAT32, DType, holds_exactly
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.algebra import Column
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.reducers import MAXIMUM, SUM, SUM_EXP, Reducer
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Finish, Request, Statistics, Values
from jax_cutlass._epilogue.terms import Term, terms_of
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.gathering import gathered
from jax_cutlass._primitive.softmax.cotangent import Cotangent
from jax_cutlass._primitive.softmax.kernels import KernelCall, SoftmaxKernels
from jax_cutlass._primitive.softmax.label_column import with_label_column
from jax_cutlass._primitive.softmax.shifts import guessed_shift, with_fitting_shift


class StoredExponentials(SoftmaxKernels):
    """The kernels of a softmax whose forward pass stores its exponentials.

    The constructor raises UnfusableError if the cotangent is no multiple of those.
    """

    def __init__(
        self, bare: GemmSpec, statistics: Statistics, cotangent: int | None, dtype: DType
    ) -> None:
        super().__init__(bare, statistics, cotangent, dtype)
        if cotangent is None or not (dtype == BFLOAT16 or (dtype == FLOAT32 and bare.allows_tf32)):
            raise UnfusableError(f"exp cannot be stored for a cotangent in {dtype}")
        builder = statistics.builder
        self._normalizer, self._label, column, term, rest = _find_softmax(
            bare, statistics, cotangent, dtype
        )
        over, exponent = frozenset([self._label]), self._normalizer[0]
        self._rows = statistics.rows(over)
        self._maximum = statistics.maximum(exponent, over)
        self._shift = statistics.add_operand(self._rows, FLOAT32, is_late=False)
        if exponent == term.exponent:
            statistics.shifts[exponent, over] = self._shift

        def outside(number: int) -> int:
            mask = builder.apply("not", statistics.is_in(column)) if column else None
            return builder.masked(number, mask)

        # A scale of 0 would not hide a NaN in a closed row.
        stored = outside(builder.masked(statistics.shifted(term, self._shift), term.row_gate))
        self._matrix = statistics.request(builder.convert(stored, dtype), Result(bare.space))

        # SUM_EXP would take every exponential a second time. The label's own term is added apart,
        # which keeps a loss near 0 exact.
        largest = statistics.shift_for(self._maximum)
        powers = outside(builder.apply("exp_difference", exponent, self._shift))
        unshift = builder.apply("exp_difference", self._shift, largest)
        self._sum = builder.apply("mul", statistics.statistic(powers, SUM, over), unshift)
        if column:
            picked = statistics.value_in(builder.apply("exp_difference", exponent, largest), column)
            self._sum = builder.apply("add", self._sum, picked)
        self._sum = self._within_bounds(self._sum)

        scale = statistics.unshifting(
            term, self._shift, statistics.is_open(term.gate, over, exponent)
        )
        self._row_nodes = {"scale": builder.masked(scale, term.row_gate)}
        if rest:
            parts = (builder.masked(each.scale, each.row_gate) for each in rest)
            self._row_nodes["offset"] = functools.reduce(
                functools.partial(builder.apply, "add"), parts
            )
        if column:
            value = builder.convert(statistics.value_in(cotangent, column), FLOAT32)
            if rest:
                offset = builder.masked(self._row_nodes["offset"], statistics.exists(column))
                value = builder.apply("sub", value, offset)
            self._row_nodes |= {
                "value": value,
                "position": column.position,
                "largest": builder.apply("exp_difference", largest, self._shift),
            }
        # The labels of a sum of the cotangent itself, or how to finish any other.
        self._finishes: list[Labels | Finish] = []

    def _within_bounds(self, total: int) -> int:
        """Keeps a sum of exp(z - max) from 1 to the row's length, with its derivative as it is.

        As written, the maximum's term is exactly 1 and no term is more, so that a probability is at
        most 1. Programs rely on that, as in sqrt(1 - p). Taking our shift out again rounds them.
        """
        builder = self.statistics.builder
        least, most = (
            builder.constant(n, FLOAT32) for n in (1, self.statistics.sizes[self._label])
        )
        error = builder.apply("sub", builder.apply("clamp", least, total, most), total)
        error = builder.masked(error, builder.add("is_finite", (self._maximum,), BOOL))
        return builder.apply("add", total, builder.apply("stop_gradient", error))

    def add_sum(self, number: int, reducer: Reducer, labels: Labels) -> None:
        if self._label not in labels:
            self._finishes.append(
                self.statistics.reduction(
                    number, reducer, labels, is_in_bfloat16=self._dtype == BFLOAT16
                )
            )
        elif reducer is SUM and len(labels) < len(self.bare.space) and self._is_cotangent(number):
            self._finishes.append(labels)
        else:
            raise UnfusableError(f"reduce_{reducer} runs across rows, and not over the cotangent")

    def _is_cotangent(self, number: int) -> bool:
        def before_casts(number: int) -> int:
            node = self.statistics.builder.nodes[number]
            # Only a cast that keeps as many bits as the stored array may be left out.
            is_cast = node.operation == "convert_element_type"
            is_skipped = is_cast and holds_exactly(node.dtype, self._dtype)
            return before_casts(node.arguments[0]) if is_skipped else number

        return self._cotangent is not None and before_casts(number) == before_casts(self._cotangent)

    @property
    def _requests(self) -> dict[Request, int]:
        requests = self.statistics.requests
        return {request: node for request, node in requests.items() if request != self._normalizer}

    @functools.cached_property
    def forward_call(self) -> KernelCall:
        return self._call_for(list(self._requests), pads=self._label == self.bare.space[-1])

    @functools.cached_property
    def backward_call(self) -> None:
        return None

    @property
    def forward_reads(self) -> Sequence[int]:
        shift = self.statistics.number_of(self._shift)
        return [number for number in self.forward_call.reads if number != shift]

    @property
    def backward_reads(self) -> Sequence[int]:
        finishes = [each.node for each in self._finishes if isinstance(each, Finish)]
        return self.statistics.reads([self._matrix, *self._row_nodes.values(), *finishes])

    def forward(self, factors: Sequence[Any], values: Values) -> dict[int, jax.Array]:
        statistics = self.statistics
        number_of = statistics.number_of
        numbers = list(map(number_of, self._requests.values()))
        operands = {number: values[number] for number in self.forward_reads}
        b, factors = gathered(self.bare, *factors)
        call = replace(self.forward_call, spec=replace(self.forward_call.spec, b=b))

        def run(shift: jax.Array, inputs: Any) -> list[jax.Array]:
            factors, operands = inputs
            return call(factors, {**operands, number_of(self._shift): shift})

        program, reads = statistics.builder.finish([self._normalizer[0]]).compacted()
        exponents = replace(
            self.bare, b=b, program=program, operands=tuple(statistics.operands[i] for i in reads)
        )
        guess = guessed_shift(exponents, self._label, [*factors, *(values[i] for i in reads)])
        maximum = numbers.index(number_of(self._maximum))
        # Every attempt reads one padded copy.
        inputs = call.with_padding(factors), operands
        shift, *arrays = with_fitting_shift(run, maximum, guess, inputs)

        results = {number_of(self._shift): shift}
        for number, array in zip(numbers, arrays, strict=True):
            is_matrix = number == number_of(self._matrix)
            results[number] = (
                array if is_matrix else self._cropped(array, statistics.operands[number])
            )
        total = self._on_rows(self._sum, {**operands, **results})
        return results | {number_of(statistics.requests[self._normalizer]): total}

    def backward(
        self, factors: Sequence[Any], values: Values
    ) -> tuple[Cotangent | None, list[jax.Array]]:
        rows = {name: self._on_rows(node, values) for name, node in self._row_nodes.items()}
        matrix, offset = values[self.statistics.number_of(self._matrix)], rows.pop("offset", None)
        scale = rows["scale"]
        if "position" in rows:
            matrix, scale = with_label_column(self.bare.space.index(self._label), matrix, **rows)
        cotangent = Cotangent(self._padded(matrix.shape[-1]), matrix, self._label, scale, offset)
        return cotangent, [
            self.statistics.evaluate(each, values)
            if isinstance(each, Finish)
            else self._cropped(cotangent.column_sums(each, FLOAT32), each)
            for each in self._finishes
        ]

    def _on_rows(self, number: int, values: Values) -> jax.Array:
        return self.statistics.evaluate(Finish(number, self._rows, self._rows), values)


def _find_softmax(
    bare: GemmSpec, statistics: Statistics, cotangent: int, dtype: DType
) -> tuple[Request, int, Column | None, Term, list[Term]]:
    """Finds the softmax whose gradient the cotangent is.

    It returns that softmax's request for `SUM_EXP`, the label that its rows run along, the column
    of each row's target, and the cotangent elsewhere: an exponential term, and constant terms.
    """
    builder = statistics.builder
    for exponent, result in list(statistics.requests):
        over = [label for label in bare.space if label not in result.labels]
        if result.reducer is not SUM_EXP or len(over) != 1:
            continue
        (label,) = over
        # The scales must fit the factor that has the rows.
        other = bare.b if label in bare.a else bare.a
        if label in other or not set(result.labels) <= set(other):
            continue
        if builder.nodes[exponent].dtype != FLOAT32 or not isinstance(statistics.sizes[label], int):
            continue
        for column in [*statistics.columns(cotangent, label), None]:
            elsewhere = (
                statistics.assuming(cotangent, column, is_inside=False) if column else cotangent
            )
            terms = terms_of(statistics, elsewhere, over, is_in_bfloat16=dtype == BFLOAT16)
            rest = [term for term in terms if _is_constant(term, builder.constant_value)]
            match [term for term in terms if term not in rest]:
                case [term] if _fits_the_shift(statistics, term, exponent):
                    return (exponent, result), label, column, term, rest
    raise UnfusableError("exp gives the cotangent only up to more than a scale for each row")


def _fits_the_shift(statistics: Statistics, term: Term, exponent: int) -> bool:
    """Whether a shift near the maximum of the node `exponent` keeps all of a term that matters.

    A mask or a factor may remove that maximum from the term, and the rest would then vanish beside
    the shift. That is right only if the program itself subtracts the maximum.
    """
    builder = statistics.builder
    if term.exponent is None or term.base is not None:
        return False
    is_gated = exponent == statistics.without_closed(term.exponent, term.gate)
    if is_gated and builder.constant_value(term.factor) == 1:
        return True
    gate = term.gate if is_gated else None
    return (is_gated or exponent == term.exponent) and statistics.is_beyond(term, MAXIMUM, gate)


def _is_constant(term: Term, value_of: Callable[[int], Any]) -> bool:
    return term.is_plain and term.gate is None and value_of(term.factor) == 1
