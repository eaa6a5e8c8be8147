"""Describes one of lax's dots, plain, ragged or scaled, as a call of the primitive."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cutlass._base.compat.equations import is_on_host
from jax_cutlass._base.dtypes import INT32, DType, accumulator_for
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.labels import Axes, add_unit_axes, drop_unit_axes, labels_of, own_axes
from jax_cutlass._base.placement import conform, has_pending_sum
from jax_cutlass._base.precision import is_precise, lax_operand_dtypes, may_use_tf32
from jax_cutlass._epilogue.program import casts
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.core import gemm, gemm_p
from jax_cutlass._primitive.gemm_spec import GemmSpec, Ragged
from jax_cutlass._primitive.lowering.folding import LONGEST_AXIS
from jax_cutlass._primitive.notes import LeftToXlaError
from jax_cutlass._primitive.sharding.assignment import axes_by_label, has_mixed_axes

MIXED_MESH = "its mesh has Auto axes beside Manual or Explicit ones"
SYMBOLIC = "its shape is symbolic"
EMPTY = "it is empty"


@dataclass(frozen=True)
class Input:
    """An array that a kernel reads, with the dtype that it is cast to first."""

    atom: Atom
    axes: Axes
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the primitive gets, which has no axes without a label."""
        pairs = zip(aval_of(self.atom).shape, self.axes, strict=True)
        return tuple(size for size, label in pairs if label is not None)


@dataclass(frozen=True)
class LabelledDot:
    """One of lax's dots as a call of the primitive, with no epilogue."""

    spec: GemmSpec
    # A, B and any group sizes.
    inputs: tuple[Input, ...]
    product_axes: Axes


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (lax.dot_general_p, gemm_p) or is_ragged(eqn) or is_scaled(eqn)


def is_ragged(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "ragged_dot_general"


def is_scaled(eqn: JaxprEqn) -> bool:
    """Whether it is `lax.scaled_dot` or `jax.nn.scaled_matmul`. Their scales follow the factors."""
    return eqn.primitive.name in ("scaled_dot", "scaled_matmul", "scaled_matmul_wrapper")


def input_axes(eqn: JaxprEqn) -> list[Axes]:
    """The labels of a dot's factors, and of any group sizes.

    The product's axes are labelled 0, 1, 2 and so on, and the summed axes get the next numbers.
    """
    shapes = [aval_of(atom).shape for atom in eqn.invars]
    rank = aval_of(eqn.outvars[0]).ndim
    numbers = eqn.params.get("ragged_dot_dimension_numbers")
    all_summed, all_batch = numbers.dot_dimension_numbers if numbers else _dimension_numbers(eqn)
    # Groups that divide a sum come first in the product.
    first = int(numbers is not None and numbers.lhs_ragged_dimensions[0] in all_summed[0])
    groups = 0 if first else rank + len(all_summed[0])
    grouped = [(), numbers.rhs_group_dimensions if numbers else ()]

    free = itertools.count(first + len(all_batch[0]))
    labelled = []
    for shape, summed, batch, own in zip(shapes, all_summed, all_batch, grouped, strict=False):
        known = {axis: label for label, axis in enumerate(batch, start=first)}
        known |= {axis: label for label, axis in enumerate(summed, start=rank)}
        known |= dict.fromkeys(own, groups)
        labelled.append([known[i] if i in known else next(free) for i in range(len(shape))])
    if numbers:
        labelled.append([*range(first, first + len(shapes[2]) - 1), groups])
    return [
        tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))
        for labels, shape in zip(labelled, shapes, strict=False)
    ]


def _dimension_numbers(eqn: JaxprEqn) -> Any:
    # `scaled_matmul` always takes [B, M, K] and [B, N, K].
    return eqn.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))


def check_runs_on_kernels(eqn: JaxprEqn) -> None:
    """Raises LeftToXlaError if a product's shapes, mesh or device rule our kernels out."""
    avals = [aval_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        raise LeftToXlaError(SYMBOLIC)
    if any(aval.size == 0 for aval in avals):
        raise LeftToXlaError(EMPTY)
    if has_mixed_axes(avals):
        raise LeftToXlaError(MIXED_MESH)
    if is_on_host(eqn):
        raise LeftToXlaError("it runs on the host")
    if has_pending_sum(eqn):
        raise LeftToXlaError("its sharding has unreduced or reduced axes")


def label_dot(eqn: JaxprEqn) -> LabelledDot:
    """Raises LeftToXlaError if no kernel can run the dot."""
    check_runs_on_kernels(eqn)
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
        Input(atom, own, dtype)
        for atom, own, dtype in zip(eqn.invars, input_axes(eqn), (*dtypes, INT32), strict=False)
    )
    sharded = axes_by_label(tuple(range(product.ndim)), product.sharding.spec)
    spec = GemmSpec(
        a=labels_of(a.axes),
        b=labels_of(b.axes),
        space=labels_of(axes),
        program=casts(accumulator_for(*dtypes), [product.dtype]),
        results=(Result(labels_of(axes)),),
        allows_tf32=allows_tf32,
        is_precise=is_precise(precision),
        nominal_dtype=product.dtype,
        partition=None if product.sharding.mesh.empty else tuple(sharded.items()),
        ragged=ragged,
    )
    return LabelledDot(spec, (a, b, *grouping), axes)


def _ragged(eqn: JaxprEqn) -> Ragged:
    """Raises LeftToXlaError for the forms of `ragged_dot_general` that no kernel has."""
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


def gemm_on_inputs(
    spec: GemmSpec, inputs: Sequence[Input], arrays: Sequence[Any]
) -> Sequence[jax.Array]:
    """Binds the primitive, given an array for each input's variable."""
    return gemm(
        spec,
        *(
            drop_unit_axes(lax.convert_element_type(array, source.dtype), source.axes)
            for array, source in zip(arrays, inputs, strict=True)
        ),
    )


def as_value_of(var: Var, result: jax.Array, axes: Axes) -> jax.Array:
    """Gives one of the primitive's results the shape, dtype and sharding of a jaxpr's variable."""
    aval = aval_of(var)
    array = conform(add_unit_axes(result, axes), aval)
    if array.dtype == aval.dtype and not aval.weak_type:
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )
