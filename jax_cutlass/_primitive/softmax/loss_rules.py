"""The derivatives of a chunked cross-entropy, which save nothing of the logits' size.

Here x, the labels and the weights have a first axis for the devices that share the tokens. Each
then sums its own gradient of w over all chunks, and the devices add theirs up once.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_cutlass._primitive.linear_map import linear_map
from jax_cutlass._primitive.softmax.token_losses import TokenLosses, X

_BY_SHARD = [0, None, None]


def _losses(head: TokenLosses, arrays: Sequence[Any], labels: jax.Array) -> jax.Array:
    return jax.vmap(head, (_BY_SHARD, 0))(list(arrays), labels)


def _with_gradients(
    head: TokenLosses,
    arrays: Sequence[Any],
    labels: jax.Array,
    cotangents: jax.Array,
    wanted: Collection[int],
) -> tuple[jax.Array, dict[int, jax.Array]]:
    function = functools.partial(head.with_gradients, wanted=wanted)
    losses, gradients = jax.vmap(function, (_BY_SHARD, 0, 0))(list(arrays), labels, cotangents)
    return losses, {place: g if place == X else g.sum(0) for place, g in gradients.items()}


def _nonzero(dots: Sequence[Any]) -> dict[int, jax.Array]:
    is_perturbed = (dot is not None and not isinstance(dot, SymbolicZero) for dot in dots)
    return {place: dots[place] for place, moves in enumerate(is_perturbed) if moves}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def each_loss(head: TokenLosses, arrays: Sequence[Any], labels: jax.Array) -> jax.Array:
    """Returns each token's loss. The backward pass goes over the chunks again."""
    return _losses(head, arrays, labels)


def _each_loss_jvp(head: TokenLosses, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    dots = _nonzero(tangents[0])
    places = list(dots)

    def forward(residuals: Any, dots: Sequence[Any]) -> list[jax.Array]:
        arrays, labels = residuals

        def losses(*moved: jax.Array) -> jax.Array:
            given = dict(zip(places, moved, strict=True))
            return _losses(head, [given.get(i, array) for i, array in enumerate(arrays)], labels)

        return [jax.jvp(losses, [arrays[place] for place in places], list(dots))[1]]

    def backward(residuals: Any, cotangents: Sequence[Any]) -> list[jax.Array]:
        arrays, labels = residuals
        gradients = _with_gradients(head, arrays, labels, cotangents[0], places)[1]
        return [gradients[place].astype(arrays[place].dtype) for place in places]

    losses = each_loss(head, *primals)
    if not places:
        return losses, jnp.zeros_like(losses)
    return losses, linear_map(forward, backward, primals, list(dots.values()), [losses])[0]


each_loss.defjvp(_each_loss_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def total_loss(
    head: TokenLosses, arrays: Sequence[Any], labels: jax.Array, weights: jax.Array
) -> jax.Array:
    """Returns the weighted sum of the losses, whose gradients the forward pass can form."""
    return _weighted(_losses(head, arrays, labels), labels, weights)


def _total_loss_jvp(head: TokenLosses, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    arrays, labels, weights = primals
    if dots := _nonzero(tangents[0]):
        losses, gradients = _with_gradients(head, arrays, labels, weights, list(dots))
    else:
        losses, gradients = each_loss(head, arrays, labels), {}
    terms = [(g * dots[place].astype(g.dtype)).sum() for place, g in gradients.items()]
    terms += [_weighted(losses, labels, dot) for dot in _nonzero(tangents[2:]).values()]
    total = _weighted(losses, labels, weights)
    return total, sum(terms, jnp.zeros_like(total))


total_loss.defjvp(_total_loss_jvp, symbolic_zeros=True)


def _weighted(losses: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums the losses. A token with a negative label does not count, whatever its loss."""
    return (jnp.where(labels >= 0, losses, 0) * weights).sum()
