"""Splits a traced epilogue into work before the kernel, a scalar program, and work after it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import DType, is_narrow_float
from jax_cutlass._base.inlining import FlatJaxpr, with_calls_inlined
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.jaxprs import (
    Atom,
    aval_of,
    dependent_on,
    differentiable,
    needed_for,
    read,
    run,
)
from jax_cutlass._base.labels import Axes, Labels, add_unit_axes, labels_of
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.chains.phases import second_products_in
from jax_cutlass._epilogue.extremes import Extreme
from jax_cutlass._epilogue.front_end import Translator, Wanted
from jax_cutlass._epilogue.phases import Phases
from jax_cutlass._epilogue.picks import with_dense_picks
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Finish, Statistics
from jax_cutlass._epilogue.view_labels import is_view


@dataclass(frozen=True)
class CapturedEpilogue:
    """The part of an epilogue that runs in the kernel, and the arrays that it reads."""

    program: Program
    operands: tuple[Any, ...]
    operand_labels: tuple[Labels, ...]
    results: tuple[Result, ...]
    # The labels and the traced type of each unreduced result that is no view of the product.
    types: tuple[tuple[Axes, Any], ...]


def run_epilogue(
    jaxpr: Any,
    axes: Axes,
    arguments: Sequence[Any],
    dtypes: Sequence[DType],
    kernel: Callable[[CapturedEpilogue], Sequence[Any]],
    chained: Callable[[FlatJaxpr, dict[Var, Axes], dict[Var, Any]], list[Any]] | None = None,
) -> list[Any]:
    """Evaluates a jaxpr of products and then `arguments`, and casts its outputs to `dtypes`.

    The products have the labels `axes`, and never exist: `kernel` computes what depends on them.
    If it has second products, `chained` evaluates it instead, given the products and the arguments.
    """
    flat = with_calls_inlined(jaxpr)
    products = flat.inputs[: len(flat.inputs) - len(arguments)]
    derived = dependent_on(products, flat.equations)
    parts = [
        var for eqn in filter(is_view, flat.equations) for var in eqn.outvars if var in derived
    ]
    sizes = [aval_of(var).size for var in (products[0], *parts)]
    flat = with_dense_picks(flat, products, lambda aval: aval.size in sizes)
    values = dict(zip(flat.inputs[len(products) :], arguments, strict=True))
    if chained and second_products_in(flat.equations, products):
        return chained(flat, dict.fromkeys(products, axes), values)
    capture = _Capture(flat, dict.fromkeys(products, axes), dtypes)
    fused = capture.run_before(values)
    return capture.run_after(kernel(fused) if fused.results else ())


class _Capture:
    def __init__(self, flat: FlatJaxpr, products: dict[Var, Axes], dtypes: Sequence[DType]) -> None:
        self._flat, self._phases = flat, Phases(flat.equations, dict(products))
        self._outputs = list(zip(flat.outputs, dtypes, strict=True))
        self._axes, reductions = self._phases.region.axes, self._phases.region.reductions
        self._views = views = self._phases.views
        stored = [
            (v, dtype) for v, dtype in self._outputs if isinstance(v, Var) and v in self._axes
        ]
        reached = differentiable(flat.equations, flat.outputs)
        wanted = [Wanted(*each) for each in stored] + [each.wanted(reached) for each in reductions]
        self._translate(list(products), wanted)

        nodes = iter(self._statistics.outputs)
        # The operand that stands for each unreduced result.
        self._stored: dict[tuple[Var, DType], int] = {}
        for var, dtype in stored:
            with self._phases.refusing_late(var):
                node = self._statistics.request(
                    next(nodes), Result(views.product_labels(labels_of(self._axes[var])))
                )
            self._stored[var, dtype] = self._statistics.number_of(node)
        self._finishes: dict[Var, tuple[Finish, Axes]] = {}
        for each, node in zip(reductions, nodes, strict=True):
            labels = labels_of(each.result_axes)
            for number, (atom, axes) in enumerate(self._operands):
                if each.reducer.selects and atom is each.result and labels_of(axes) == labels:
                    self._statistics.extremes[number] = Extreme(node, each.reducer)
            with self._phases.refusing_late(each.source):
                finish = self._statistics.reduction(
                    node,
                    each.reducer,
                    views.product_labels(labels),
                    has_tangent=each.result in reached,
                )
            self._finishes[each.result] = (finish, each.result_axes)

        requested = [node for node, _ in self._statistics.requests]
        self._program, self._reads = self._statistics.builder.finish(requested).compacted()
        # One of the user's reductions may take several of the kernel's.
        count = max(min(len(requested), len(wanted)), divide_up(len(requested), 2))
        errors.check_limits(self._program, len(self._reads), count)
        self._after = needed_for(flat.outputs, list(map(self._without_product, self._phases.after)))
        self._values: dict[Var, Any] = dict(flat.constants)
        self._results: dict[int, Any] = {}

    def _translate(self, products: Sequence[Var], wanted: Sequence[Wanted]) -> None:
        phases = self._phases
        translator = Translator(phases.region, products, phases.element_maps.get)
        # The algebra of statistics could not see through guards, and has its own derivative.
        output = functools.partial(translator.output, guards_inputs=not phases.has_late_values)
        axes = [self._axes[each.var] for each in wanted]
        program = translator.finish(list(map(output, wanted, axes, map(labels_of, axes))))
        # Before any algebra is spent on it.
        errors.check_limits(program, 0, 0)
        self._operands = translator.operands
        reduced = (dtype for atom, dtype in self._outputs if phases.is_reduced(atom))
        ends_narrow = all(map(is_narrow_float, reduced))
        self._statistics = Statistics.of_product(
            program, phases.views, self._operands, phases.reduced, ends_narrow=ends_narrow
        )

    def _without_product(self, eqn: JaxprEqn) -> JaxprEqn:
        """Makes a reduction read what its finish does."""
        if not eqn.outvars or eqn.outvars[0] not in self._finishes:
            return eqn
        finish, _ = self._finishes[eqn.outvars[0]]
        return eqn.replace(invars=self._atoms(self._statistics.reads([finish.node])))

    def _atoms(self, numbers: Sequence[int]) -> list[Atom]:
        """Returns the atoms of these operands. The kernel's results have none."""
        atoms = (self._operands[number].atom for number in numbers if number < len(self._operands))
        return [atom for atom in atoms if atom is not None]

    def _operand(self, number: int) -> Any:
        if number in self._results:
            return self._results[number]
        operand = self._operands[number]
        return operand.value(self._views, operand.atom and read(operand.atom, self._values))

    def _as_value(self, array: Any, axes: Axes, var: Var) -> Any:
        """Turns an array that has the product's labels into one of a variable's shape."""
        return add_unit_axes(self._views.from_product(array, axes, aval_of(var)), axes)

    def run_before(self, arguments: dict[Var, Any]) -> CapturedEpilogue:
        self._values |= arguments
        needed = [*self._atoms(self._reads), *self._flat.outputs]
        needed += [atom for eqn in self._after for atom in eqn.invars]
        run(needed_for(needed, self._phases.before), self._values)
        return CapturedEpilogue(
            self._program,
            tuple(map(self._operand, self._reads)),
            tuple(self._statistics.operands[number] for number in self._reads),
            tuple(result for _, result in self._statistics.requests),
            tuple(
                (self._axes[var], aval_of(var))
                for var, _ in self._stored
                if not self._views.has_views(labels_of(self._axes[var]))
            ),
        )

    def run_after(self, results: Sequence[Any]) -> list[Any]:
        statistics, values = self._statistics, self._values
        numbers = map(statistics.number_of, statistics.requests.values())
        self._results = dict(zip(numbers, results, strict=True))
        for eqn in self._after:
            if not eqn.outvars or (var := eqn.outvars[0]) not in self._finishes:
                run([eqn], values)
                continue
            (finish, axes), aval = self._finishes[var], aval_of(var)
            operands = {number: self._operand(number) for number in statistics.reads([finish.node])}
            array = self._as_value(statistics.evaluate(finish, operands), axes, var)
            values[var] = conform(array.astype(aval.dtype), aval)
        return [
            self._as_value(self._results[self._stored[atom, dtype]], self._axes[atom], atom)
            if isinstance(atom, Var) and atom in self._axes
            else jnp.asarray(read(atom, values)).astype(dtype)
            for atom, dtype in self._outputs
        ]
