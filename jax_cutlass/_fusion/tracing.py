"""Turns a call with any arguments into a jaxpr, and a jaxpr's outputs back into its result."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_NNX_TAG = "jax_cutlass"


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUmM"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _separate(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A pytree's arrays, and a function that puts other arrays in their places."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if _is_array(leaf)}
    places = list(arrays)
    others = [None if index in arrays else leaf for index, leaf in enumerate(leaves)]

    def rebuild(values: Sequence[Any]) -> Any:
        given = dict(zip(places, values, strict=True))
        return structure.unflatten(given.get(index, leaf) for index, leaf in enumerate(others))

    return list(arrays.values()), rebuild


@dataclass(frozen=True)
class Call:
    jaxpr: Any
    arrays: list[Any]
    # From the jaxpr's outputs to what the function returned.
    result: Callable[[Sequence[Any]], Any]


def trace(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """Traces the arrays among the arguments. Anything else reaches the function as it is."""
    arrays, arguments = _separate((args, kwargs))
    results = []

    def flat(*tracers: Any) -> list[Any]:
        own_args, own_kwargs = arguments(tracers)
        outputs, result = _separate(function(*own_args, **own_kwargs))
        results.append(result)
        return outputs

    # JAX's errors name the function that it was tracing.
    flat.__name__ = flat.__qualname__ = str(getattr(function, "__name__", "function"))
    jaxpr = jax.make_jaxpr(flat)(*arrays)
    return Call(jaxpr, arrays, results[0])


def call_transformed(
    function: Callable[..., Any],
    transform: Callable[[Any], Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Calls a function through a transformation of its jaxpr."""

    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = trace(function, args, kwargs)
        jaxpr = transform(call.jaxpr)
        return call.result(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *call.arrays))

    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return run(function, *args, **kwargs)
    return _carrying_state(nnx, run, function, args, kwargs)


def _carrying_state(
    nnx: Any,
    run: Callable[..., Any],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Flax NNX modules change in place, and the function sees copies. This copies changes back."""

    def has_state(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    def stateful(tree: Any) -> list[Any]:
        return list(filter(has_state, jax.tree.leaves(tree, is_leaf=has_state)))

    # A module may be the function itself, or own it as a method.
    owner = getattr(function, "__self__", None)
    callee = (function.__func__, owner) if has_state(owner) else (function,)  # type: ignore[attr-defined]
    if not stateful((callee, args, kwargs)):
        return run(function, *args, **kwargs)

    def pure(states: Any) -> Any:
        (own, *bound), args, kwargs = inputs = nnx.from_tree(states, ctxtag=_NNX_TAG, is_inner=True)
        modules = stateful(inputs)
        return nnx.to_tree((modules, own(*bound, *args, **kwargs)), ctxtag=_NNX_TAG)

    with nnx.update_context(_NNX_TAG):
        states = run(pure, nnx.to_tree((callee, args, kwargs), ctxtag=_NNX_TAG))
        return nnx.from_tree(states, ctxtag=_NNX_TAG, is_inner=False)[1]
