"""`fuse`: our kernels in a function that nobody edited."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_cutlass._base.compat.jitted import is_jitted, jitted_again, runs_eagerly
from jax_cutlass._calls.tracing import as_pytree, call_transformed
from jax_cutlass._fusion.pipeline import policy_for, rewrite_program
from jax_cutlass._fusion.pricing.policy import Take

P = ParamSpec("P")
T = TypeVar("T")

# For each jitted function and pair of options: the same `jit` around the fused function.
_JITTED: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], Callable[..., Any]]] = (
    weakref.WeakKeyDictionary()
)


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
            It leaves alone the products around a softmax, those that lead to a choice such as
            `top_k`, one-hot products, an optimizer's, and those that ask for a precision. It may
            also be a function as `take` is, whose True overrides those exceptions.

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

    # A module stays a pytree, so that transformations still find its parameters.
    if not jax.tree_util.all_leaves([module := as_pytree(f)]):
        call = (
            _PLAIN_CALLS[float8]
            if take is None and isinstance(float8, bool)
            else functools.partial(_call_fused, take, float8)
        )
        return jax.tree_util.Partial(call, module)
    return _fused_function(take, float8, f)


def _call_fused(
    take: Take | None, float8: bool | Take, f: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    if is_jitted(f) and runs_eagerly():
        return _fused_inside_its_jit(f, take, float8)(*args, **kwargs)

    def transform(jaxpr: Any, is_differentiated: bool) -> Any:
        return rewrite_program(jaxpr, policy_for(take, float8, expects_gradient=is_differentiated))

    return call_transformed(f, transform, args, kwargs)


def _fused_inside_its_jit(f: Any, take: Take | None, float8: bool | Take) -> Callable[..., Any]:
    """Lets a call of a jitted function dispatch, cache and donate as it does without `fuse`."""
    # The options need not be hashable. The function that is stored keeps them alive.
    known, key = _JITTED.setdefault(f, {}), (id(take), id(float8))
    if key not in known:
        known[key] = jitted_again(f, functools.partial(_fused_function, take, float8))
    return known[key]


def _fused_function(take: Take | None, float8: bool | Take, f: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_fused(take, float8, f, *args, **kwargs)

    return fused


# Fusing a module again then gives an equal pytree, which `jit` need not trace again.
_PLAIN_CALLS = {flag: functools.partial(_call_fused, None, flag) for flag in (False, True)}
