"""`linear_cross_entropy`: an output layer and its loss, in bounded memory."""

import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cutlass._arguments import as_array, as_flags
from jax_cutlass._base.dtypes import FLOAT32, FLOAT64, HALVES, accumulator_for, is_float
from jax_cutlass._base.placement import varying_axes, varying_over
from jax_cutlass._base.precision import may_use_tf32
from jax_cutlass._primitive.sharding.assignment import axes_by_label, until
from jax_cutlass._primitive.softmax.cotangent import padded
from jax_cutlass._primitive.softmax.kernels import stored_width
from jax_cutlass._primitive.softmax.loss_rules import each_loss, total_loss
from jax_cutlass._primitive.softmax.token_losses import TokenLosses
from jax_cutlass._primitive.softmax.token_shards import TokenShards

_REDUCTIONS = ("none", "sum", "mean")


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    transpose_w: bool = False,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int | None = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> jax.Array:
    """The cross-entropy of the logits `x @ w + bias`, which exist only for a chunk of tokens.

    `x`, `w`, `bias` and `weights` get gradients.

        loss = linear_cross_entropy(hidden, embedding, next_tokens, transpose_w=True)

    Args:
        x: `[..., D]`.
        w: `[D, V]`.
        labels: Integers, `[...]`. One outside the vocabulary gives NaN, unless it is ignored.
        bias: `[V]`. An entry of -inf rules its word out.
        weights: `[...]`. Each multiplies its token's loss.
        transpose_w: Whether `w` is `[V, D]`, as a tied embedding is.
        soft_cap: Makes the logits `soft_cap * tanh(z / soft_cap)`, except where the bias is -inf.
        label_smoothing: The share of each label that is spread evenly over the vocabulary.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each token's loss.
        ignore_index: A token with this label has the weight 0.
        reduction: "none", "sum", or "mean", which divides by the sum of the weights and is 0 if
            that is 0.

    Returns:
        A float32 scalar, or with "none" an array like `labels`.
    """
    x, w, labels = as_array("x", x), as_array("w", w), as_array("labels", labels)
    (transpose_w,) = as_flags(transpose_w=transpose_w)
    vocabulary = _check_layer(x, w, labels, transpose_w)
    if bias is not None:
        bias = _as_real("bias", bias, (vocabulary,), "one entry for each word")
    if weights is not None:
        weights = _as_real("weights", weights, labels.shape, "that of labels")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be 'none', 'sum' or 'mean'.")
    if ignore_index is not None and not _is_number(ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index is {ignore_index!r}, but must be a Python integer or None.")
    if soft_cap is not None and (soft_cap := _as_option("soft_cap", soft_cap)) == 0:
        raise ValueError("soft_cap is 0, but must be positive. For no cap, pass None.")
    dtype = jnp.promote_types(x.dtype, w.dtype)
    head = TokenLosses(
        vocabulary,
        transpose_w,
        soft_cap,
        _as_option("label_smoothing", label_smoothing, 1),
        _as_option("z_loss", z_loss),
        may_use_tf32(None, dtype, dtype),
    )
    ignored = None if ignore_index is None else int(ignore_index)
    return _loss(head, ignored, reduction, x.astype(dtype), w.astype(dtype), bias, labels, weights)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _loss(
    head: TokenLosses,
    ignore_index: int | None,
    reduction: str,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    weights: jax.Array | None,
) -> jax.Array:
    wide, shards = accumulator_for(x.dtype, w.dtype), TokenShards.of(x, w, labels)
    x, labels = shards.split(x), shards.split(labels)
    limits = jnp.iinfo(labels.dtype)
    counts = jnp.ones_like(labels, bool)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        counts = labels != ignore_index
    # Labels that int32 cannot hold come out negative, or change.
    words = labels.astype(jnp.int32)
    is_word = (words >= 0) & (words < head.vocabulary) & (words.astype(labels.dtype) == labels)
    faults = jnp.where(counts & ~is_word, jnp.nan, 0)
    words = jnp.where(counts & is_word, words, -1)
    given = 1 if weights is None else shards.split(weights.astype(wide))
    weights = jnp.where(counts, given, 0).astype(wide)

    arrays = [jnp.where(counts[..., None], x, 0), *_whole_rows(head, shards, w, bias)]
    varying = varying_axes(map(jax.typeof, jax.tree.leaves([arrays, weights])))
    arrays, words, weights = jax.tree.map(
        lambda a: varying_over(a, varying), (arrays, words, weights)
    )
    if reduction == "none":
        losses = jnp.where(words >= 0, each_loss(head, arrays, words), 0) * weights
        return shards.join((losses + faults).astype(FLOAT32))
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    return (total_loss(head, arrays, words, weights) + faults.sum()).astype(FLOAT32)


def _whole_rows(
    head: TokenLosses, shards: TokenShards, w: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """Gathers the width once for all chunks, and pads a vocabulary that TMA could not read."""
    axis = 0 if head.transpose_w else 1
    sharded = axes_by_label((0, 1), jax.typeof(w).sharding.spec).get(axis, ())
    words = until(sharded, shards.mesh_axes)
    size = head.vocabulary if words else stored_width(head.vocabulary)
    w = padded(shards.placed(w, *[None] * axis, words), (0, 1), axis, size)
    if bias is not None:
        bias = shards.placed(bias.astype(accumulator_for(w.dtype, w.dtype)), words)
        bias = padded(bias, (0,), 0, size)
    return w, bias


def _check_layer(x: jax.Array, w: jax.Array, labels: jax.Array, transpose_w: bool) -> Any:
    """Returns the size of the vocabulary."""
    for name, array in [("x", x), ("w", w)]:
        if array.dtype not in (*HALVES, FLOAT32, FLOAT64):
            raise TypeError(f"{name} is {array.dtype}, but must hold floats of 16 bits or more.")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"labels is {labels.dtype}, but must hold integers: one word for each token."
        )
    layout = "[V, D]" if transpose_w else "[D, V]"
    if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[transpose_w]:
        fits_transposed = x.ndim > 0 and w.ndim == 2 and x.shape[-1] == w.shape[not transpose_w]
        raise ValueError(
            f"x and w have the shapes {x.shape} and {w.shape}, but must be [..., D] and {layout}."
            + f" For this w, pass transpose_w={not transpose_w}." * fits_transposed
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"labels has shape {labels.shape}, but x has shape {x.shape} and needs {x.shape[:-1]}: "
            "one word for each token."
        )
    if (vocabulary := w.shape[not transpose_w]) == 0:
        raise ValueError(f"w has shape {w.shape}, so the vocabulary is empty.")
    return vocabulary


def _as_real(name: str, value: ArrayLike, shape: tuple[Any, ...], meaning: str) -> jax.Array:
    array = as_array(name, value)
    if not is_float(array.dtype) and array.dtype.kind not in "biu":
        raise TypeError(f"{name} is {array.dtype}, but must hold real numbers.")
    if array.shape != shape and array.ndim:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}: {meaning}.")
    return jnp.broadcast_to(array, shape)


def _is_number(value: Any, kind: type) -> bool:
    """Whether it is one such number, and known while tracing."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(
        value, jax.core.Tracer
    ):
        value = value.item() if value.ndim == 0 else None
    return isinstance(value, kind) and not isinstance(value, bool)


def _as_option(name: str, value: Any, most: float = math.inf) -> float:
    if not _is_number(value, numbers.Real):
        raise TypeError(
            f"{name} is {value!r}, but must be a Python number. Under jit, make it static."
        )
    if not (math.isfinite(value) and 0 <= value <= most):
        allowed = "finite and not negative" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} is {value}, but must be {allowed}.")
    return float(value)
