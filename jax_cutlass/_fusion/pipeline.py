"""Runs the passes over a jaxpr, and over those inside it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jax_cutlass._base.collector import without_collections
from jax_cutlass._base.compat.equations import (
    as_part_of,
    constants_of,
    is_on_host,
    map_bodies,
    open_jaxpr,
    replace_equations,
    with_constants_as_inputs,
)
from jax_cutlass._base.dtypes import allowing
from jax_cutlass._base.jaxprs import dtypes_in, equations_in, once_for_each_jaxpr, with_body
from jax_cutlass._fusion.analysis.float8_exceptions import with_exceptions_noted
from jax_cutlass._fusion.analysis.outer_program import OuterProgram
from jax_cutlass._fusion.passes.across_calls import follow_routes, rewrite_across_calls
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.choose_float8 import choose_float8
from jax_cutlass._fusion.passes.choose_residuals import choose_residuals
from jax_cutlass._fusion.passes.count_routes import count_routes
from jax_cutlass._fusion.passes.divide_products import divide_products
from jax_cutlass._fusion.passes.drop_names import has_names, without_names
from jax_cutlass._fusion.passes.finish_chains import finish_chains
from jax_cutlass._fusion.passes.inline_calls import inline_calls, with_constants_hoisted
from jax_cutlass._fusion.passes.join_sums import join_sums
from jax_cutlass._fusion.passes.make_dots_explicit import make_dots_explicit
from jax_cutlass._fusion.passes.move_scalars import move_scalars
from jax_cutlass._fusion.passes.open_checkpoints import open_checkpoints
from jax_cutlass._fusion.passes.pair_calls import pair_calls
from jax_cutlass._fusion.passes.quantize_in_epilogues import quantize_in_epilogues
from jax_cutlass._fusion.passes.read_quantized import read_quantized
from jax_cutlass._fusion.passes.release_factors import release_factors
from jax_cutlass._fusion.passes.repeat_lone_rows import repeat_lone_rows
from jax_cutlass._fusion.passes.save_float8 import save_float8
from jax_cutlass._fusion.passes.share_buffers import share_buffers
from jax_cutlass._fusion.passes.share_quantizers import share_quantizers
from jax_cutlass._fusion.passes.shorten_top_k import shorten_top_k
from jax_cutlass._fusion.passes.simplify import simplify
from jax_cutlass._fusion.passes.skip_filling import skip_filling
from jax_cutlass._fusion.passes.store_factors import store_factors
from jax_cutlass._fusion.passes.take_chains import take_batched_chains, take_other_chains
from jax_cutlass._fusion.passes.take_dots import take_dots
from jax_cutlass._fusion.passes.take_statistics import take_statistics
from jax_cutlass._fusion.passes.use_pieces import use_pieces
from jax_cutlass._fusion.passes.widen_custom_losses import widen_custom_losses
from jax_cutlass._fusion.pricing.policy import Policy, Take
from jax_cutlass._kernels.device import H100
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.final_program import standing_for
from jax_cutlass._primitive.float8.quantizer import quantize_p
from jax_cutlass._primitive.lowering.together import expect_together
from jax_cutlass._report.places import Place, current_place
from jax_cutlass._report.products import quantizes
from jax_cutlass._runtime.devices import target_device
from jax_cutlass._runtime.xla_flags import uses_triton_gemms


@once_for_each_jaxpr
def _run_passes(jaxpr: Any, policy: Policy, outer: OuterProgram) -> Any:
    passes: list[Callable[[Body], Body]] = [
        inline_calls,
        make_dots_explicit,
        simplify,
        repeat_lone_rows,
        follow_routes,
        rewrite_across_calls,
        choose_residuals,
        _rewrite_nested,
        save_float8,
        _widen_custom_losses,
        move_scalars,
        read_quantized,
        choose_float8,
        share_quantizers,
        take_batched_chains,
        take_statistics,
        take_other_chains,
        divide_products,
        join_sums,
        take_dots,
        pair_calls,
        count_routes,
        shorten_top_k,
        finish_chains,
        share_buffers,
        store_factors,
        release_factors,
        use_pieces,
        quantize_in_epilogues,
        open_checkpoints,
        skip_filling,
    ]
    inner = open_jaxpr(jaxpr)
    body = Body(inner.eqns, inner.outvars, outer, policy, constants_of(jaxpr))
    for run_pass in passes:
        body = run_pass(body)
    return with_body(jaxpr, body.equations, body.outputs)


def policy_for(
    take: Take | None, float8: bool | Take = False, *, expects_gradient: bool = False
) -> Policy:
    """Returns the policy for the attached GPU. A CPU gets an H100's, so tests can run anywhere."""
    device = target_device() or (H100 if jax.default_backend() == "cpu" else None)
    if device is None or not device.has_kernels:
        return Policy(H100, is_tuned=False)
    is_tuned = device.capability == H100.capability
    return Policy(device, is_tuned, take, uses_triton_gemms(), expects_gradient, float8)


def rewrite_program(jaxpr: Any, policy: Policy) -> Any:
    """Rewrites a jaxpr. A lone `jit` call stays one, so an eager caller runs one program."""
    inner = open_jaxpr(jaxpr)
    if [eqn.primitive.name for eqn in inner.eqns] != ["jit"] or is_on_host(inner.eqns[0]):
        return _rewrite_equations(jaxpr, policy)
    with as_part_of(inner.eqns[0]):
        place = current_place()
        call = map_bodies(inner.eqns[0], lambda body: _rewrite_called(body, policy, place))
    return replace_equations(jaxpr, [call], inner.outvars)


@once_for_each_jaxpr
def _rewrite_called(jaxpr: Any, policy: Policy, _: Place) -> Any:
    """Rewrites the body of a `jit`. The last argument is the current place, which records show."""
    return rewrite_program(jaxpr, policy) if any(map(is_product, equations_in(jaxpr))) else jaxpr


def _rewrite_equations(jaxpr: Any, policy: Policy) -> Any:
    """Rewrites a whole program, in a way that a later `grad` can still transform."""
    with allowing(dtypes_in(jaxpr)):
        jaxpr = with_constants_hoisted(jaxpr)
        jaxpr = jaxpr if policy.float8 is False else with_exceptions_noted(jaxpr)
    jaxpr = without_names(jaxpr, is_differentiated=policy.expects_gradient)
    has_float8 = policy.float8 is not False or any(map(quantizes, equations_in(jaxpr)))
    if policy.expects_gradient or not (has_float8 or has_names(jaxpr)):
        return _rewrite_whole(jaxpr, policy)

    # No `grad` is in sight, but one may still come, as around a `jit`.
    cautious = replace(policy, expects_gradient=has_float8)
    made = (var for eqn in equations_in(jaxpr) for var in eqn.outvars)
    values = (*constants_of(jaxpr), *open_jaxpr(jaxpr).invars, *made)
    if not all(type(var.aval) is ShapedArray for var in values):
        # JAX cannot find a reference inside a primitive of ours.
        return _rewrite_whole(jaxpr, cautious)
    final = _rewrite_whole(without_names(jaxpr, is_differentiated=False, is_final=True), policy)
    if not has_names(jaxpr) and not any(e.primitive is quantize_p for e in equations_in(final)):
        return final
    return standing_for(final, lambda: _rewrite_whole(with_constants_as_inputs(jaxpr), cautious))


def _rewrite_whole(jaxpr: Any, policy: Policy) -> Any:
    with allowing(dtypes_in(jaxpr)), without_collections():
        rewritten = _rewrite(jaxpr, policy, OuterProgram.of_program(jaxpr))
    expect_together(equations_in(rewritten))
    return rewritten


def _rewrite(jaxpr: Any, policy: Policy, outer: OuterProgram) -> Any:
    if not any(map(is_product, equations_in(jaxpr))):
        return jaxpr
    if policy.take is None and not callable(policy.float8):
        # Only records have scopes. Without them, layers that share a jaxpr share its rewrite.
        outer = replace(outer, place=replace(outer.place, scopes=()))
    return _run_passes(jaxpr, policy, outer)


def _widen_custom_losses(body: Body) -> Body:
    inside = body.outer.in_a_call()

    def rewrite(jaxpr: Any) -> Any:
        return _rewrite(without_names(jaxpr, is_differentiated=False), body.policy, inside)

    return widen_custom_losses(body, rewrite)


def _rewrite_nested(body: Body) -> Body:
    """Gives the body of each loop, branch and remaining call a run of the passes of its own."""

    def rewritten(eqn: JaxprEqn) -> JaxprEqn:
        return map_bodies(eqn, lambda jaxpr: _rewrite(jaxpr, body.policy, body.outer.inside(eqn)))

    return body.with_changed({eqn: rewritten(eqn) for eqn in body.equations if not is_on_host(eqn)})
