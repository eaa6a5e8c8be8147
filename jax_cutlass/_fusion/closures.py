"""Explains the error from a custom derivative that closes over one of a fused function's values.

JAX traces such a rule only when it differentiates. Under `grad(fuse(f))` the trace of `f` has ended
by then, and JAX's own message blames a side effect.
"""

from collections.abc import Callable
from typing import Any

from jax.errors import UnexpectedTracerError
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jax_cutlass._fusion.inline import with_body

_MESSAGE = (
    "A custom_vjp or custom_jvp rule closes over a value of a function under fuse, and is being "
    "differentiated from outside fuse. As under jax.jit, that value no longer exists. Write "
    "fuse(jax.grad(f)) in place of jax.grad(fuse(f)), or pass the value to the rule as an argument."
)


def explaining_closures(function: Callable[..., Any]) -> Callable[..., Any]:
    def explained(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except UnexpectedTracerError as error:
            raise UnexpectedTracerError(_MESSAGE) from error

    return explained


def with_closures_explained(jaxpr: Any) -> Any:
    """Covers the backward functions, which run after the fused function has returned."""

    def explained(eqn: JaxprEqn) -> JaxprEqn:
        backward = eqn.params["bwd"]
        function = explaining_closures(backward.call_wrapped)
        wrapped = linear_util.wrap_init(function, debug_info=backward.debug_info)
        return eqn.replace(params=eqn.params | {"bwd": wrapped})

    is_custom = [eqn.primitive.name == "custom_vjp_call" for eqn in jaxpr.eqns]
    if not any(is_custom):
        return jaxpr
    equations = [explained(e) if flag else e for e, flag in zip(jaxpr.eqns, is_custom, strict=True)]
    return with_body(jaxpr, equations, jaxpr.jaxpr.outvars)
