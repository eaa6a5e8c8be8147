"""`fuse`: our kernels in a function that nobody edited."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_cutlass._fusion.pipeline import policy_for, rewrite_program
from jax_cutlass._fusion.pricing.policy import Take
from jax_cutlass._fusion.tracing import as_pytree, call_transformed

P = ParamSpec("P")
T = TypeVar("T")


def fuse(
    f: Callable[P, T], *, take: Take | None = None, float8: bool | Take = False
) -> Callable[P, T]:
    """Rewrites `f`'s dots, and what follows them, to our kernels wherever that should be faster.

    Shapes, dtypes and random bits stay. Without `float8`, values and gradients differ only by
    rounding. It fuses most when it sees both passes, and like `jax.grad` it belongs under `jit`:

        step = jax.jit(fuse(jax.value_and_grad(loss)))

    Args:
        f: A function that JAX can trace. The arrays among its arguments are traced, and anything
            else reaches it unchanged.
        take: Overrides the cost model. It gets the record that `explain` would give if a dot were
            taken, and returns True to take it, False to leave it, or None to let the model decide.
        float8: True multiplies in float8, forward and backward, wherever that should be faster.
            It leaves alone the products around a softmax, and those that ask for a precision. It
            may also be a function as `take` is, whose True overrides those exceptions.

    Returns:
        A function that takes and returns what `f` does.
    """
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function. Write fuse(f)(x).")
    if take is not None and not callable(take):
        raise TypeError(f"take is {take!r}, but must be a function, such as lambda gemm: True.")
    if not callable(float8):
        if not isinstance(float8, bool | np.bool_):
            raise TypeError(f"float8 is {float8!r}, but must be True, False or a function.")
        float8 = bool(float8)
    call = (
        _PLAIN_CALLS[float8]
        if take is None and isinstance(float8, bool)
        else functools.partial(_call_fused, take, float8)
    )

    # A module stays a pytree, so that transformations still find its parameters.
    if not jax.tree_util.all_leaves([module := as_pytree(f)]):
        return jax.tree_util.Partial(call, module)

    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        return call(f, *args, **kwargs)

    return fused


def _call_fused(
    take: Take | None, float8: bool | Take, f: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    def transform(jaxpr: Any, is_differentiated: bool) -> Any:
        return rewrite_program(jaxpr, policy_for(take, float8, expects_gradient=is_differentiated))

    return call_transformed(f, transform, args, kwargs)


# Fusing a module again then gives an equal pytree, which `jit` need not trace again.
_PLAIN_CALLS = {flag: functools.partial(_call_fused, None, flag) for flag in (False, True)}
