"""Rewrites a jaxpr, and those inside it, with the kernels that were chosen."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import is_on_host, map_bodies, open_jaxpr
from jax_cutlass._base.dtypes import allowing
from jax_cutlass._base.jaxprs import dtypes_in, equations_in, needed_for, variables, with_body
from jax_cutlass._fusion.choice import Choice, choose_kernel
from jax_cutlass._fusion.dataflow import Dataflow
from jax_cutlass._fusion.inline import plain_call_inliner
from jax_cutlass._fusion.kernel import agreeing_on_rounding
from jax_cutlass._fusion.memory import Memory
from jax_cutlass._fusion.regroup import Regrouping, regroupings
from jax_cutlass._fusion.reuse import with_reuse
from jax_cutlass._fusion.splice import Replacement, splice
from jax_cutlass._fusion.surroundings import Surroundings
from jax_cutlass._fusion.xla import dot_call, pass_seconds
from jax_cutlass._kernels.device import H100, Device
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.reasons import with_reason
from jax_cutlass._runtime.devices import target_device

# JAX compiles a jitted function once for each jaxpr, so one jaxpr must always become the same one.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def tuned_device() -> Device | None:
    """The GPU to estimate gains for, or None on an accelerator that our estimates do not fit."""
    device = target_device()
    if device is None:
        return H100 if jax.default_backend() == "cpu" else None
    return device if device.capability == H100.capability else None


def rewrite_program(jaxpr: Any, device: Device | None) -> Any:
    with allowing(dtypes_in(jaxpr)):
        return _rewrite(jaxpr, device, Surroundings.of_program(jaxpr))


def _rewrite(jaxpr: Any, device: Device | None, surroundings: Surroundings) -> Any:
    if not any(map(is_product, equations_in(jaxpr))):
        return jaxpr
    known = _REWRITTEN.setdefault(jaxpr, {})
    if (device, surroundings) not in known:
        known[device, surroundings] = _rewritten(jaxpr, device, surroundings)
    return known[device, surroundings]


def _rewritten(jaxpr: Any, device: Device | None, surroundings: Surroundings) -> Any:
    inner = open_jaxpr(jaxpr)
    equations, outputs = inner.eqns, inner.outvars
    # A lone jitted call stays one, so that it is still compiled as a whole when called eagerly.
    if len(equations) > 1 or any(map(is_product, equations)):
        inliner = plain_call_inliner()
        for eqn in equations:
            inliner.add(eqn)
        outputs = inliner.renamed(outputs)
        equations = needed_for(outputs, inliner.equations)
    equations = [_with_bodies_rewritten(eqn, device, surroundings) for eqn in equations]
    if device is None:
        reasons = dict.fromkeys(filter(is_product, equations), "fuse is tuned only for sm_90")
        return with_body(jaxpr, _with_reasons(equations, reasons), outputs)

    flow, choices = _decide_regrouped(Dataflow(equations, outputs, surroundings), device)
    reasons = dict(flow.refusals)
    for region, choice in zip(flow.regions, choices, strict=True):
        if choice.kernel is None:
            reasons |= dict.fromkeys(region.site.equations, choice.reason)
    replacements = [
        Replacement(
            kernel.site.equations[0],
            kernel.call,
            [source.atom for source in kernel.inputs],
            [output.var for output in kernel.outputs],
        )
        for kernel in agreeing_on_rounding(flow, [c.kernel for c in choices if c.kernel])
    ]
    spliced = splice(_with_reasons(flow.equations, reasons), flow.results, replacements)
    outputs = spliced.renamed(flow.results)
    return with_body(jaxpr, with_reuse(spliced.equations, outputs, surroundings.stacked), outputs)


def _with_bodies_rewritten(
    eqn: JaxprEqn, device: Device | None, surroundings: Surroundings
) -> JaxprEqn:
    if is_on_host(eqn):
        return eqn
    return map_bodies(eqn, lambda body: _rewrite(body, device, surroundings.inside(eqn)))


def _with_reasons(equations: Sequence[JaxprEqn], reasons: dict[JaxprEqn, str]) -> list[JaxprEqn]:
    return [
        with_reason(eqn, reasons[eqn]) if eqn in reasons and eqn.primitive is not gemm_p else eqn
        for eqn in equations
    ]


def _decide(flow: Dataflow, device: Device) -> list[Choice]:
    memory, choices = Memory(flow), []
    for stage, region in enumerate(flow.regions):
        choices.append(choose_kernel(flow, memory, region, device))
        residuals = 0 if choices[-1].kernel else dot_call(flow, memory, region).residuals
        memory.finish_stage(stage, choices[-1].stored, residuals > 0)
    return choices


def _decide_regrouped(original: Dataflow, device: Device) -> tuple[Dataflow, list[Choice]]:
    """Tries every regrouping, and then keeps those that led to a gain."""

    def decide(
        tried: Sequence[Regrouping],
    ) -> tuple[Dataflow, list[Choice], list[Regrouping]]:
        if not tried:
            return original, _decide(original, device), []
        spliced = splice(original.equations, original.results, [new.replacement for new in tried])
        flow = Dataflow(spliced.equations, spliced.renamed(original.results), original.surroundings)
        choices = _decide(flow, device)

        def pays(new: Regrouping) -> bool:
            stages = {
                flow.stage(var) for var in variables(spliced.renamed(new.replacement.outputs))
            }
            copying = pass_seconds(2 * new.copied_bytes, device) if new.copied_bytes else 0
            return sum(choices[stage].gain for stage in stages) > copying

        return flow, choices, list(filter(pays, tried))

    everything = list(regroupings(original))
    flow, choices, paying = decide(everything)
    return (flow, choices) if len(paying) == len(everything) else decide(paying)[:2]
