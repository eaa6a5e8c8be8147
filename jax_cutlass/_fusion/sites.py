"""Describes a dot, or an existing call of the primitive, as a place where a kernel can go."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass import _numerics
from jax_cutlass._epilogue.capture import Result
from jax_cutlass._epilogue.dtypes import EPILOGUE_DTYPES, DType, is_float
from jax_cutlass._epilogue.graph import Atom
from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._epilogue.program import Axes, casts, labels_of
from jax_cutlass._epilogue.scalarize import Step, own_axes
from jax_cutlass._fusion.equations import has_pending_sum, is_move, is_on_host
from jax_cutlass._kernels.problem import accumulator_for
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.partition import axes_by_label
from jax_cutlass._primitive.sharding import is_left_to_xla
from jax_cutlass._primitive.spec import Spec

MIXED_MESH = "its mesh has Auto axes beside Manual or Explicit ones"
SYMBOLIC = "its shape is symbolic"
EMPTY = "it is empty"


class LeftToXlaError(Exception):
    """Our kernels cannot run a product. The message says why."""


@dataclass(frozen=True)
class Input:
    """An array that a kernel reads, with the dtype that it is cast to first."""

    atom: Atom
    axes: Axes
    dtype: DType


@dataclass(frozen=True, eq=False)
class Site:
    # One equation, or two dots that make a pair. Their outputs are the results of `spec`.
    equations: tuple[JaxprEqn, ...]
    spec: Spec
    inputs: tuple[Input, ...]
    # The outputs that an epilogue can go on from.
    seeds: Mapping[Var, Axes]

    @property
    def is_ours(self) -> bool:
        return self.equations[0].primitive is gemm_p

    @property
    def outputs(self) -> list[Var]:
        return [var for eqn in self.equations for var in eqn.outvars]

    @property
    def sizes(self) -> dict[int, int]:
        return {
            label: size
            for source in self.inputs
            for label, size in zip(source.axes, aval_of(source.atom).shape, strict=True)
            if label is not None
        }

    @property
    def elements(self) -> int:
        sizes = self.sizes
        return math.prod(sizes[label] for label in self.spec.space)


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.dot_general_p or eqn.primitive is gemm_p


def site_of(eqn: JaxprEqn, steps: Mapping[Var, Step]) -> Site:
    """A dot's factors are read from behind any of `steps` that only move their axes."""
    avals = [aval_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise LeftToXlaError(SYMBOLIC)
    if any(aval.size == 0 for aval in avals):
        raise LeftToXlaError(EMPTY)
    if is_left_to_xla(avals):
        raise LeftToXlaError(MIXED_MESH)
    if is_on_host(eqn):
        raise LeftToXlaError("it runs on the host")
    if has_pending_sum(eqn):
        raise LeftToXlaError("its sharding has unreduced or reduced axes")
    return _call_site(eqn) if eqn.primitive is gemm_p else _dot_site(eqn, steps)


def _call_site(eqn: JaxprEqn) -> Site:
    spec: Spec = eqn.params["spec"]
    inputs = tuple(
        Input(atom, labels, aval_of(atom).dtype)
        for atom, labels in zip(eqn.invars, spec.inputs, strict=True)
    )
    seeds = {
        var: result.labels
        for var, result in zip(eqn.outvars, spec.results, strict=True)
        if result.reduction is None and not result.interleave and 1 not in aval_of(var).shape
    }
    return Site((eqn,), spec, inputs, seeds)


def _dot_site(eqn: JaxprEqn, steps: Mapping[Var, Step]) -> Site:
    if eqn.params.get("reduction_order") is not None:
        raise LeftToXlaError("it fixes the order of its sums")
    (var,) = eqn.outvars
    product = aval_of(var)
    dtypes = _factor_dtypes(eqn)
    try:
        precision = eqn.params["precision"] or lax.Precision.DEFAULT
        allows_tf32 = _numerics.allows_tf32(precision, *dtypes)
    except ValueError:
        raise LeftToXlaError("no kernel implements its algorithm") from None

    axes = own_axes(product.shape)
    a, b = (
        _behind_moves(Input(atom, own, dtype), steps)
        for atom, own, dtype in zip(eqn.invars, factor_axes(eqn), dtypes, strict=True)
    )
    sharded = axes_by_label(tuple(range(product.ndim)), product.sharding.spec)
    spec = Spec(
        a=labels_of(a.axes),
        b=labels_of(b.axes),
        space=labels_of(axes),
        program=casts(accumulator_for(*dtypes), [product.dtype]),
        results=(Result(labels_of(axes)),),
        allows_tf32=allows_tf32,
        partition=None if product.sharding.mesh.empty else tuple(sharded.items()),
    )
    return Site((eqn,), spec, (a, b), {var: axes})


def _factor_dtypes(eqn: JaxprEqn) -> tuple[DType, DType]:
    a, b = (aval_of(atom).update(weak_type=False) for atom in eqn.invars)
    result = aval_of(eqn.outvars[0]).dtype
    refusal = LeftToXlaError(f"no kernel multiplies {a.dtype} by {b.dtype} into {result}")
    try:
        dtypes = _numerics.operand_dtypes(a, b)
    except TypeError:
        raise refusal from None
    accumulator = accumulator_for(*dtypes)
    # Where the dtypes differ, lax casts the factors to the result's dtype and not to a common one.
    promotes_as_lax = dtypes == (a.dtype, b.dtype) or dtypes[0] == result
    holds_result = result.itemsize <= accumulator.itemsize and result in EPILOGUE_DTYPES
    if not (promotes_as_lax and holds_result) or (is_float(accumulator) and not is_float(result)):
        raise refusal
    return dtypes


def factor_axes(eqn: JaxprEqn) -> list[Axes]:
    """Labels a dot's factors. The product's labels are its positions, and summed ones follow."""
    rank = aval_of(eqn.outvars[0]).ndim
    all_summed, all_batch = eqn.params["dimension_numbers"]
    free = iter(range(len(all_batch[0]), rank))
    labelled = []
    for atom, summed, batch in zip(eqn.invars, all_summed, all_batch, strict=True):
        shared = {axis: label for label, axis in enumerate(batch)}
        shared |= {axis: label for label, axis in enumerate(summed, start=rank)}
        shape = aval_of(atom).shape
        labels = [shared[axis] if axis in shared else next(free) for axis in range(len(shape))]
        labelled.append(
            tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))
        )
    return labelled


def _behind_moves(source: Input, steps: Mapping[Var, Step]) -> Input:
    while isinstance(source.atom, Var) and (step := steps.get(source.atom)) and is_move(step):
        source = Input(step.eqn.invars[0], step.input_axes(source.axes)[0], source.dtype)
    return source


def paired(first: Site, second: Site) -> Site | None:
    """One site for two dots that share a factor, if a kernel can compute both."""
    if first.is_ours or second.is_ours or first.spec != second.spec:
        return None
    for shared, other in [(0, 1), (1, 0)]:
        a, b, b_too = first.inputs[shared], first.inputs[other], second.inputs[other]
        if a.atom is second.inputs[shared].atom and aval_of(b.atom) == aval_of(b_too.atom):
            spec = replace(
                first.spec,
                a=labels_of(a.axes),
                b=labels_of(b.axes),
                products=2,
                program=casts(accumulator_for(a.dtype, b.dtype), first.spec.result_dtypes * 2),
                results=first.spec.results * 2,
            )
            equations = first.equations + second.equations
            return Site(equations, spec, (a, b, b_too), {**first.seeds, **second.seeds})
    return None
