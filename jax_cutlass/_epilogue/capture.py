"""Splits a traced epilogue into work before the kernel, a scalar program, and work after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import custom_body
from jax_cutlass._base.dtypes import EPILOGUE_DTYPES, DType, computed_as, is_narrow_float
from jax_cutlass._base.inlining import with_calls_inlined
from jax_cutlass._base.jaxprs import aval_of, needed_for, read, run, variables
from jax_cutlass._base.labels import Axes, Labels, add_unit_axes, drop_unit_axes, labels_of
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.front_end import Region, Wanted, translate
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.reducers import reducer_for
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.scalarize import ElementMap, element_map_for


@dataclass(frozen=True)
class CapturedEpilogue:
    """The part of an epilogue that runs in the kernel, and the arrays that it reads."""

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
    kernel: Callable[[CapturedEpilogue], Sequence[Any]],
) -> list[Any]:
    """Evaluates a jaxpr of products and then `arguments`, and casts its outputs to `dtypes`.

    The products have the labels `axes`, and never exist: `kernel` computes what depends on them.
    """
    flat = with_calls_inlined(jaxpr)
    products = flat.inputs[: len(flat.inputs) - len(arguments)]
    phases = _Phases(flat.equations, dict.fromkeys(products, axes))
    region = phases.region

    outputs = list(zip(flat.outputs, dtypes, strict=True))
    stored = [(var, dtype) for var, dtype in outputs if isinstance(var, Var) and var in region.axes]
    wanted = [Wanted(var, dtype) for var, dtype in stored]
    results = [Result(labels_of(region.axes[var])) for var, _ in stored]
    ends_narrow = all(
        is_narrow_float(dtype)
        for var, dtype in outputs
        if isinstance(var, Var) and var in phases.reduced
    )
    for reduction in region.reductions:
        wanted.append(Wanted(reduction.source, computed_as(aval_of(reduction.source).dtype)))
        results.append(Result(labels_of(reduction.result_axes), reduction.reducer, ends_narrow))
    translation = translate(region, products, wanted, phases.element_maps.get)
    errors.check_limits(translation.program, len(translation.operands), len(results))

    values = flat.constants | dict(zip(flat.inputs[len(products) :], arguments, strict=True))
    needed = [atom for atom, _ in translation.operands] + flat.outputs
    needed += [atom for eqn in phases.after for atom in eqn.invars]
    run(needed_for(needed, phases.before), values)
    captured = CapturedEpilogue(
        translation.program,
        tuple(drop_unit_axes(read(atom, values), own) for atom, own in translation.operands),
        tuple(labels_of(own) for _, own in translation.operands),
        tuple(results),
        tuple((region.axes[var], aval_of(var)) for var, _ in stored),
    )
    computed = iter(kernel(captured) if results else ())

    finished = {key: add_unit_axes(next(computed), region.axes[key[0]]) for key in stored}
    for reduction in region.reductions:
        aval = aval_of(reduction.result)
        array = add_unit_axes(next(computed), reduction.result_axes)
        values[reduction.result] = conform(array.astype(aval.dtype), aval)
    run(phases.after, values)
    return [
        finished[atom, dtype]
        if isinstance(atom, Var) and atom in region.axes
        else jnp.asarray(read(atom, values)).astype(dtype)
        for atom, dtype in outputs
    ]


class _Phases:
    """Sorts equations into those before, in and after the kernel, and refuses any other."""

    def __init__(self, equations: Sequence[JaxprEqn], products: dict[Var, Axes]) -> None:
        self.before: list[JaxprEqn] = []
        self.region = Region(products)
        self.after: list[JaxprEqn] = []
        # How the kernel computes a value. Besides the region's, it may compute masks and the like.
        self.element_maps: dict[Var, ElementMap] = {}
        # The values that follow from a reduction, and the name of its primitive.
        self.reduced: dict[Var, str] = {}
        self._left_to_xla: set[Var] = set()

        for eqn in equations:
            inputs = variables(eqn.invars)
            reduction = next((self.reduced[var] for var in inputs if var in self.reduced), None)
            if any(var in self.region.axes for var in inputs):
                if reduction is not None:
                    raise errors.cannot_fuse(
                        eqn,
                        f"it combines the product with its own `{reduction}`, as softmax or "
                        "z - z.mean() does, and a tile cannot wait for the others",
                    )
                try:
                    self._add_to_kernel(eqn)
                except UnfusableError as error:
                    raise errors.cannot_fuse(eqn, str(error)) from None
            elif reduction is not None:
                self.after.append(eqn)
                self.reduced.update(dict.fromkeys(eqn.outvars, reduction))
            else:
                self._add_before(eqn)

    def _add_before(self, eqn: JaxprEqn) -> None:
        self.before.append(eqn)
        for var in eqn.outvars:
            element_map = element_map_for(eqn, var)
            # XLA adds elementwise work to a producer's kernel for free, and may narrow its result.
            follows_xla = any(
                source in self._left_to_xla and aval_of(source).size == aval_of(var).size
                for source in variables(eqn.invars)
            )
            if element_map is None or eqn.effects or follows_xla:
                self._left_to_xla.add(var)
            else:
                self.element_maps[var] = element_map

    def _add_to_kernel(self, eqn: JaxprEqn) -> None:
        if eqn.effects:
            raise UnfusableError("it has a side effect")
        for var in eqn.outvars:
            if (element_map := element_map_for(eqn, var)) is not None:
                self.element_maps[var] = element_map
                self.region.add_value(var, element_map)
            elif reducer := reducer_for(eqn):
                reduction = self.region.add_reduction(eqn, reducer)
                if max(reduction.positions) < len(reduction.source_axes) - 2:
                    raise UnfusableError("a reduction must include M or N, not only batch axes")
                self.reduced[var] = eqn.primitive.name
            else:
                raise UnfusableError(_why_unfusable(eqn))


def _why_unfusable(eqn: JaxprEqn) -> str:
    """The reason to give the user, for an equation that is neither elementwise nor a reduction."""
    for atom in [*eqn.invars, *eqn.outvars]:
        if aval_of(atom).dtype not in EPILOGUE_DTYPES:
            return f"kernels do not compute in {aval_of(atom).dtype}"
    if (body := custom_body(eqn)) is None:
        return "kernels have only common elementwise functions and a final sum, mean, max or min"
    others = [
        f", but this has `{inner.primitive.name}`"
        for inner in with_calls_inlined(body).equations
        if any(element_map_for(inner, var) is None for var in inner.outvars)
    ]
    return f"a function with its own derivative must be elementwise{''.join(others[:1])}"
