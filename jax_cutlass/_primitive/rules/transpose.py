"""Transposition relabels a bare product, so the backward GEMMs read their operands as they lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import ad

from jax_cutlass._base.dtypes import FLOAT16, FLOAT32, accumulator_for, product_dtype
from jax_cutlass._base.labels import Labels
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue.program import casts
from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels.config import inherited
from jax_cutlass._primitive.core import gemm, gemm_p, in_own_dtypes
from jax_cutlass._primitive.gemm_spec import GemmSpec, Scaling
from jax_cutlass._primitive.ragged import by_row
from jax_cutlass._primitive.reference import apply_epilogue
from jax_cutlass._primitive.sharding.assignment import axes_by_label, space_sharding


def _aval(value: Any) -> Any:
    return value.aval if ad.is_undefined_primal(value) else jax.typeof(value)


def _transpose(cotangents: Sequence[Any], *inputs: Any, spec: GemmSpec) -> list[Any]:
    quantized = (array for own in spec.factors(inputs) if len(own) > 1 for array in own)
    if not spec.is_plain or any(map(ad.is_undefined_primal, quantized)):
        return _transpose_linear_epilogue(cotangents, inputs, spec)
    (cotangent,), (a, b), grouping = (
        cotangents,
        spec.factors(inputs),
        spec.named(inputs).group_sizes,
    )
    if isinstance(cotangent, ad.Zero):
        return [None] * len(inputs)

    dtypes = spec.factor_dtypes(list(map(_aval, inputs)))
    dtype = (
        FLOAT16
        if cotangent.dtype == FLOAT16 == product_dtype(*dtypes)
        else spec.rounded_dtype(dtypes)
    )
    # Each factor of the backward product: its arrays, its labels and its scaling.
    factors = [(a, spec.a, spec.scalings[0]), (b, spec.b, spec.scalings[1])]
    side = int(not ad.is_undefined_primal(a[0]))
    wanted, labels = inputs[side].aval, spec.inputs[side]
    factors[side] = ((cotangent.astype(dtype),), spec.results[0].labels, None)
    if dtype != product_dtype(*dtypes):
        spec, factors[1 - side] = spec.in_float32(), _in_float32(*factors[1 - side])
    if spec.ragged and spec.ragged.rows not in factors[0][1]:
        factors.reverse()
    arrays, (left_labels, right_labels), scalings = zip(*factors, strict=True)
    later = _summed_later(spec, labels)
    swapped, arguments = replace(spec, scalings=scalings).on_factors(arrays, grouping)
    accumulator = accumulator_for(*swapped.factor_dtypes(list(map(jax.typeof, arguments))))
    backward = replace(
        swapped,
        a=left_labels,
        b=right_labels,
        space=later + labels,
        program=casts(accumulator, [accumulator if later else wanted.dtype]),
        results=(Result(later + labels),),
        config=inherited(spec.config),
        partition=tuple(axes_by_label(labels, wanted.sharding.spec).items()),
    )
    (gradient,) = gemm(backward, *arguments)
    if later:
        gradient = gradient.sum(range(len(later))).astype(wanted.dtype)
    if grouping:
        # The kernel cannot shard the groups.
        gradient = conform(gradient, wanted)
    return [gradient if ad.is_undefined_primal(value) else None for value in inputs]


def _in_float32(arrays: Sequence[Any], labels: Labels, scaling: Scaling | None) -> Any:
    if scaling:
        return arrays, labels, replace(scaling, dtype=FLOAT32)
    return (arrays[0].astype(FLOAT32),), labels, None


def _summed_later(spec: GemmSpec, wanted: Labels) -> Labels:
    """The labels that a gradient sums over, but that a ragged kernel cannot."""
    if (ragged := spec.ragged) is None:
        return ()
    summed = [x for x in spec.space if x not in (*wanted, ragged.rows, ragged.groups)]
    if ragged.groups in wanted:
        return tuple(x for x in summed if x not in spec.a)
    return tuple(x for x in summed if x in ragged.sizes)


def _transpose_linear_epilogue(
    cotangents: Sequence[Any], inputs: Sequence[Any], spec: GemmSpec
) -> list[Any]:
    """For linear_transpose, and for calls that a user's own JVP rule makes on tangents."""
    unknown = [index for index, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    avals = [_aval(value) for value in inputs]
    dtypes = spec.factor_dtypes(avals)
    bare = spec.bare(dtypes, [accumulator_for(*dtypes)])
    sizes = spec.sizes([aval.shape for aval in avals])

    def unfused(*values: jax.Array) -> list[jax.Array]:
        known = dict(zip(unknown, values, strict=True))
        dense, arrays = by_row(spec, [known.get(i, v) for i, v in enumerate(inputs)])
        a, *matrices = spec.factors(arrays)
        calls = (bare.on_factors((a, b), spec.named(arrays).group_sizes) for b in matrices)
        products = [gemm(own, *factors)[0] for own, factors in calls]
        return apply_epilogue(
            dense, sizes, products, spec.named(arrays).operands, space_sharding(spec, avals)
        )

    # A linear function's derivative is the same everywhere, and its value here is dead code.
    outputs, pull_back = jax.vjp(unfused, *(ad.zeros_like_aval(avals[i]) for i in unknown))
    dense = [
        conform(ad.instantiate_zeros(cotangent), jax.typeof(output))
        for cotangent, output in zip(cotangents, outputs, strict=True)
    ]
    gradients = dict(zip(unknown, pull_back(dense), strict=True))
    return [gradients.get(index) for index in range(len(inputs))]


ad.primitive_transposes[gemm_p] = in_own_dtypes(_transpose)
