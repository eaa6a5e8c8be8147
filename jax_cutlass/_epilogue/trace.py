"""Traces everything that follows the product, and finds the dtypes that plain JAX would give."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_cutlass._base.compat.equations import open_jaxpr
from jax_cutlass._base.dtypes import FLOAT16, FLOAT32, DType, is_float, is_narrow_float
from jax_cutlass._base.jaxprs import aval_of, dependent_on
from jax_cutlass._base.placement import varying_axes, varying_type
from jax_cutlass._epilogue.limits import with_limits_of
from jax_cutlass._epilogue.scaling import scale_source


@dataclass(frozen=True)
class TracedEpilogue:
    # Its inputs are the products, and then those of alpha, beta, bias and c that were given.
    jaxpr: Any
    # The results, as a pytree of ShapeDtypeStructs.
    shapes: Any
    dtypes: list[DType]
    # Whether the program scales or widens the product before rounding it. That is how a float16
    # program keeps a value in range, so the product's cotangent needs float32's range too.
    is_wide: bool
    # The jaxpr for products that are rounded as plain JAX's are, if that differs and can be traced.
    plain: Any

    def nominal_dtype(self, usual: DType, results: Sequence[DType]) -> DType | None:
        """Returns the product's usual dtype, or None if the call asks for a wider one."""
        is_wide = self.is_wide and usual == FLOAT16
        return None if is_wide or set(filter(is_float, results)) - {usual} else usual


def trace_epilogue(
    finish: Callable[..., Any],
    products: Sequence[ShapedArray],
    terms: Mapping[str, jax.Array],
    nominal: DType,
    companions: Sequence[ShapedArray] = (),
) -> TracedEpilogue:
    """Traces `finish(alpha * product + beta * c + bias, ...)` on unrounded products.

    `nominal` is the dtype that plain JAX would round the products to. `companions` are further
    arguments of `finish`, which count as products but keep their dtypes.
    """
    wide = products[0].dtype
    if not is_float(wide) and any(is_float(term.dtype) for term in terms.values()):
        wide = nominal = FLOAT32

    count = len(products)
    products = [*products, *companions]

    def whole(
        products: Sequence[jax.Array], terms: Mapping[str, jax.Array], dtype: DType = wide
    ) -> Any:
        widened = {name: term.astype(wide) for name, term in terms.items()}
        with jax.numpy_rank_promotion("allow"):
            scaled = [_linear(product.astype(wide), **widened) for product in products[:count]]
        return finish(*(own.astype(dtype) for own in scaled), *products[count:])

    # The user's arrays meet a wider product than they were written for.
    with jax.numpy_dtype_promotion("standard"):
        jaxpr, shapes = jax.make_jaxpr(whole, return_shape=True)(products, terms)
        # In shard_map the whole kernel varies wherever one of its operands does.
        varying = varying_axes([*products, *jaxpr.out_avals])
        if varying != varying_axes(products):
            products = [varying_type(product, varying) for product in products]
            jaxpr = jax.make_jaxpr(whole)(products, terms)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(shapes)]
        rounded, is_wide = functools.partial(whole, dtype=nominal), "alpha" in terms
        plain = _as_plain_jax(rounded, products, terms, len(dtypes)) if nominal != wide else None
        if plain:
            dtypes = [
                jnp.dtype(aval.dtype) if is_float(aval.dtype) and is_float(dtype) else dtype
                for aval, dtype in zip(plain.out_avals, dtypes, strict=True)
            ]
            is_wide |= nominal == FLOAT16 and _widens_the_product(plain, len(products))
            if is_float(nominal) and any(map(is_narrow_float, dtypes)):
                jaxpr = with_limits_of(plain, jaxpr, nominal)
    return TracedEpilogue(jaxpr, shapes, dtypes, is_wide, plain)


def _widens_the_product(jaxpr: Any, products: int) -> bool:
    inner = open_jaxpr(jaxpr)
    derived = dependent_on(inner.invars[:products], inner.eqns)
    casts = (eqn for eqn in inner.eqns if eqn.primitive.name == "convert_element_type")
    return any(
        aval_of(eqn.invars[0]).dtype == FLOAT16 and eqn.params["new_dtype"] == FLOAT32
        for eqn in casts
        if eqn.outvars[0] in derived
    )


def _linear(
    product: jax.Array,
    alpha: jax.Array | None = None,
    beta: jax.Array | None = None,
    c: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    total = product if alpha is None else alpha * product
    if c is not None:
        total = total + (c if beta is None else scale_source(beta, c))
    return total if bias is None else total + bias


def _as_plain_jax(rounded: Callable[..., Any], products: Any, terms: Any, count: int) -> Any:
    """The epilogue's jaxpr for rounded products, or None unless it has `count` results then too."""
    try:
        jaxpr = jax.make_jaxpr(rounded)(products, terms)
    except (TypeError, ValueError):
        # It was written for the accumulator's dtype alone, as lax.add(z, float32) is.
        return None
    return jaxpr if len(jaxpr.out_avals) == count else None
