"""`dot_general`: `jax.lax.dot_general` on our kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.jaxprs import read
from jax_cutlass._factors import Factor, FactorLike, as_dense, as_factor, as_multiplied, sides_of
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.dots import as_value_of, gemm_on_inputs, label_dot
from jax_cutlass._primitive.notes import LeftToXla, LeftToXlaError, scope_for, with_note
from jax_cutlass._stored_array import StoredArray


def dot_general(
    lhs: FactorLike,
    rhs: FactorLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    **options: Any,
) -> jax.Array:
    """Takes and returns what `jax.lax.dot_general` does, and runs on our kernels.

    It is for the hooks that libraries offer:

        flax.linen.Dense(features, dot_general=dot_general)
        jnp.einsum("bij,bjk->bik", a, b, _dot_general=dot_general)

    Either factor may be a `QuantizedArray`, which counts as having the other's dtype.
    What no kernel can run, such as a complex product, goes to `lax`. `explain` says why.
    """

    def in_lax(lhs: ArrayLike, rhs: ArrayLike) -> jax.Array:
        return lax.dot_general(
            lhs, rhs, dimension_numbers, precision, preferred_element_type, **options
        )

    if isinstance(lhs, StoredArray) or isinstance(rhs, StoredArray):
        return _of_quantized(in_lax, as_factor("lhs", lhs), as_factor("rhs", rhs))

    # lax itself checks the arguments, and gives the result's type.
    closed = jax.make_jaxpr(in_lax)(lhs, rhs)
    values = dict(zip(closed.jaxpr.invars, map(jax.numpy.asarray, (lhs, rhs)), strict=True))
    for eqn in closed.eqns:
        arguments = [read(atom, values) for atom in eqn.invars]
        if eqn.primitive is not lax.dot_general_p:
            results = bind(eqn, arguments)
        else:
            try:
                dot = label_dot(eqn)
            except LeftToXlaError as error:
                results = bind(with_note(eqn, LeftToXla(str(error))), arguments)
            else:
                (product,) = gemm_on_inputs(dot.spec, dot.inputs, arguments)
                results = [as_value_of(eqn.outvars[0], product, dot.product_axes)]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(closed.jaxpr.outvars[0], values)


def _of_quantized(in_lax: Callable[..., jax.Array], lhs: Factor, rhs: Factor) -> jax.Array:
    def dequantized() -> jax.Array:
        pairs = zip((lhs, rhs), as_multiplied(lhs, [rhs]), strict=True)
        return in_lax(*(as_dense(factor, multiplied.dtype) for factor, multiplied in pairs))

    eqn = jax.make_jaxpr(dequantized)().eqns[-1]
    if eqn.primitive is not lax.dot_general_p:
        return dequantized()
    try:
        dot = label_dot(eqn)
    except LeftToXlaError as error:
        with jax.named_scope(scope_for(LeftToXla(str(error)))):
            return dequantized()
    dtypes, axes = zip(*((source.dtype, source.axes) for source in dot.inputs), strict=True)
    left, right = sides_of(lhs, [rhs], dtypes, axes, dot.spec.contracted)
    spec = replace(dot.spec, a=left.labels, b=right.labels, scalings=(left.scaling, right.scaling))
    (product,) = gemm(spec, *spec.on_factors([*left.factors, *right.factors], ())[1])
    return as_value_of(eqn.outvars[0], product, dot.product_axes)
