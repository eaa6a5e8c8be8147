"""The ways in which people spell a cross-entropy, each a function of logits and labels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def with_integer_labels(z, labels):
    return optax.softmax_cross_entropy_with_integer_labels(z, labels)


def with_one_hot_labels(z, labels):
    return optax.softmax_cross_entropy(z, jax.nn.one_hot(labels, z.shape[-1]))


def smoothed(z, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, z.shape[-1]), 0.1)
    return optax.softmax_cross_entropy(z, targets)


def times_one_hot(z, labels):
    return -jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(labels, z.shape[-1], dtype=z.dtype))


def indexed(z, labels):
    return -jax.nn.log_softmax(z)[jnp.arange(len(z)), labels]


def indexed_by_numpy(z, labels):
    return -jax.nn.log_softmax(z)[np.arange(len(z)), labels]


def mapped(z, labels):
    return jax.vmap(lambda row, label: -jax.nn.log_softmax(row)[label])(z, labels)


def taken(z, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(z), labels[..., None], -1)[..., 0]


def with_z_loss(z, labels):
    total = jax.nn.logsumexp(z, -1)
    return total - jnp.take_along_axis(z, labels[..., None], -1).squeeze(-1) + 0.01 * total**2


def capped(z, labels):
    return with_integer_labels(2 * jnp.tanh(z / 2), labels)


def masked(z, labels):
    allowed = (jnp.arange(z.shape[-1]) % 3 > 0) | (jnp.arange(z.shape[-1]) == labels[..., None])
    losses = with_integer_labels(jnp.where(allowed, z / 0.7, -jnp.inf), labels)
    return jnp.where(labels > 2, losses, 0)


def where_keyword(z, labels):
    total = jax.nn.logsumexp(z, -1, where=jnp.arange(z.shape[-1]) % 4 > 0)
    return total - jnp.take_along_axis(z, labels[..., None], -1)[..., 0]


def with_accuracy(z, labels):
    return with_integer_labels(z, labels), z.argmax(-1) == labels


def with_margin(z, labels):
    return with_integer_labels(4 * z.at[jnp.arange(len(z)), labels].add(-0.25), labels)


def both_axes(z, labels):
    square = jnp.arange(z.shape[-1]) % len(z)
    return with_integer_labels(z, labels).mean() + with_integer_labels(z.T, square).mean()


def _penalized(z, targets, weight):
    """The losses, and what their gradient needs."""
    peak = z.max(-1, keepdims=True)
    powers = jnp.exp(z - peak)
    total = powers.sum(-1, keepdims=True)
    logs, log_total = z - peak - jnp.log(total), (peak + jnp.log(total))[..., 0]
    penalties = weight * log_total**2
    return (penalties - (targets * logs).sum(-1), penalties), (
        targets,
        weight,
        powers,
        total,
        logs,
        log_total,
    )


def _penalized_backward(saved, cotangents):
    """It ignores the second cotangent, and doubles the gradient so that tests can tell it ran."""
    targets, weight, powers, total, logs, log_total = saved
    slopes = (1 + 2 * weight * log_total)[..., None] * powers / total - targets
    cotangent = 2 * cotangents[0][..., None]
    return cotangent * slopes, -cotangent * logs, None


with_rule = jax.custom_vjp(lambda *arguments: _penalized(*arguments)[0])
with_rule.defvjp(_penalized, _penalized_backward)


def with_custom_vjp(z, labels):
    return with_rule(z, jax.nn.one_hot(labels, z.shape[-1]), 0.01)


SPELLINGS = [
    with_integer_labels,
    with_one_hot_labels,
    smoothed,
    times_one_hot,
    indexed,
    indexed_by_numpy,
    mapped,
    taken,
    with_z_loss,
    capped,
    masked,
    where_keyword,
    with_accuracy,
    with_margin,
    both_axes,
]


def plain_linear_cross_entropy(
    x,
    w,
    labels,
    *,
    bias=0,
    weights=1,
    transpose_w=False,
    soft_cap=None,
    label_smoothing=0.0,
    z_loss=0.0,
    ignore_index=-100,
    reduction="mean",
):
    z = x @ (w.T if transpose_w else w) + bias
    if soft_cap is not None:
        z = jnp.where(bias == -jnp.inf, -jnp.inf, soft_cap * jnp.tanh(z / soft_cap))
    targets = optax.smooth_labels(jax.nn.one_hot(labels, z.shape[-1]), label_smoothing)
    losses = -(jnp.where(targets == 0, 0, jax.nn.log_softmax(z)) * targets).sum(-1)
    weights = jnp.where(labels == ignore_index, 0, weights)
    losses = weights * (losses + z_loss * jax.nn.logsumexp(z, -1) ** 2)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def labels_for(shape, vocabulary, seed=0):
    return np.random.default_rng(seed).integers(0, vocabulary, shape, np.int32)
