"""Explains the error from a custom derivative that closes over one of a fused function's values.

JAX traces such a rule only when it differentiates. Under `grad(fuse(f))` the trace of `f` has ended
by then, and JAX's own message blames a side effect.
"""

from collections.abc import Callable
from typing import Any

from jax.errors import UnexpectedTracerError

from jax_cutlass._base.compat.equations import open_jaxpr, replace_equations, wrap_backward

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
    inner = open_jaxpr(jaxpr)
    equations = [wrap_backward(eqn, explaining_closures) for eqn in inner.eqns]
    return replace_equations(jaxpr, equations, inner.outvars)
