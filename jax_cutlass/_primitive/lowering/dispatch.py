"""Picks a call's lowering: our kernels or XLA's operations, for the kind of mesh around it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_cutlass._base.compat.lowering import devices_outside_shard_map, platforms_of
from jax_cutlass._base.dtypes import allowing
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.chains import sharding as chain_sharding
from jax_cutlass._primitive.chains.core import chain, chain_p
from jax_cutlass._primitive.chains.custom_call import run_chain
from jax_cutlass._primitive.chains.epilogues import with_epilogues_apart
from jax_cutlass._primitive.chains.reference import in_xla
from jax_cutlass._primitive.chains.spec import ChainSpec
from jax_cutlass._primitive.core import gemm_p, in_own_dtypes
from jax_cutlass._primitive.float8.auto_axes import lower_auto_quantizer
from jax_cutlass._primitive.float8.products import in_float8, keeps_blocks_whole, why_not_in_float8
from jax_cutlass._primitive.float8.quantizer import Quantizer, quantize_p
from jax_cutlass._primitive.float8.results import quantizing_afterwards
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.custom_call import run_kernels
from jax_cutlass._primitive.lowering.in_place import run_in_place
from jax_cutlass._primitive.lowering.local_problem import (
    LocalProblem,
    local_problem,
    problem_in_place,
)
from jax_cutlass._primitive.lowering.misaligned_slices import register_beside_slices
from jax_cutlass._primitive.lowering.quantizing import run_quantizer
from jax_cutlass._primitive.lowering.together import compile_together
from jax_cutlass._primitive.pieces import Call, MisplacedError, pieces_p
from jax_cutlass._primitive.reference import reference
from jax_cutlass._primitive.sharding.allocation import (
    allocate_p,
    allocate_shards,
    lower_auto_allocation,
    zeros,
)
from jax_cutlass._primitive.sharding.assignment import (
    auto_size,
    has_mixed_axes,
    mesh_of,
    partitioned_by_xla,
)
from jax_cutlass._primitive.sharding.auto_axes import lower_auto
from jax_cutlass._primitive.sharding.auto_pieces import lower_auto_pieces
from jax_cutlass._primitive.sharding.explicit_axes import (
    as_divided,
    over_explicit_axes,
    pieces_over_explicit_axes,
)
from jax_cutlass._primitive.sharding.row_entries import (
    lower_auto_entries,
    set_entries,
    set_entries_p,
)
from jax_cutlass._runtime.target import Target, cuda_target


def _device_count(context: Any) -> int:
    """Among how many devices XLA may divide the call."""
    return devices_outside_shard_map(context) or auto_size(mesh_of(context.avals_in))


def _share_of_the_time(
    target: Target, count: int, whole: Callable[[], LocalProblem]
) -> float | None:
    """Estimates one device's seconds over Auto axes, unless no kernel could run the whole call."""
    try:
        return whole().seconds(target.device) / count
    except (MisplacedError, UnfitError):
        return None


def _warn_of_mixed_axes(mesh: Any) -> None:
    warnings.warn(
        f"XLA runs this product, not jax_cutlass: the mesh {mesh} has Auto axes beside Manual "
        "or Explicit ones. Make all of its axes Auto, or none.",
        stacklevel=1,
    )


def _lower(target: Target | None, context: Any, values: Sequence[Any], spec: GemmSpec) -> Any:
    def lower(function: Callable[..., Any], *first: Any) -> Any:
        return mlir.lower_fun(functools.partial(function, *first, spec=spec))(context, *values)

    avals = context.avals_in
    mesh = mesh_of(avals)
    count = _device_count(context)
    if spec.quantizes:
        is_divided = count > 1 and not has_mixed_axes(avals) and not mesh.explicit_axes
        if target and is_divided and _may_cut_blocks(spec, avals, count):
            return _lower_quantizing_shards(target, count, context, values, spec)
        return lower(in_float8)
    has_blocks = any(result.quantized for result in spec.results)
    if has_blocks and not (target and target.device.has_wgmma and count == 1):
        return lower(quantizing_afterwards)
    # XLA's CPU runtime has a bfloat16 product with a float32 result for only some orders of axes.
    widens = "cpu" in platforms_of(context)
    if target is None or any(aval.size == 0 for aval in avals):
        return lower(_in_xla, widens)
    if has_mixed_axes(avals):
        _warn_of_mixed_axes(mesh)
        return lower(_in_xla, widens)
    if mesh.explicit_axes:
        compile_together(target, spec, avals)
        return lower(over_explicit_axes, mesh)
    if count > 1:
        target, facts = target.pinned()
        run = functools.partial(run_kernels, target)
        seconds = _share_of_the_time(target, count, lambda: local_problem(spec, avals))
        return lower_auto(run, repr((vars(spec), facts)), seconds, count, context, values, spec)
    compile_together(target, spec, avals)
    return lower(run_kernels, target)


def _may_cut_blocks(spec: GemmSpec, avals: Sequence[Any], count: int) -> bool:
    return not why_not_in_float8(spec, avals) and not keeps_blocks_whole(spec, avals, {}, count)


def _lower_quantizing_shards(
    target: Target, count: int, context: Any, values: Sequence[Any], spec: GemmSpec
) -> Any:
    """Has XLA divide the call as it would a dot. Each device then forms blocks of its own K."""
    target, facts = replace(target, suspects=frozenset()).pinned()
    run = functools.partial(
        in_float8,
        run=functools.partial(run_kernels, target),
        run_quantizer=functools.partial(run_quantizer, target),
    )
    seconds = _share_of_the_time(target, count, lambda: local_problem(spec, context.avals_in))
    return lower_auto(run, repr((vars(spec), facts)), seconds, count, context, values, spec)


@in_own_dtypes
def _lower_chain(
    target: Target | None, context: Any, values: Sequence[Any], spec: ChainSpec
) -> Any:
    spec, avals, count = spec.without_rules(), context.avals_in, _device_count(context)

    def lower(function: Callable[..., Any], *first: Any) -> Any:
        return mlir.lower_fun(functools.partial(function, *first, spec=spec))(context, *values)

    by_xla = functools.partial(in_xla, widens="cpu" in platforms_of(context))
    if not target or not target.device.has_wgmma or any(aval.size == 0 for aval in avals):
        return lower(by_xla)
    if has_mixed_axes(avals):
        _warn_of_mixed_axes(mesh_of(avals))
        return lower(by_xla)
    if spec.has_epilogue and (count > 1 or mesh_of(avals).explicit_axes):
        # Devices may have to add their sums first.
        return lower(with_epilogues_apart, chain)
    if mesh_of(avals).explicit_axes:
        return lower(chain_sharding.over_explicit_axes, mesh_of(avals))
    if count > 1:
        target, facts = target.pinned()
        run, identity = functools.partial(run_chain, target), repr((vars(spec), facts))
        return chain_sharding.lower_auto_chain(run, identity, count, context, values, spec)
    compile_together(target, spec, avals)
    return lower(run_chain, target)


def _lower_pieces(target: Target | None, context: Any, values: Sequence[Any], **params: Any) -> Any:
    dtypes = (node.dtype for call in params["calls"] for node in call.spec.program.nodes)
    with allowing(dtypes):
        return _lower_calls(target, context, values, **params)


def _lower_calls(
    target: Target | None,
    context: Any,
    values: Sequence[Any],
    calls: Sequence[Call[int]],
    types: Sequence[Any],
) -> Any:
    """Only `hopper` has sums of products, or picks rows. Over Auto axes, none writes in place."""

    def lower(function: Callable[..., Any], *first: Any) -> Any:
        bound = functools.partial(function, *first, calls=calls, types=types)
        return mlir.lower_fun(bound)(context, *values)

    count, mesh = _device_count(context), mesh_of(context.avals_in)
    picks = any(w.picks_from(context.avals_in[w.array].shape) for x in calls for w in x.read)
    needs_hopper = picks or any(call.later_terms for call in calls)
    if (
        not target
        or has_mixed_axes(context.avals_in)
        or (needs_hopper and not target.device.has_wgmma)
        or (picks and count > 1)
    ):
        return lower(pieces_p.spelled_out)
    if mesh.explicit_axes or count == 1:
        compile_together(target, (calls, types), context.avals_in)
        return lower(
            *((pieces_over_explicit_axes, mesh) if mesh.explicit_axes else (run_in_place, target))
        )
    if any(window.axis is not None for call in calls for window in call.results):
        return lower(pieces_p.spelled_out)
    target, facts = replace(target, suspects=frozenset()).pinned()
    runs = functools.partial(run_kernels, target), functools.partial(run_in_place, target)
    identity = repr((vars(calls[0].spec.without_rules()), calls[0].read, len(types), facts))
    whole = functools.partial(problem_in_place, calls[0], context.avals_in, types)
    seconds = _share_of_the_time(target, count, whole)
    return lower_auto_pieces(runs, identity, seconds, count, context, values, *calls)


def _lower_quantizer(
    target: Target | None, context: Any, values: Sequence[Any], quantizer: Quantizer
) -> Any:
    count = _device_count(context)
    function = quantize_p.spelled_out
    if target and count > 1:
        target, facts = target.pinned()
        run, identity = functools.partial(run_quantizer, target), repr((quantizer, facts))
        return lower_auto_quantizer(run, identity, count, context, values, quantizer)
    if target:
        function = functools.partial(run_quantizer, target)
        compile_together(target, quantizer, context.avals_in)
    return mlir.lower_fun(functools.partial(function, quantizer=quantizer))(context, *values)


def _lower_entries(target: Target | None, context: Any, values: Sequence[Any], axis: int) -> Any:
    if target and (count := _device_count(context)) > 1:
        return lower_auto_entries(count, context, values, axis)
    return mlir.lower_fun(functools.partial(set_entries, axis=axis))(context, *values)


def _lower_allocation(
    target: Target | None, context: Any, values: Sequence[Any], types: Sequence[Any]
) -> Any:
    count = devices_outside_shard_map(context) or auto_size(mesh_of(types))
    function = zeros
    if count == 1 or (mesh_of(types).explicit_axes and not has_mixed_axes(types)):
        function = allocate_shards
    elif target and not has_mixed_axes(types):
        return lower_auto_allocation(count, context, values, types)
    return mlir.lower_fun(functools.partial(function, types=types))(context, *values)


def _in_xla(widens: bool, *inputs: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
    inputs = as_divided(spec, inputs)
    return partitioned_by_xla(functools.partial(reference, spec=spec, widens=widens), spec, inputs)


def _lower_product(
    target: Target | None, context: Any, values: Sequence[Any], spec: GemmSpec
) -> Any:
    return in_own_dtypes(_lower)(target, context, values, spec=spec.without_rules())


_RULES: dict[Primitive, Callable[..., Any]] = {
    gemm_p: _lower_product,
    chain_p: _lower_chain,
    pieces_p: _lower_pieces,
    quantize_p: _lower_quantizer,
    allocate_p: _lower_allocation,
    set_entries_p: _lower_entries,
}


def register_target(platform: str | None, find_target: Callable[[], Target | None]) -> None:
    def rule(
        lower: Callable[..., Any],
        context: Any,
        *values: Any,
        suspects: frozenset[int],
        **params: Any,
    ) -> Any:
        target = find_target()
        target = target and replace(target, suspects=suspects)
        return lower(target, context, values, **params)

    for primitive, lower in _RULES.items():
        register_beside_slices(primitive, functools.partial(rule, lower), platform)


register_target(None, lambda: None)
register_target("cuda", cuda_target)
