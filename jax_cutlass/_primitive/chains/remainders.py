"""Keeps the backward pass's `sum(do * o)` equal to the `sum(p * dp)` that it stands for.

The scores' gradient `p * (dp - sum(p * dp))` sums to 0 along a row. Any error in the row's sum
breaks that, and reaches `dq` multiplied by the mean of the keys, so it does not average out. With
means of one standard deviation in 2048 keys and values, a rounded `o` costs `dq` 5% in bfloat16.

So the forward kernel also writes a *remainder*, which is what rounding took from `o`, and `do` is
rounded as the kernel will round it for `dp`.

What is left is the rounding of the weights themselves. Plain JAX has as much, unless it keeps the
scores in float32. Then `p` in the forward kernel, and the scores' gradient in the kernel for `dq`,
are each multiplied in two pieces.
"""

import functools
from collections.abc import Container, Sequence
from dataclasses import replace

import jax
from jax import lax

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, DType
from jax_cutlass._epilogue.operations import rounded_to
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum
from jax_cutlass._primitive.linear_map import linear_map
from jax_cutlass._primitive.softmax.cotangent import as_multiplied


def with_remainders(spec: ChainSpec, wanted: Container[int]) -> tuple[ChainSpec, list[int]]:
    """Puts a remainder after each of the second products at these positions, if it loses any bits.

    Also returns the new position of each of the old results.
    """
    sums, places = list[Sum](), list[int]()
    for place, own in enumerate(spec.sums):
        if place in wanted and own.terms[0].factor is not None and spec.has_float32_scores:
            own = replace(own, terms=tuple(replace(term, is_split=True) for term in own.terms))
        places.append(len(sums))
        sums.append(own)
        is_rounded = own.dtype != FLOAT32 or spec.is_rounded_softmax(own)
        is_new = not own.is_remainder and not _has_remainder(spec, place)
        if place in wanted and own.terms[0].factor is not None and is_rounded and is_new:
            # Unlike float16, bfloat16 has the range for so small a value.
            sums.append(replace(own, dtype=BFLOAT16, is_remainder=True))
    spec = replace(spec, sums=tuple(sums))
    return spec, [*places, *range(len(sums), len(spec.results))]


def _has_remainder(spec: ChainSpec, place: int) -> bool:
    return any(own.is_remainder for own in spec.sums[place + 1 : place + 2])


def unrounded(spec: ChainSpec, results: Sequence[jax.Array], place: int) -> jax.Array:
    """Returns one of a call's sums in float32, with any remainder added."""
    total = widened(results[place])
    return total + results[place + 1].astype(FLOAT32) if _has_remainder(spec, place) else total


def widened(array: jax.Array) -> jax.Array:
    """Casts to float32, and keeps XLA from undoing the rounding that made the array."""
    return array if array.dtype == FLOAT32 else rounded_to(array.astype(FLOAT32), array.dtype)


def lost_in_rounding(total: jax.Array, dtype: DType) -> jax.Array:
    return total - rounded_to(total, dtype)


def as_factor(array: jax.Array, dtypes: Sequence[DType]) -> jax.Array:
    """Rounds float32 as a product would see it after a cast to each of `dtypes`.

    Only a GPU multiplies float32 in TF32.
    """
    if halves := [dtype for dtype in dict.fromkeys(dtypes) if dtype != FLOAT32]:
        return functools.reduce(rounded_to, halves, array)
    in_tf32 = functools.partial(as_multiplied, dtype=FLOAT32)
    result: jax.Array = lax.platform_dependent(array, cuda=in_tf32, default=lambda own: own)
    return result


def with_cotangent_as_factor(tangent: jax.Array, dtypes: Sequence[DType]) -> jax.Array:
    """Returns the same tangent. Its transpose rounds the cotangent with `as_factor`."""
    return linear_map(
        lambda _, tangents: tangents,
        lambda _, cotangents: [as_factor(cotangents[0], dtypes)],
        (),
        [tangent],
        [tangent],
    )[0]
