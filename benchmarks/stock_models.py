"""Whole models of four layers with Flax's stock attention, under `fuse`.

Parameters are float32. Activations are bfloat16, or float32 for the reference.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.steps import gradient_step
from benchmarks.row import Normal, Program, Row
from jax_cutlass import fuse

Array = jax.Array
DEPTH, VOCABULARY, CLASSES = 4, 50304, 1000


def _attention(x: Array, heads: int, mask: Array | None = None) -> Array:
    # The keys' bias has a gradient of zero, whose relative error would be mere chance.
    return nn.MultiHeadDotProductAttention(heads, dtype=x.dtype, use_bias=False)(x, mask=mask)


def _mlp(x: Array) -> Array:
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=x.dtype)(x))
    return nn.Dense(x.shape[-1], dtype=x.dtype)(hidden)


def _blocks(x: Array, heads: int, mask: Array | None = None) -> Array:
    for _ in range(DEPTH):
        x += _attention(nn.LayerNorm(dtype=x.dtype)(x), heads, mask)
        x += _mlp(nn.LayerNorm(dtype=x.dtype)(x))
    return nn.LayerNorm(dtype=x.dtype)(x)


def _with_places(module: nn.Module, x: Array) -> Array:
    places: Array = module.param("places", nn.initializers.normal(0.02), x.shape[1:])
    return x + places.astype(x.dtype)


class Gpt2(nn.Module):
    """Gives each token's loss."""

    dtype: Any

    @nn.compact
    def __call__(self, text: Array) -> Array:
        words, tokens = nn.Embed(VOCABULARY, 768, dtype=self.dtype), text[:, :-1]
        x = _blocks(_with_places(self, words(tokens)), 12, nn.make_causal_mask(tokens))
        logits = words.attend(x).astype(jnp.float32)
        losses: Array = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])
        return losses


class VisionTransformer(nn.Module):
    """ViT-B. It gives the logits, or with labels each image's loss."""

    dtype: Any

    @nn.compact
    def __call__(self, patches: Array, labels: Array | None = None) -> Array:
        x = nn.Dense(768, dtype=self.dtype)(patches)
        token = self.param("token", nn.initializers.normal(1.0), (1, 1, 768))
        x = _with_places(self, jnp.concatenate([token.astype(x.dtype).repeat(len(x), 0), x], 1))
        logits = nn.Dense(CLASSES, dtype=self.dtype)(_blocks(x, 12)[:, 0]).astype(jnp.float32)
        if labels is None:
            return logits
        losses: Array = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses


class DiffusionTransformer(nn.Module):
    """DiT-XL, whose norms are shifted and scaled by a condition."""

    dtype: Any

    @nn.compact
    def __call__(self, patches: Array, condition: Array) -> Array:
        x = _with_places(self, nn.Dense(1152, dtype=self.dtype)(patches))
        for _ in range(DEPTH):
            for layer in (functools.partial(_attention, heads=16), _mlp):
                modulation = nn.Dense(3 * 1152, dtype=self.dtype)(nn.silu(condition))
                shift, scale, gate = jnp.split(modulation[:, None], 3, axis=-1)
                normed = nn.LayerNorm(use_bias=False, use_scale=False, dtype=self.dtype)(x)
                x += gate * layer(normed * (1 + scale) + shift)
        return nn.Dense(2 * patches.shape[-1], dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))


def _row(
    name: str,
    target: float,
    model: Callable[[Any], nn.Module],
    batch: Callable[[Array], Sequence[Array]],
    *,
    trains: bool = False,
) -> Row:
    def arguments(key: Array) -> list[Any]:
        inputs = batch(jax.random.fold_in(key, 1))
        return [model(jnp.bfloat16).init(key, *(own[:1] for own in inputs)), *inputs]

    def program(dtype: Any) -> Program:
        return gradient_step(model(dtype).apply) if trains else model(dtype).apply

    plain, reference = program(jnp.bfloat16), program(jnp.float32)
    name = f"{name}, stock Flax, {'gradients' if trains else 'inference'}, fuse"
    return Row("model", name, target, arguments, fuse(plain), plain, reference, memory_target=1.02)


def _text(key: Array) -> list[Array]:
    return [jax.random.randint(key, (16, 1025), 0, VOCABULARY)]


def _large_images(key: Array) -> list[Array]:
    return [Normal((16, 1024, 768)).draw(key)]


def _labelled_images(key: Array) -> list[Array]:
    return [Normal((128, 196, 768)).draw(key), jnp.arange(128) * 7 % CLASSES]


def _latents(key: Array) -> list[Array]:
    first, second = jax.random.split(key)
    return [Normal((16, 1024, 16)).draw(first), Normal((16, 1152)).draw(second)]


ROWS = [
    _row("GPT-2 16x1024", 1.9, Gpt2, _text, trains=True),
    _row("ViT-B 16x1025", 1.95, VisionTransformer, _large_images),
    _row("ViT-B 128x197", 1.4, VisionTransformer, _labelled_images, trains=True),
    _row("DiT-XL 16x1024", 1.6, DiffusionTransformer, _latents),
]
