"""Rewrites a jaxpr, and those inside it, with the kernels that were chosen."""

import graphlib
import heapq
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._epilogue.graph import Atom, needed_for, variables
from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._fusion.choice import choose_kernel
from jax_cutlass._fusion.dataflow import Dataflow
from jax_cutlass._fusion.equations import is_on_host, is_ordinary
from jax_cutlass._fusion.inline import Inliner, open_jaxpr, with_body
from jax_cutlass._fusion.kernel import Kernel
from jax_cutlass._fusion.memory import Memory
from jax_cutlass._fusion.reasons import with_reason
from jax_cutlass._fusion.sites import is_product
from jax_cutlass._fusion.walk import equations_in
from jax_cutlass._kernels.device import H100, Device, target_device
from jax_cutlass._primitive.core import gemm_p

# The parameters that hold ordinary programs. Those of others, as of pallas_call, are left alone.
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}

# JAX compiles a jitted function once for each jaxpr, so one jaxpr must always become the same one.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Device | None, Any]] = weakref.WeakKeyDictionary()


def tuned_device() -> Device | None:
    """The GPU to estimate gains for, or None on an accelerator that our estimates do not fit."""
    device = target_device()
    if device is None:
        return H100 if jax.default_backend() == "cpu" else None
    return device if device.capability == H100.capability else None


def rewrite(jaxpr: Any, device: Device | None) -> Any:
    if not any(map(is_product, equations_in(jaxpr))):
        return jaxpr
    known = _REWRITTEN.setdefault(jaxpr, {})
    if device not in known:
        known[device] = _rewritten(jaxpr, device)
    return known[device]


def _rewritten(jaxpr: Any, device: Device | None) -> Any:
    inner = open_jaxpr(jaxpr)
    equations, outputs = inner.eqns, inner.outvars
    # A lone jitted call stays one, so that it is still compiled as a whole when called eagerly.
    if len(equations) > 1 or any(map(is_product, equations)):
        inliner = Inliner()
        for eqn in equations:
            inliner.add(eqn)
        outputs = inliner.renamed(outputs)
        equations = needed_for(outputs, inliner.equations)
    equations = [_with_bodies_rewritten(eqn, device) for eqn in equations]

    kernels: list[Kernel] = []
    if device is None:
        reasons = dict.fromkeys(filter(is_product, equations), "fuse is tuned only for sm_90")
    else:
        kernels, reasons = _decide(Dataflow(equations, outputs), device)
    replaced = {
        eqn: with_reason(eqn, reason)
        for eqn, reason in reasons.items()
        if eqn.primitive is not gemm_p
    }
    equations = [replaced.get(eqn, eqn) for eqn in equations]
    return with_body(jaxpr, *_with_kernels(equations, outputs, kernels))


def _with_bodies_rewritten(eqn: JaxprEqn, device: Device | None) -> JaxprEqn:
    if eqn.primitive.name not in _BODIES or is_on_host(eqn):
        return eqn
    params = dict(eqn.params)
    for name in _BODIES[eqn.primitive.name]:
        if isinstance(params[name], tuple):
            params[name] = tuple(rewrite(body, device) for body in params[name])
        else:
            params[name] = rewrite(params[name], device)
    return eqn.replace(params=params)


def _decide(flow: Dataflow, device: Device) -> tuple[list[Kernel], dict[JaxprEqn, str]]:
    """The kernels, and why the other products stay as they are."""
    kernels, reasons = [], dict(flow.refusals)
    memory = Memory(flow)
    for stage, region in enumerate(flow.regions):
        choice = choose_kernel(flow, memory, region, device)
        memory.finish_stage(stage, choice.stored)
        if choice.kernel is None:
            reasons |= dict.fromkeys(region.site.equations, choice.reason)
        else:
            kernels.append(choice.kernel)
    return kernels, reasons


def _with_kernels(
    equations: Sequence[JaxprEqn], outputs: Sequence[Atom], kernels: Sequence[Kernel]
) -> tuple[Sequence[JaxprEqn], Sequence[Atom]]:
    """Makes each kernel the definition of its outputs."""
    if not kernels:
        return equations, outputs
    # An equation with a kernel's inputs and outputs stands for it until its place is known.
    stand_ins: dict[JaxprEqn, JaxprEqn] = {}
    bodies = {}
    for kernel in kernels:
        first = kernel.site.equations[0]
        stand_in = stand_ins[first] = first.replace(
            invars=[source.atom for source in kernel.inputs],
            outvars=[output.var for output in kernel.outputs],
        )
        bodies[stand_in] = trace_kernel(kernel)
    taken = {var for stand_in in bodies for var in stand_in.outvars}
    taken.update(var for kernel in kernels for var in kernel.site.outputs)
    remaining = [
        stand_ins.get(eqn, eqn)
        for eqn in equations
        if eqn in stand_ins or taken.isdisjoint(eqn.outvars)
    ]
    inliner = Inliner()
    for eqn in needed_for(outputs, list(_in_order(remaining))):
        if eqn in bodies:
            inliner.add_call(eqn, bodies[eqn])
        else:
            inliner.add(eqn)
    return inliner.equations, inliner.renamed(outputs)


def trace_kernel(kernel: Kernel) -> Any:
    first = kernel.site.equations[0]
    mesh = aval_of(first.outvars[0]).sharding.mesh
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with first.ctx.manager:
        return jax.make_jaxpr(kernel.call, axis_env=axes)(*(s.atom.aval for s in kernel.inputs))


def _in_order(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Delays each equation until its inputs exist, and keeps effects in their order."""
    places: dict[Var, int] = {var: i for i, eqn in enumerate(equations) for var in eqn.outvars}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    last_effect: list[int] = []
    for place, eqn in enumerate(equations):
        sorter.add(place, *(places[var] for var in variables(eqn.invars) if var in places))
        if not is_ordinary(eqn):
            sorter.add(place, *last_effect)
            last_effect = [place]
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        place = heapq.heappop(ready)
        sorter.done(place)
        yield equations[place]
