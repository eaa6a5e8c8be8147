"""Writes a head's plan as JAX functions, each in the place of one of its equations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, trace_beside
from jax_cutlass._base.labels import Labels, drop_unit_axes, labels_of, unspread
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.statistics import Finish, Values
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.heads import Gradient
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.pricing.heads import HeadOffer
from jax_cutlass._primitive.dots import Input, as_value_of
from jax_cutlass._primitive.sharding.assignment import axes_by_label, spec_for, under_auto_axes
from jax_cutlass._primitive.softmax.cotangent import Cotangent

# From A, B and the operands' arrays to some of the jaxpr's values, and a pytree of new ones.
Step = Callable[[Sequence[jax.Array], Values], tuple[Sequence[jax.Array], Any]]


def replacements_for(flow: Dataflow, offer: HeadOffer) -> list[Replacement]:
    """The first is that of the head's own product."""
    writer, plan = _Writer(offer), offer.plan
    writer.forward()
    for reduction, finish in plan.finishes.items():
        writer.finish(reduction, finish)
    if gradients := plan.source.head.gradients:
        cotangent = writer.backward(flow.definitions[gradients[0].cotangent])
        for gradient in gradients:
            writer.gradient(gradient, cotangent)
    return writer.replacements


class _Writer:
    def __init__(self, offer: HeadOffer) -> None:
        self._plan, self._factors = offer.plan, offer.factors
        self._head, self._visits = offer.plan.source.head, offer.plan.visits
        self._operands = offer.plan.source.operands
        self._constrained = offer.plan.source.constraints.apply
        self._product = aval_of(self._head.product)
        # The variables of the operands that our own kernels write.
        self._written: dict[int, Var] = {}
        self.replacements: list[Replacement] = []

    def forward(self) -> None:
        head, stored = self._head, self._plan.product

        def step(factors: Sequence[jax.Array], values: Values) -> Any:
            results = self._each_constrained(self._visits.forward(factors, values))
            kept = [] if stored is None else [results[stored]]
            return [as_value_of(head.product, z, head.axes[head.product]) for z in kept], results

        outputs = [] if stored is None else [head.product]
        anchor = head.site.equations[0]
        self._written = self._add(anchor, step, self._visits.forward_reads, outputs)

    def finish(self, reduction: Reduction, finish: Finish) -> None:
        statistics = self._visits.statistics

        def step(_: Sequence[jax.Array], values: Values) -> Any:
            return [self._result(reduction, statistics.evaluate(finish, values))], None

        reads = statistics.reads([finish.node])
        self._add(reduction.eqn, step, reads, [reduction.result], reads_factors=False)

    def backward(self, anchor: JaxprEqn) -> Cotangent:
        """Returns a cotangent that holds variables."""

        def step(factors: Sequence[jax.Array], values: Values) -> Any:
            cotangent, sums = self._visits.backward(factors, values)
            if cotangent is not None:
                matrix = self._constrained(cotangent.matrix, cotangent.bare.space)
                cotangent = replace(cotangent, matrix=matrix)
            return list(map(self._result, self._plan.sums, sums)), cotangent

        outputs = [reduction.result for reduction in self._plan.sums]
        return self._add(anchor, step, self._visits.backward_reads, outputs)

    def gradient(self, gradient: Gradient, cotangent: Cotangent) -> None:
        (var,), other = gradient.site.outputs, self._factors[1 - gradient.side]
        labels, aval = self._visits.bare.inputs[gradient.side], aval_of(var)
        labels = tuple(label for label in labels_of(gradient.axes) if label not in labels) + labels
        sharding = spec_for(labels, axes_by_label(gradient.axes, aval.sharding.spec))
        shape = [self._head.frames.sizes[label] for label in labels]
        wanted = aval.update(shape=shape, sharding=aval.sharding.update(spec=sharding))
        parts, structure = jax.tree.flatten(cotangent)

        def function(array: jax.Array, *parts: jax.Array) -> list[jax.Array]:
            factor = self._factor(array, other)
            whole: Cotangent = jax.tree.unflatten(structure, parts)
            result = whole.factor_gradient(gradient.side, factor, wanted, labels=labels)
            result = self._constrained(result, labels)
            return [
                as_value_of(var, unspread(result, labels, labels_of(gradient.axes)), gradient.axes)
            ]

        anchor = gradient.site.equations[0]
        self.replacements.append(Replacement(anchor, function, [other.atom, *parts], [var]))

    def _add(
        self,
        anchor: JaxprEqn,
        step: Step,
        reads: Sequence[int],
        outputs: Sequence[Var],
        *,
        reads_factors: bool = True,
    ) -> Any:
        """Returns the step's pytree of new values, with a variable for each."""
        factors = self._factors if reads_factors else ()
        atoms: dict[int, Atom | None] = {
            number: self._written.get(number) or self._operands[number].atom for number in reads
        }
        numbers = [number for number, atom in atoms.items() if atom is not None]
        structures = []

        def function(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(numbers, arrays[len(factors) :], strict=True))
            values = {number: self._value(number, given) for number in reads}
            own = list(map(self._factor, arrays, factors))
            results, new = step(own, self._each_constrained(values))
            leaves, structure = jax.tree.flatten(new)
            structures.append(structure)
            return [*results, *leaves]

        inputs = [factor.atom for factor in factors] + [a for a in atoms.values() if a is not None]
        avals = trace_beside(anchor, function, inputs).out_avals
        new = [Var(aval) for aval in avals[len(outputs) :]]
        self.replacements.append(Replacement(anchor, function, inputs, [*outputs, *new]))
        return jax.tree.unflatten(structures[0], new)

    def _factor(self, array: jax.Array, factor: Input) -> jax.Array:
        array = drop_unit_axes(lax.convert_element_type(array, factor.dtype), factor.axes)
        return self._constrained(array, labels_of(factor.axes))

    def _each_constrained(self, values: Values) -> dict[int, jax.Array]:
        labels = self._visits.statistics.operands
        return {number: self._constrained(own, labels[number]) for number, own in values.items()}

    def _value(self, number: int, given: Values) -> jax.Array:
        if number >= len(self._operands):
            return given[number]
        operand, frames = self._operands[number], self._head.frames
        arrays = [given[number]] if number in given else []
        function = functools.partial(operand.value, frames)
        if not frames.steps_to(labels_of(operand.axes)):
            return function(*arrays)
        sharding = self._sharding(self._visits.statistics.operands[number])
        return under_auto_axes(function, arrays, sharding, sharding.mesh)

    def _sharding(self, labels: Labels) -> Any:
        sharding = self._product.sharding
        axes = axes_by_label(self._head.axes[self._head.product], sharding.spec)
        return sharding.update(spec=spec_for(labels, axes))

    def _result(self, reduction: Reduction, array: jax.Array) -> jax.Array:
        """From the product's labels to the reduction's own value."""
        frames, axes = self._head.frames, reduction.result_axes
        if frames.steps_to(labels := labels_of(axes)):
            own = aval_of(reduction.result).sharding
            sharding = own.update(spec=spec_for(labels, axes_by_label(axes, own.spec)))
            function = functools.partial(frames.from_product, labels=labels)
            array = under_auto_axes(function, [array], sharding)
        return as_value_of(reduction.result, array, axes)
