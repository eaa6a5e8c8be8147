"""Splits a traced epilogue into work before the kernel, a scalar program, and work after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import custom_body
from jax_cutlass._base.dtypes import EPILOGUE_DTYPES, DType, computed_as, is_narrow_float
from jax_cutlass._base.inlining import FlatJaxpr, with_calls_inlined
from jax_cutlass._base.jaxprs import Atom, aval_of, needed_for, read, run, variables
from jax_cutlass._base.labels import Axes, Labels, add_unit_axes, drop_unit_axes, labels_of
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.scalarize import REDUCTIONS, Scalarizer, Step, unsharded_step_for


@dataclass(frozen=True)
class Result:
    """How one output of a program leaves the kernel."""

    labels: Labels
    # "sum", "max" or "min", over the labels that are missing.
    reduction: str | None = None
    # A reduced value is stored wide. This says that it ends up in 16 bits all the same.
    ends_narrow: bool = False
    # With a width k, the last two labels are N and M, and are stored as [N / k, M, k].
    interleave: int = 0
    # Whether it goes only into a `scan`'s stacked output, in which no operand can lie.
    is_stacked: bool = False


@dataclass(frozen=True)
class Fused:
    program: Program
    operands: tuple[Any, ...]
    operand_labels: tuple[Labels, ...]
    results: tuple[Result, ...]
    # The labels and the traced type of each unreduced result.
    types: tuple[tuple[Axes, Any], ...]


def run_epilogue(
    jaxpr: Any,
    axes: Axes,
    arguments: Sequence[Any],
    dtypes: Sequence[DType],
    kernel: Callable[[Fused], Sequence[Any]],
) -> list[Any]:
    """Evaluates a jaxpr of products and then `arguments`, and casts its outputs to `dtypes`.

    The products have the labels `axes`, and never exist: `kernel` computes what depends on them.
    """
    graph = with_calls_inlined(jaxpr)
    products = graph.inputs[: len(graph.inputs) - len(arguments)]
    flow = _Flow(graph, dict.fromkeys(products, axes))
    operands: dict[tuple[int, Axes], tuple[Atom, int]] = {}

    def leaf(atom: Atom, wanted: Axes) -> int:
        dtype = aval_of(atom).dtype
        if isinstance(atom, Var) and atom in products:
            return builder.add("product", (), dtype, products.index(atom))
        _, index = operands.setdefault((id(atom), wanted), (atom, len(operands)))
        return builder.add("operand", (), dtype, index)

    scalarizer = Scalarizer(flow.steps.get, leaf)
    builder = scalarizer.builder
    outputs: list[int] = []
    results: list[Result] = []

    stored = [
        (var, dtype)
        for var, dtype in zip(graph.outputs, dtypes, strict=True)
        if isinstance(var, Var) and var in flow.full
    ]
    for var, dtype in stored:
        outputs.append(builder.convert(scalarizer.node(var, flow.full[var]), dtype))
        results.append(Result(labels_of(flow.full[var])))
    ends_narrow = all(
        is_narrow_float(dtype)
        for var, dtype in zip(graph.outputs, dtypes, strict=True)
        if isinstance(var, Var) and var in flow.reduced
    )
    for eqn, kept in flow.reductions:
        (source,) = variables(eqn.invars)
        value = scalarizer.node(source, flow.full[source])
        outputs.append(builder.convert(value, computed_as(aval_of(source).dtype)))
        results.append(Result(labels_of(kept), REDUCTIONS[eqn.primitive.name], ends_narrow))

    program = builder.finish(outputs)
    errors.check_limit("operations", len(program.nodes), errors.MAX_OPERATIONS)
    errors.check_limit("array operands", len(operands), errors.MAX_OPERANDS)
    errors.check_limit("results", len(results), errors.MAX_RESULTS)

    values = graph.constants | dict(zip(graph.inputs[len(products) :], arguments, strict=True))
    wanted = [atom for atom, _ in operands.values()] + graph.outputs
    wanted += [atom for eqn in flow.after for atom in eqn.invars]
    run(needed_for(wanted, flow.before), values)
    arrays = tuple(
        drop_unit_axes(read(atom, values), own) for (_, own), (atom, _) in operands.items()
    )
    labels = tuple(labels_of(own) for _, own in operands)
    types = tuple((flow.full[var], aval_of(var)) for var, _ in stored)
    fused = Fused(program, arrays, labels, tuple(results), types)
    computed = iter(kernel(fused) if results else ())

    finished = {key: add_unit_axes(next(computed), flow.full[key[0]]) for key in stored}
    for eqn, kept in flow.reductions:
        var = eqn.outvars[0]
        aval = aval_of(var)
        values[var] = conform(add_unit_axes(next(computed), kept).astype(aval.dtype), aval)
    run(flow.after, values)
    return [
        finished[atom, dtype]
        if isinstance(atom, Var) and atom in flow.full
        else jnp.asarray(read(atom, values)).astype(dtype)
        for atom, dtype in zip(graph.outputs, dtypes, strict=True)
    ]


class _Flow:
    """Sorts equations by how they depend on the products, and refuses the unfusable ones."""

    def __init__(self, graph: FlatJaxpr, products: dict[Var, Axes]) -> None:
        # Values with one element for each of the product's, and their labels.
        self.full = dict(products)
        # Values that follow from a reduction, and its name.
        self.reduced: dict[Var, str] = {}
        self.steps: dict[Var, Step] = {}
        self.reductions: list[tuple[JaxprEqn, Axes]] = []
        self.before: list[JaxprEqn] = []
        self.after: list[JaxprEqn] = []
        self._computed_before: set[Var] = set()

        for eqn in graph.equations:
            inputs = variables(eqn.invars)
            reduction = next((self.reduced[var] for var in inputs if var in self.reduced), None)
            if any(var in self.full for var in inputs):
                if reduction is not None:
                    raise errors.cannot_fuse(
                        eqn,
                        f"it combines the product with its own `{reduction}`, as softmax or "
                        "z - z.mean() does, and a tile cannot wait for the others",
                    )
                self._add_dependent(eqn)
            elif reduction is not None:
                self.after.append(eqn)
                self.reduced.update(dict.fromkeys(eqn.outvars, reduction))
            else:
                self._add_independent(eqn)

    def _add_independent(self, eqn: JaxprEqn) -> None:
        self.before.append(eqn)
        for var in eqn.outvars:
            step = unsharded_step_for(eqn, var)
            # XLA adds elementwise work to a producer's kernel for free, and may narrow its result.
            follows_xla = any(
                source in self._computed_before and aval_of(source).size == aval_of(var).size
                for source in variables(eqn.invars)
            )
            if step is None or eqn.effects or follows_xla:
                self._computed_before.add(var)
            else:
                self.steps[var] = step

    def _add_dependent(self, eqn: JaxprEqn) -> None:
        if eqn.effects:
            raise errors.cannot_fuse(eqn, "it has a side effect")
        for var in eqn.outvars:
            if (step := unsharded_step_for(eqn, var)) is not None:
                self.steps[var] = step
                self.full[var] = self._output_axes(step, var)
            elif eqn.primitive.name in REDUCTIONS:
                self._add_reduction(eqn)
            else:
                raise errors.cannot_fuse(eqn, _why_unfusable(eqn))

    def _add_reduction(self, eqn: JaxprEqn) -> None:
        axes = self.full[variables(eqn.invars)[0]]
        if max(eqn.params["axes"]) < len(axes) - 2:
            raise errors.cannot_fuse(eqn, "a reduction must include M or N, not only batch axes")
        kept = tuple(label for i, label in enumerate(axes) if i not in eqn.params["axes"])
        self.reductions.append((eqn, kept))
        self.reduced[eqn.outvars[0]] = eqn.primitive.name

    def _output_axes(self, step: Step, var: Var) -> Axes:
        shape = aval_of(var).shape
        found: set[Axes] = set()
        for atom, source in zip(step.eqn.invars, step.sources, strict=True):
            if isinstance(atom, Var) and atom in self.full:
                labels = dict(zip(source, self.full[atom], strict=True))
                found.add(tuple(labels.get(axis) for axis in range(len(shape))))
        if len(found) > 1:
            raise errors.cannot_fuse(step.eqn, "it combines different elements of the product")
        (axes,) = found
        if any(label is None and size != 1 for label, size in zip(axes, shape, strict=True)):
            raise errors.cannot_fuse(step.eqn, f"it enlarges the product, to the shape {shape}")
        return axes


def _why_unfusable(eqn: JaxprEqn) -> str:
    for atom in [*eqn.invars, *eqn.outvars]:
        if aval_of(atom).dtype not in EPILOGUE_DTYPES:
            return f"kernels do not compute in {aval_of(atom).dtype}"
    if (body := custom_body(eqn)) is None:
        return "kernels have only common elementwise functions and a final sum, mean, max or min"
    others = [
        f", but this has `{inner.primitive.name}`"
        for inner in with_calls_inlined(body).equations
        if any(unsharded_step_for(inner, var) is None for var in inner.outvars)
    ]
    return f"a function with its own derivative must be elementwise{''.join(others[:1])}"
