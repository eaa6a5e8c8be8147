"""What a chained epilogue may ask of the kernel, and the errors for what it may not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, DType
from jax_cutlass._base.inlining import with_calls_inlined
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.precision import may_use_tf32
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._epilogue.chains.graph import SecondProduct
from jax_cutlass._epilogue.chains.phases import second_products_in
from jax_cutlass._epilogue.errors import EpilogueError, cannot_fuse
from jax_cutlass._kernels.chains.problem import WIDEST
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.device import H100
from jax_cutlass._primitive.chains.planning import plans_for
from jax_cutlass._primitive.chains.sharding import shard_types
from jax_cutlass._primitive.chains.spec import ChainSpec

_DTYPES = (*HALVES, FLOAT32)
# These algorithms round both factors, whatever dtypes those have.
_ROUNDED_BY: dict[Any, DType] = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: BFLOAT16,
    lax.DotAlgorithmPreset.F16_F16_F32: FLOAT16,
}
_APART = "Compute the two products apart."


@dataclass(frozen=True)
class ProductDtypes:
    # What both factors of a second product are rounded to.
    factors: DType
    result: DType

    @property
    def has_wide_cotangent(self) -> bool:
        return (self.factors, self.result) == (FLOAT16, FLOAT32)


def check_first_product(
    dtypes: Sequence[DType], k: Any, *, is_quantized: bool, is_highest: bool
) -> None:
    reason = None
    if is_quantized:
        reason = "a factor is quantised"
    elif dtypes[0] != dtypes[1] or dtypes[0] not in _DTYPES:
        reason = f"a is {dtypes[0]} and b is {dtypes[1]}, not both bfloat16, float16 or float32"
    elif is_highest:
        reason = "the precision is 'highest', and chained products of float32 run in TF32"
    elif isinstance(k, int) and k > WIDEST:
        reason = f"K is {k}, which is more than {WIDEST}"
    if reason:
        raise EpilogueError(f"epilogue cannot end in a second product, as {reason}. {_APART}")


def dtypes_of(
    products: Sequence[SecondProduct], plain: Any, count: int
) -> dict[Var, ProductDtypes]:
    """Checks the second products. `plain` is the epilogue's jaxpr for `count` rounded products."""
    dots = [product.eqn for product in products]
    if plain is not None:
        flat = with_calls_inlined(plain)
        found = second_products_in(flat.equations, flat.inputs[:count])
        dots = found if len(found) == len(dots) else dots
    return {own.result: _checked(own, dot) for own, dot in zip(products, dots, strict=True)}


def _checked(product: SecondProduct, dot: JaxprEqn) -> ProductDtypes:
    sizes = dict(zip(product.factor_axes, aval_of(product.factor).shape, strict=True))
    found = chained_dtypes(dot, sizes.get(product.width, 1), "columns")
    if isinstance(found, Refusal):
        raise cannot_fuse(product.eqn, f"it {found.reason}")
    return found


def chained_dtypes(dot: JaxprEqn, width: Any, unit: str) -> ProductDtypes | Refusal:
    """Returns the dtypes in which a chain runs a dot, whose factors are so many units wide."""
    a, b, result = (aval_of(atom).dtype for atom in (*dot.invars, *dot.outvars))
    # A mask is exact in the other factor's dtype.
    floats = [dtype for dtype in (a, b) if dtype != jnp.bool_] or [result]
    precision = dot.params["precision"] or "default"
    common = _ROUNDED_BY.get(precision, floats[0] if len(set(floats)) == 1 else FLOAT32)
    reason = None
    try:
        if not {*floats, result} <= set(_DTYPES):
            reason = f"multiplies {a} by {b} into {result}, not bfloat16, float16 or float32"
        elif not may_use_tf32(precision, common, common):
            reason = "asks that its precision is 'highest', and chained products run in TF32"
    except ValueError:
        reason = f"has the algorithm {precision}, which chained products do not"
    if isinstance(width, int) and width > WIDEST:
        reason = reason or f"has {width} {unit}, which is more than {WIDEST}"
    return Refusal("dot_general", reason) if reason else ProductDtypes(common, result)


def check_config(spec: ChainSpec, inputs: Sequence[Any]) -> None:
    """Raises ValueError, on every backend, if the kernel cannot follow the call's config."""
    config, avals = spec.config, list(map(jax.typeof, inputs))
    followed = {name: getattr(config, name) for name in ("tile_m", "tile_n", "stages", "split_k")}
    if config != GemmConfig(**followed):
        raise ValueError(
            f"config is {config}, but chained products take only {', '.join(followed)}."
        )
    has_kernel = all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape)
    if has_kernel and config != GemmConfig():
        plans = plans_for(spec.without_rules(), shard_types(spec, avals), H100)
        if not all(plan.follows_config for plan in plans):
            raise ValueError(
                f"config is {config}, which does not fit these chained products. They take a "
                "tile_m of 64, 128 or 192, a tile_n that is a multiple of 16 and up to 16 stages, "
                "if the registers and the shared memory can hold those."
            )
