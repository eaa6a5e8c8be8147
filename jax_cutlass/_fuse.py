"""`fuse`: our kernels in a function that nobody edited."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_cutlass._fusion.pipeline import policy_for, rewrite_program
from jax_cutlass._fusion.pricing.policy import Take
from jax_cutlass._fusion.tracing import as_pytree, call_transformed

P = ParamSpec("P")
T = TypeVar("T")


def fuse(f: Callable[P, T], *, take: Take | None = None) -> Callable[P, T]:
    """Rewrites `f`'s dots, and what follows them, to our kernels wherever that should be faster.

    Shapes, dtypes and random bits stay. Values and gradients differ only by rounding. It fuses
    most when it sees both passes, and like `jax.grad` it belongs under `jax.jit`:

        step = jax.jit(fuse(jax.value_and_grad(loss)))

    Args:
        f: A function that JAX can trace. The arrays among its arguments are traced, and anything
            else reaches it unchanged.
        take: Overrides the cost model. It gets the record that `explain` would give if a dot were
            taken, and returns True to take it, False to leave it, or None to let the model decide.

    Returns:
        A function that takes and returns what `f` does.
    """
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function. Write fuse(f)(x).")
    if take is not None and not callable(take):
        raise TypeError(f"take is {take!r}, but must be a function, such as lambda gemm: True.")
    call = _call_fused if take is None else functools.partial(_call_taking, take)

    # A module stays a pytree, so that transformations still find its parameters.
    if not jax.tree_util.all_leaves([module := as_pytree(f)]):
        return jax.tree_util.Partial(call, module)

    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        return call(f, *args, **kwargs)

    return fused


def _call_fused(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return _call_taking(None, f, *args, **kwargs)


def _call_taking(take: Take | None, f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    def transform(jaxpr: Any, is_differentiated: bool) -> Any:
        return rewrite_program(jaxpr, policy_for(take, expects_gradient=is_differentiated))

    return call_transformed(f, transform, args, kwargs)
