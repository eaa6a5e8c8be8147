"""Runs the passes over a jaxpr, and over those inside it."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import is_on_host, map_bodies, open_jaxpr
from jax_cutlass._base.dtypes import allowing
from jax_cutlass._base.jaxprs import dtypes_in, equations_in, with_body
from jax_cutlass._fusion.analysis.surroundings import Surroundings
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.passes.move_reshapes import move_reshapes
from jax_cutlass._fusion.passes.share_buffers import share_buffers
from jax_cutlass._fusion.passes.split_weights import split_weights
from jax_cutlass._fusion.passes.take_dots import take_dots
from jax_cutlass._kernels.device import H100, Device
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._runtime.devices import target_device

# JAX compiles a jitted function once for each jaxpr, so one jaxpr must always become the same one.
_REWRITTEN: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def _passes() -> list[Callable[[Body], Body]]:
    return [inline_calls, _rewrite_nested, move_reshapes, split_weights, take_dots, share_buffers]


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
        inner = open_jaxpr(jaxpr)
        body = Body(inner.eqns, inner.outvars, surroundings, device)
        for run_pass in _passes():
            body = run_pass(body)
        known[device, surroundings] = with_body(jaxpr, body.equations, body.outputs)
    return known[device, surroundings]


def _rewrite_nested(body: Body) -> Body:
    """Gives the body of each loop, branch and remaining call a run of the passes of its own."""

    def rewritten(eqn: JaxprEqn) -> JaxprEqn:
        surroundings = body.surroundings.inside(eqn)
        return map_bodies(eqn, lambda jaxpr: _rewrite(jaxpr, body.device, surroundings))

    return body.with_equations([e if is_on_host(e) else rewritten(e) for e in body.equations])
