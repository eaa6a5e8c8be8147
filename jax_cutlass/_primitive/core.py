"""The primitive, its abstract evaluation and its eager call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jax_cutlass._base.compat.interpreters import DefinedPrimitive
from jax_cutlass._base.compat.rules import apply_eagerly
from jax_cutlass._base.dtypes import allowing
from jax_cutlass._base.labels import Axes
from jax_cutlass._base.placement import fully_summed, varying_axes, varying_over, varying_type
from jax_cutlass._primitive.gemm_spec import GemmSpec, result_shape
from jax_cutlass._primitive.sharding.assignment import result_shardings

T = TypeVar("T")


gemm_p = DefinedPrimitive("cutlass_gemm")


def in_own_dtypes(rule: Callable[..., T]) -> Callable[..., T]:
    """Lets a rule that takes `spec=` compute in 64 bits if the epilogue does."""

    @functools.wraps(rule)
    def wrapped(*arguments: Any, spec: Any) -> T:
        with allowing(node.dtype for node in spec.program.nodes):
            return rule(*arguments, spec=spec)

    return wrapped


def gemm(spec: GemmSpec, *inputs: Any) -> Sequence[jax.Array]:
    """Binds the primitive. In `shard_map`, the results vary over the axes that any input does."""
    varying = varying_axes(map(jax.typeof, inputs))
    values, group_sizes, scales, operands = spec.named(list(map(fully_summed, inputs)))
    factors = [varying_over(factor, varying) for factor in values]
    return gemm_p.bind(*factors, *group_sizes, *scales, *operands, spec=spec)


def abstract_results(*avals: ShapedArray, spec: GemmSpec) -> list[ShapedArray]:
    sizes = spec.sizes([aval.shape for aval in avals])
    shardings = result_shardings(spec, avals)
    return [
        ShapedArray(
            result_shape(result, sizes),
            dtype,
            sharding=sharding,
            manual_axis_type=avals[0].manual_axis_type,
        )
        for result, dtype, sharding in zip(spec.results, spec.result_dtypes, shardings, strict=True)
    ]


gemm_p.def_abstract_eval(in_own_dtypes(abstract_results))


def product_type(bare: GemmSpec, factors: Sequence[Any], axes: Axes) -> ShapedArray:
    """The type of a bare product, with the axes of size 1 that `axes` gives it."""
    avals = [jax.typeof(factor) for factor in factors]
    (aval,) = abstract_results(*avals, spec=bare)
    sizes, entries = iter(aval.shape), iter(aval.sharding.spec)
    sharding = PartitionSpec(*(None if label is None else next(entries, None) for label in axes))
    return varying_type(aval, varying_axes(avals)).update(
        shape=tuple(1 if label is None else next(sizes) for label in axes),
        sharding=aval.sharding.update(spec=sharding),
    )


@gemm_p.def_impl
@in_own_dtypes
def _run_eagerly(*inputs: Any, spec: GemmSpec) -> Sequence[jax.Array]:
    # Without its rules a program compares by structure, so a fresh lambda compiles nothing.
    return apply_eagerly(gemm_p, *inputs, spec=spec.without_rules())
