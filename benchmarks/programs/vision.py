"""Image classifiers in Flax linen. Parameters are float32, and activations follow the images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.steps import ADAMW, midway, optimizer_step
from benchmarks.row import Normal, Row

Array = jax.Array

_CLASSES = 1000


def _patches(images: Array, size: int, width: int) -> Array:
    """Embeds each square of `size` pixels."""
    batch, side, _, channels = images.shape
    count = side // size
    squares = images.reshape(batch, count, size, count, size, channels).swapaxes(2, 3)
    return nn.Dense(width, dtype=images.dtype)(squares.reshape(batch, count**2, -1))


def _norm(x: Array) -> Array:
    return nn.LayerNorm(dtype=x.dtype)(x)


def _mlp(x: Array, hidden: int, *, final_bias: bool = True) -> Array:
    activations = nn.gelu(nn.Dense(hidden, dtype=x.dtype)(x))
    return nn.Dense(x.shape[-1], final_bias, dtype=x.dtype)(activations)


def _logits(features: Array) -> Array:
    return nn.Dense(_CLASSES, dtype=features.dtype)(_norm(features)).astype(jnp.float32)


class VisionTransformer(nn.Module):
    """The defaults are ViT-B/16's, but for the depth."""

    width: int = 768
    heads: int = 12
    depth: int = 2

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = _patches(images, 16, self.width)
        token = self.param("token", nn.initializers.normal(1.0), (1, 1, self.width))
        x = jnp.concatenate([token.astype(x.dtype).repeat(len(x), 0), x], 1)
        x += self.param("places", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
        for _ in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(self.heads, dtype=x.dtype, use_bias=False)
            x += attention(_norm(x))
            x += _mlp(_norm(x), 4 * self.width)
        return _logits(x[:, 0])


class Mixer(nn.Module):
    """MLP-Mixer, which mixes patches by an MLP across them."""

    width: int = 768
    depth: int = 2

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = _patches(images, 16, self.width)
        for _ in range(self.depth):
            # Every later norm would remove a final bias.
            x += _mlp(_norm(x).mT, self.width // 2, final_bias=False).mT
            x += _mlp(_norm(x), 4 * self.width)
        return _logits(x.mean(1))


def _random_model_and_images(key: Array, model: nn.Module, batch: int) -> list[Any]:
    first, second = jax.random.split(key)
    images = Normal((batch, 224, 224, 3)).draw(first)
    return [model.init(second, images), images]


def _inference(name: str, model: nn.Module, batch: int) -> Row:
    return fused_row(name, lambda key: _random_model_and_images(key, model, batch), model.apply)


def _training(
    name: str, model: nn.Module, optimizer: optax.GradientTransformation, batch: int
) -> Row:
    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        parameters, images = _random_model_and_images(first, model, batch)
        labels = jax.random.randint(second, (batch,), 0, _CLASSES)
        return [midway(optimizer, parameters), images, labels]

    def losses(parameters: Any, images: Array, labels: Array) -> Array:
        logits = model.apply(parameters, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    return fused_row(name, arguments, optimizer_step(optimizer, losses))


ROWS = [
    _inference("Vision transformer, inference, linen", VisionTransformer(), 64),
    _training("Vision transformer, AdamW, linen", VisionTransformer(), ADAMW, 64),
    _training("MLP-Mixer, momentum, linen", Mixer(), optax.sgd(0.01, momentum=0.9), 64),
]
