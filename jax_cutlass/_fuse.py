"""`fuse`: our kernels in a function that nobody edited."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_cutlass._fusion.pipeline import rewrite_program, tuned_device
from jax_cutlass._fusion.tracing import as_pytree, call_transformed

P = ParamSpec("P")
T = TypeVar("T")


def fuse(f: Callable[P, T]) -> Callable[P, T]:
    """Rewrites `f`'s dots, and what follows them, to our kernels wherever that should be faster.

    Shapes, dtypes and random bits stay. Values and gradients differ only by rounding. It fuses
    most when it sees both passes, and like `jax.grad` it belongs under `jax.jit`:

        step = jax.jit(fuse(jax.value_and_grad(loss)))

    Args:
        f: A function that JAX can trace. The arrays among its arguments are traced, and anything
            else reaches it unchanged.

    Returns:
        A function that takes and returns what `f` does.
    """
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function. Write fuse(f)(x).")

    # A module stays a pytree, so that transformations still find its parameters.
    if not jax.tree_util.all_leaves([module := as_pytree(f)]):
        return jax.tree_util.Partial(_call_fused, module)

    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_fused(f, *args, **kwargs)

    return fused


def _call_fused(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    transform = functools.partial(rewrite_program, device=tuned_device())
    return call_transformed(f, transform, args, kwargs)
