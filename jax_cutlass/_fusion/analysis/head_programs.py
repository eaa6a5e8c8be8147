"""Translates a head into one scalar program, in the product's own labels."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import BOOL, FLOAT32, HALVES, INT32, accumulator_for
from jax_cutlass._base.jaxprs import Atom, aval_of, dependent_on
from jax_cutlass._base.labels import Axes, drop_unit_axes, labels_of
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.errors import MAX_OPERATIONS, UnfusableError
from jax_cutlass._epilogue.extremes import Extreme, extreme_of
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.optimize import is_moderate
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._epilogue.reducers import MAXIMUM, SUM, reducer_for
from jax_cutlass._epilogue.scalarize import ElementMap, Scalarizer
from jax_cutlass._epilogue.statistics import Statistics
from jax_cutlass._fusion.analysis.constraints import Constraints, constraints_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.frames import CHANGES, Frames, Step
from jax_cutlass._fusion.analysis.heads import Head, reduction_of
from jax_cutlass._fusion.analysis.rounding import add_as_written, add_unrounded, rounds_as_written


@dataclass(frozen=True)
class Operand:
    """An array that a head reads. Without an atom, it counts along its one axis."""

    atom: Atom | None
    axes: Axes

    def value(self, frames: Frames, *array: Any) -> jax.Array:
        """With the product's labels, given the atom's value."""
        labels = labels_of(self.axes)
        own = (
            drop_unit_axes(array[0], self.axes)
            if array
            else lax.iota(INT32, frames.sizes[labels[0]])
        )
        return frames.to_product(own, labels)


@dataclass(frozen=True)
class HeadProgram:
    """Its outputs are the product, what each reduction reduces, and each gradient's cotangent."""

    head: Head
    program: Program
    operands: Sequence[Operand]
    # The values that depend on one of the head's reductions.
    late: set[Var]
    # The values that a gradient can reach.
    differentiable: set[Var]
    # The head's own, and then sums of values such as a pick's gradient, which need no product.
    reductions: Sequence[Reduction]
    constraints: Constraints
    # The operands that are maxima or minima. Each one's `elements` is a position among the outputs.
    extremes: Mapping[int, Extreme]

    def statistics(self) -> Statistics:
        head = self.head
        statistics = Statistics.of_product(
            self.program,
            aval_of(head.product),
            head.axes[head.product],
            [head.frames.own_labels(labels_of(operand.axes)) for operand in self.operands],
            [
                i
                for i, own in enumerate(self.operands)
                if isinstance(own.atom, Var) and own.atom in self.late
            ],
        )
        for number, own in self.extremes.items():
            statistics.extremes[number] = replace(own, elements=statistics.outputs[own.elements])
        return statistics


def head_program(flow: Dataflow, head: Head) -> HeadProgram:
    """Raises UnfusableError."""
    late = dependent_on([each.result for each in head.reductions], flow.equations)
    if not late.isdisjoint(head.escaping) or any(g.cotangent not in late for g in head.gradients):
        raise UnfusableError
    reader = _Reader(flow, head)
    reduced = list(map(reader.elements, head.reductions))
    cotangents = [reader.node(each.cotangent, head.axes[each.cotangent]) for each in head.gradients]
    others = reader.other_sums()
    reduced += map(reader.elements, others)
    program = reader.finish(
        [reader.node(head.product, head.axes[head.product]), *reduced, *cotangents]
    )
    if len(program.nodes) > MAX_OPERATIONS:
        raise UnfusableError

    # Positions must have JAX's ties, and the program reads the result of a 16-bit reduction.
    is_shared = (
        bool(head.escaping)
        or head.has_positions
        or any(aval_of(r.source).dtype in HALVES and r.source not in late for r in head.reductions)
    )
    as_written = rounds_as_written(
        flow, reader.computed, is_shared=is_shared, may_be_repeated=not head.gradients
    )
    maxima = {
        frozenset(head.frames.own_labels(tuple(r.reduced_labels)))
        for r in head.reductions
        if r.reducer is MAXIMUM
    }
    has_two_axes = head.has_exponential and len(maxima) > 1
    builder, dtypes = Builder(), head.site.spec.factor_dtypes(head.site.inputs)
    product = builder.add("product", (), accumulator_for(*dtypes), 0)
    rounded = builder.convert(product, aval_of(head.product).dtype)
    if as_written or aval_of(head.product).dtype not in set(dtypes) & set(HALVES):
        outputs = add_as_written(builder, program, [rounded])
    else:
        # The backward pass of a softmax along both axes reads a rounded copy.
        outputs = add_unrounded(builder, program, [rounded if has_two_axes else product], ())
    return HeadProgram(
        head,
        builder.finish(outputs).rewritten(_for_both_visits),
        reader.operands,
        late,
        flow.differentiable,
        head.reductions + others,
        constraints_of(head, reader.large_equations()),
        {
            number: extreme
            for number, operand in enumerate(reader.operands)
            if (extreme := _as_extreme(flow, head, late, operand))
        },
    )


def _as_extreme(flow: Dataflow, head: Head, late: set[Var], operand: Operand) -> Extreme | None:
    """Follows an operand back through the arithmetic on rows, to one of the head's reductions."""
    if not isinstance(operand.atom, Var) or operand.atom not in late:
        return None
    places = {each.result: place for place, each in enumerate(head.reductions)}
    leaves: dict[int, Extreme] = {}
    numbers = itertools.count()

    def leaf(atom: Atom, axes: Axes) -> int:
        number = next(numbers)
        if isinstance(atom, Var) and atom in places:
            reduction = head.reductions[places[atom]]
            if reduction.reducer.selects and labels_of(axes) == labels_of(reduction.result_axes):
                leaves[number] = Extreme(1 + places[atom], reduction.reducer)
        return scalarizer.builder.add("operand", (), aval_of(atom).dtype, number)

    scalarizer = Scalarizer(
        lambda var: flow.element_maps.get(var) if var in late and var not in places else None, leaf
    )
    return extreme_of(scalarizer.builder, scalarizer.node(operand.atom, operand.axes), leaves)


def _for_both_visits(builder: Builder, node: Node) -> int | None:
    """Makes exponents cheap, and such that a second kernel cannot round them differently."""
    if node.dtype != FLOAT32 or node.detail is not None:
        return None
    divisor = builder.constant_value(node.arguments[1]) if node.operation == "div" else None
    if divisor is not None and is_moderate(float(divisor)):
        # XLA does the same. It is off by one rounding, since the reciprocal is a normal number.
        return builder.apply("mul", node.arguments[0], builder.constant(1 / divisor, FLOAT32))
    if node.operation == "exp" and (power := builder.nodes[node.arguments[0]]).operation == "sub":
        return builder.apply("exp_difference", *power.arguments)
    return None


class _Reader:
    def __init__(self, flow: Dataflow, head: Head) -> None:
        self._flow, self._head, self._frames = flow, head, head.frames
        self._scalarizer = Scalarizer(self._cheap_map, self._leaf)
        self._builder, self.node = self._scalarizer.builder, self._scalarizer.node
        self.operands: list[Operand] = []
        self.computed: set[Var] = {head.product}
        # The labels of the large values that it computes, and that are not the head's.
        self._others: dict[Var, Axes] = {}

    def elements(self, reduction: Reduction) -> int:
        """The node that a reduction reduces, with its identity outside any slice."""
        builder, reducer = self._builder, reduction.reducer
        wanted = reduction.wanted(self._flow.differentiable)
        number = self.node(reduction.source, reduction.source_axes)
        number = builder.convert(number, wanted.dtype)
        for step in self._frames.steps_to(reduction.reduced_labels):
            number = builder.masked(number, self._is_inside(step), reducer.identity(wanted.dtype))
        return number if wanted.is_differentiable else builder.apply("stop_gradient", number)

    def other_sums(self) -> list[Reduction]:
        return [
            reduction_of(self._frames, eqn, axes)
            for var, axes in list(self._others.items())
            if set(self._frames.own_labels(labels_of(axes))) == set(self._head.site.spec.space)
            for eqn in self._flow.users[var]
            if reducer_for(eqn) is SUM and eqn.outvars[0] not in self._flow.element_maps
        ]

    def large_equations(self) -> list[tuple[JaxprEqn, Axes]]:
        """Those of the head's values and then of the other large ones, with their labels."""
        values = self._head.axes | self._others
        return [(self._flow.definitions[var], axes) for var, axes in values.items()]

    def finish(self, outputs: Sequence[int]) -> Program:
        def own_index(builder: Builder, node: Node) -> int | None:
            if node.operation == "custom" and self._frames.steps_to(
                labels_of(node.detail.output_axes)
            ):
                raise UnfusableError
            return self._index(builder, node.detail) if node.operation == "index" else None

        return self._builder.finish(outputs).rewritten(own_index)

    def _cheap_map(self, var: Var) -> ElementMap | None:
        """How to compute a value without looking at its labels. `_leaf` decides for any other."""
        element_map = self._flow.element_maps.get(var)
        if element_map is None or not self._head.site.shares_context(element_map.eqn):
            return None
        if var in self._head.axes or traits_of(element_map.eqn).is_free_in_a_kernel:
            self.computed.add(var)
            return element_map
        return None

    def _leaf(self, atom: Atom, axes: Axes) -> int:
        flow, head = self._flow, self._head
        if isinstance(atom, Var) and atom in head.axes:
            if axes != head.axes[atom]:
                raise UnfusableError
            if atom is head.product:
                return self._builder.add("product", (), aval_of(atom).dtype, 0)
            return self._changed(atom, axes)
        eqn = flow.producer(atom)
        # Arithmetic on a vector is cheaper before the kernel than once for each element.
        if eqn and isinstance(atom, Var) and self._is_large(axes) and atom not in flow.roots:
            if not head.site.shares_context(eqn):
                return self._operand(self._builder, Operand(atom, axes))
            if (element_map := flow.element_maps.get(atom)) is not None:
                self.computed.add(atom)
                self._others[atom] = axes
                return self._scalarizer.node_by(element_map, axes)
            if eqn.primitive.name in CHANGES:
                with contextlib.suppress(UnfusableError):
                    return self._changed(atom, axes)
        return self._operand(self._builder, Operand(atom, axes))

    def _is_large(self, axes: Axes) -> bool:
        """Whether it varies along both M and N."""
        spec, labels = self._head.site.spec, set(self._frames.own_labels(labels_of(axes)))
        return not labels <= set(spec.a) and not labels <= set(spec.b)

    def _changed(self, var: Var, axes: Axes) -> int:
        """For the result of a reshape, a slice or a pad."""
        eqn = self._flow.definitions[var]
        source_axes = self._frames.backward(eqn, axes)
        number = self.node(eqn.invars[0], source_axes)
        if eqn.primitive.name == "pad":
            for label in set(labels_of(source_axes)) - set(axes):
                inside = self._is_inside(self._frames.steps_to([label])[-1])
                assert inside is not None
                number = self._builder.apply(
                    "select_n", inside, self.node(eqn.invars[1], ()), number
                )
        return number

    def _is_inside(self, step: Step) -> int | None:
        """The boolean node that holds within a window."""
        if step.start is None:
            return None
        builder, end = self._builder, step.start + self._frames.sizes[step.new[0]]
        index = builder.add("index", (), INT32, step.old[0])
        before_end = builder.add("lt", (index, builder.constant(end, INT32)), BOOL)
        after_start = builder.add("ge", (index, builder.constant(step.start, INT32)), BOOL)
        return builder.apply("and", before_end, after_start) if step.start else before_end

    def _index(self, builder: Builder, label: int) -> int:
        if not (steps := self._frames.steps_to([label])):
            return builder.add("index", (), INT32, label)
        if steps[-1].start == 0:
            return self._index(builder, steps[-1].old[0])
        return self._operand(builder, Operand(None, (label,)))

    def _operand(self, builder: Builder, operand: Operand) -> int:
        same = (
            i
            for i, own in enumerate(self.operands)
            if own.atom is operand.atom and own.axes == operand.axes
        )
        if (number := next(same, len(self.operands))) == len(self.operands):
            self.operands.append(operand)
        dtype = INT32 if operand.atom is None else aval_of(operand.atom).dtype
        return builder.add("operand", (), dtype, number)
