"""Tells eager calls from traced ones, and knows what `jax.jit` keeps of a function."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn, take_current_trace
from jax.interpreters import partial_eval as pe


def runs_eagerly() -> bool:
    """Whether no `jit`, loop or transformation is tracing the caller."""
    with take_current_trace() as trace:
        return type(trace).__name__ == "EvalTrace"


def is_staged(value: Any) -> bool:
    """Whether a value stands for a variable of a jaxpr, and so has no buffer."""
    return isinstance(value, pe.DynamicJaxprTracer)


def is_jitted(function: Any) -> bool:
    """Whether `jax.jit` itself returned it. A wrapper may have copied the attributes of one."""
    return type(function) is type(jax.numpy.matmul)


def jitted_again(jitted: Any, wrap: Callable[[Any], Any]) -> Callable[..., Any]:
    """For `jax.jit(f, **options)`, returns `jax.jit(wrap(f), **options)`.

    The first one's `clear_cache` then also clears the second.
    """
    again = sys.modules["jax._src.pjit"]._cpp_pjit(wrap(jitted._fun), jitted._jit_info)
    reference, earlier = weakref.ref(jitted), vars(jitted).get("clear_cache")

    def clear_cache() -> None:
        again.clear_cache()
        earlier() if earlier else type(again).clear_cache(reference())

    jitted.clear_cache = clear_cache
    return cast(Callable[..., Any], again)


def donated_places(eqn: JaxprEqn) -> list[int]:
    """The positions of the inputs whose buffers a `jit` call may delete, if it runs eagerly."""
    flags = eqn.params["donated_invars"] if eqn.primitive.name == "jit" else ()
    return [place for place, is_donated in enumerate(flags) if is_donated]
