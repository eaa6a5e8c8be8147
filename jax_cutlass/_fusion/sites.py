"""Describes a dot, or an existing call of the primitive, as a place where a kernel can go."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.dtypes import INT32, DType, accumulator_for
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.labels import Axes, labels_of, own_axes
from jax_cutlass._base.precision import lax_operand_dtypes, may_use_tf32
from jax_cutlass._epilogue.capture import Result
from jax_cutlass._epilogue.program import casts
from jax_cutlass._epilogue.scalarize import Step
from jax_cutlass._fusion.dots import input_axes, is_ragged, is_scaled
from jax_cutlass._fusion.equations import has_pending_sum, is_move
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.flatten import LONGEST_AXIS
from jax_cutlass._primitive.partition import axes_by_label
from jax_cutlass._primitive.sharding import is_left_to_xla
from jax_cutlass._primitive.spec import Ragged, Spec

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

    def shares_context(self, eqn: JaxprEqn) -> bool:
        """Whether an equation keeps its `compute_on` and its XLA metadata in this site's kernel."""
        return bool(eqn.ctx == self.equations[0].ctx)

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
    return eqn.primitive in (lax.dot_general_p, gemm_p) or is_ragged(eqn) or is_scaled(eqn)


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
    if is_scaled(eqn):
        raise LeftToXlaError("no kernel takes its block scales")
    if eqn.params.get("reduction_order") is not None:
        raise LeftToXlaError("it fixes the order of its sums")
    if any(size > LONGEST_AXIS for atom in eqn.invars for size in aval_of(atom).shape):
        raise LeftToXlaError("it has an axis of about 2^31 or more")
    ragged = _ragged(eqn) if is_ragged(eqn) else None
    (var,) = eqn.outvars
    product = aval_of(var)
    try:
        lhs, rhs = (aval_of(atom).dtype for atom in eqn.invars[:2])
        dtypes = lax_operand_dtypes(lhs, rhs, product.dtype)
    except TypeError as error:
        raise LeftToXlaError(str(error)) from None
    try:
        precision = eqn.params["precision"] or lax.Precision.DEFAULT
        allows_tf32 = may_use_tf32(precision, *dtypes)
    except ValueError:
        raise LeftToXlaError("no kernel implements its algorithm") from None

    axes = own_axes(product.shape)
    a, b, *grouping = (
        _behind_moves(Input(atom, own, dtype), steps if dtype != INT32 else {})
        for atom, own, dtype in zip(eqn.invars, input_axes(eqn), (*dtypes, INT32), strict=False)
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
        ragged=ragged,
    )
    return Site((eqn,), spec, (a, b, *grouping), {var: axes})


def _ragged(eqn: JaxprEqn) -> Ragged:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (summed, _), (batch, _) = numbers.dot_dimension_numbers
    (axis,) = numbers.lhs_ragged_dimensions
    if eqn.params["group_offset"] is not None:
        raise LeftToXlaError("it has a group_offset")
    if axis in batch or (axis in summed and len(summed) > 1):
        raise LeftToXlaError("its groups divide neither rows nor the only summed axis")
    a, _, sizes = input_axes(eqn)
    rows, groups = a[axis], sizes[-1]
    if rows is None or groups is None:
        raise LeftToXlaError("it has one row or one group")
    return Ragged(rows, groups, labels_of(sizes))


def _behind_moves(source: Input, steps: Mapping[Var, Step]) -> Input:
    while isinstance(source.atom, Var) and (step := steps.get(source.atom)) and is_move(step):
        source = Input(step.eqn.invars[0], step.input_axes(source.axes)[0], source.dtype)
    return source


def paired(first: Site, second: Site) -> Site | None:
    """One site for two dots that share a factor, if a kernel can compute both."""
    if first.is_ours or second.is_ours or first.spec != second.spec:
        return None
    if not first.shares_context(second.equations[0]):
        return None
    grouping = first.inputs[2:]
    if any(one.atom is not two.atom for one, two in zip(grouping, second.inputs[2:], strict=True)):
        return None
    for shared, other in [(0, 1)] + [(1, 0)] * (not grouping):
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
            return Site(equations, spec, (a, b, b_too, *grouping), {**first.seeds, **second.seeds})
    return None
