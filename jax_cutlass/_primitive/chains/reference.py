"""The chain's definition in XLA's own operations, which other backends and GPUs run."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, DType
from jax_cutlass._base.labels import Labels, spread, unspread
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.operations import rounded_to
from jax_cutlass._epilogue.optimize import tested_nodes
from jax_cutlass._primitive.chains.core import abstract_results, chain_p
from jax_cutlass._primitive.chains.epilogues import finished
from jax_cutlass._primitive.chains.remainders import lost_in_rounding, widened
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum, Term
from jax_cutlass._primitive.core import in_own_dtypes
from jax_cutlass._primitive.sharding.assignment import under_auto_axes

Labelled = tuple[jax.Array, Labels]


def reference(*inputs: jax.Array, spec: ChainSpec, widens: bool = False) -> list[jax.Array]:
    """`widens` casts the factors to float32. The CPU needs that, and no value changes."""
    space, sizes = spec.space, spec.sizes(inputs)
    shape, columns = tuple(sizes[label] for label in space), space.index(spec.column)
    labelled = list(zip(inputs, spec.inputs, strict=True))
    multiply = functools.partial(_multiply, widens=widens)

    def first(a: int, b: int) -> jax.Array:
        # Every call of a chain multiplies in one order, and so gets the same bits.
        a, b = (a, b) if spec.row < spec.column else (b, a)
        labels = tuple(x for x in space if x in spec.inputs[a] or x in spec.inputs[b])
        return spread(multiply(labelled[a], labelled[b], labels), labels, space)

    products = [_total([first(a, b) for a, b in pairs]) for pairs in spec.products]
    read = spec.program.inputs("operand")
    operands = [spread(*own, space) if i in read else None for i, own in enumerate(labelled)]
    # XLA may compute a stored value once for each reader, and those may compare their copies.
    stored = [x.weight for own in spec.sums if spec.column in own.labels for x in own.terms]
    tested = tested_nodes(spec.program, [0] * spec.has_softmax + stored)
    lengths = dict(zip(space, shape, strict=True))
    values = evaluate(spec.program, lengths, products, operands, unmerged=tested)
    weights = [jnp.broadcast_to(value.astype(FLOAT32), shape) for value in values]

    statistics = []
    if spec.has_softmax:
        maxima = lax.stop_gradient(weights[0].max(columns, keepdims=True, initial=-jnp.inf))
        exponentials = jnp.exp(weights[0] - finite_shift(maxima))
        statistics = [maxima.squeeze(columns), exponentials.sum(columns)]
        weights = [exponentials * weight for weight in weights]

    def second(term: Term, labels: Labels) -> jax.Array:
        weight = weights[term.weight]
        if term.factor is None:
            summed = [axis for axis, label in enumerate(space) if label not in labels]
            return unspread(weight.sum(summed, keepdims=True), space, labels)
        factor = labelled[term.factor]
        pieces = [weight]
        if term.is_split:
            pieces = [rounded_to(weight, BFLOAT16), lost_in_rounding(weight, BFLOAT16)]
        return _total(
            [multiply((x.astype(factor[0].dtype), space), factor, labels) for x in pieces]
        )

    def remainder(own: Sum, total: jax.Array, dtype: DType) -> jax.Array:
        lost, term = lost_in_rounding(total, dtype), own.terms[0]
        if term.factor is not None and spec.is_rounded_softmax(own):
            # The rounded weights do not quite sum to 1.
            rounded = widened(weights[term.weight].astype(inputs[term.factor].dtype))
            excess = (weights[term.weight] - rounded).sum(columns)
            share = normalised(excess, statistics[1] - excess, empty_is_zero=True)
            lost += total * spread(share, spec.row_labels, own.labels)
        return lax.stop_gradient(lost)

    results: list[jax.Array] = []
    for own in spec.sums:
        total = _total([second(term, own.labels) for term in own.terms])
        if spec.has_softmax:
            totals = spread(statistics[1], spec.row_labels, own.labels)
            total = normalised(total, totals, own.empty_is_zero)
        total = remainder(own, total, results[-1].dtype) if own.is_remainder else total
        results.append(finished(spec, own, total, inputs))
    return [*results, *statistics]


def finite_shift(maxima: jax.Array) -> jax.Array:
    """What a row's exponentials are measured from. They are 0 if its scores are all -inf."""
    return jnp.where(maxima == -jnp.inf, 0, maxima)


def normalised(sums: jax.Array, totals: jax.Array, empty_is_zero: bool) -> jax.Array:
    return sums / (jnp.where(totals == 0, 1, totals) if empty_is_zero else totals)


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _multiply(a: Labelled, b: Labelled, labels: Labels, *, widens: bool) -> jax.Array:
    left, right = (widened(array) if widens else array for array, _ in (a, b))
    precision = lax.Precision.DEFAULT
    arguments: list[Any] = [left, list(a[1]), right, list(b[1]), list(labels)]
    return jnp.einsum(*arguments, precision=precision, preferred_element_type=FLOAT32)


def in_xla(*inputs: jax.Array, spec: ChainSpec, widens: bool | None = None) -> Sequence[jax.Array]:
    """The definition, in which XLA follows any Explicit axes."""
    widens = jax.default_backend() == "cpu" if widens is None else widens
    shardings = [aval.sharding for aval in abstract_results(*map(jax.typeof, inputs), spec=spec)]
    return under_auto_axes(
        functools.partial(reference, spec=spec, widens=widens), inputs, shardings
    )


chain_p.spelled_out = in_own_dtypes(in_xla)
