"""Values that were computed by a shortcut, with the derivative of a plainer function.

`jax.custom_jvp` would not do: differentiating a `scan` drops its rule, so that a second derivative
would reach the shortcut.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, mlir

from jax_cutlass._base.compat.interpreters import DefinedPrimitive
from jax_cutlass._base.compat.rules import define_batching, define_partial_evaluation

_shortcut_p = DefinedPrimitive("cutlass_shortcut")

Function = Callable[..., Sequence[jax.Array]]


def by_shortcut(
    shortcut: Function, plain: Function, *inputs: Any, linear: Collection[int] = ()
) -> Sequence[jax.Array]:
    """`shortcut(*inputs)`. Differentiation takes values and tangents from `plain(values, *inputs)`.

    `values` are the shortcut's own, with no tangents. The inputs are pytrees, and `plain` may not
    close over a tracer. If `plain` ignores `values` and is linear in some inputs, `linear` has
    their positions among the inputs' leaves, and `linear_transpose` gets `plain` too.
    """
    values = list(shortcut(*lax.stop_gradient(inputs)))
    leaves, structure = jax.tree.flatten((values, *inputs))

    def flat(*leaves: Any) -> Sequence[jax.Array]:
        return list(plain(*jax.tree.unflatten(structure, leaves)))

    return _shortcut_p.bind(*leaves, plain=flat, count=len(values), linear=tuple(linear))


def _values(*inputs: Any, count: int, **_: Any) -> Sequence[Any]:
    return inputs[:count]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, plain: Function, count: int, **_: Any
) -> Any:
    moving = [i for i, dot in enumerate(tangents) if i >= count and not isinstance(dot, ad.Zero)]

    def of_moving(*moved: Any) -> Sequence[jax.Array]:
        given = dict(zip(moving, moved, strict=True))
        return plain(*(given.get(place, primal) for place, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    axis_data: Any,
    inputs: Sequence[Any],
    axes: Sequence[int | None],
    *,
    plain: Function,
    count: int,
    linear: tuple[int, ...],
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    bind = functools.partial(_shortcut_p.bind, count=count, linear=linear)
    if all(axis is None for axis in axes):
        return bind(*inputs, plain=plain), axes[:count]
    values = jax.vmap(lambda *own: own[:count], tuple(axes))(*inputs)
    mapped = jax.vmap(plain, (*[0] * count, *axes[count:]))
    return bind(*values, *inputs[count:], plain=mapped), [0] * count


def _evaluate_partly(
    bind: Callable[..., Any], inputs: Sequence[Any], is_unknown: Sequence[bool], **params: Any
) -> Sequence[jax.Array]:
    """JAX transposes a function by tracing it with only its linear inputs unknown."""
    unknown = {place for place, flag in enumerate(is_unknown[params["count"] :]) if flag}
    if unknown and unknown <= set(params["linear"]):
        return params["plain"](*inputs)
    return bind(inputs, **params)


_shortcut_p.spelled_out = _values
_shortcut_p.differentiable_form = lambda *inputs, plain, **_: plain(*inputs)
_shortcut_p.def_impl(_values)
_shortcut_p.def_abstract_eval(_values)
mlir.register_lowering(_shortcut_p, lambda _, *inputs, **params: _values(*inputs, **params))
ad.primitive_jvps[_shortcut_p] = _jvp
define_batching(_shortcut_p, _batch)
define_partial_evaluation(_shortcut_p, _evaluate_partly)
