"""GPT-2 in plain Flax. Nothing here knows of jax_cutlass."""

from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


@dataclass(frozen=True)
class Config:
    """The defaults are those of the published 124M model."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12
    # Of the activations. Parameters are float32.
    dtype: Any = jnp.bfloat16
    attention: Literal["xla", "cudnn"] = "xla"


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config

        def dense(name: str, width: int) -> nn.Dense:
            return nn.Dense(width, dtype=config.dtype, name=name)

        def norm(name: str) -> nn.LayerNorm:
            return nn.LayerNorm(epsilon=1e-5, dtype=config.dtype, name=name)

        qkv = dense("qkv", 3 * config.width)(norm("attention_norm")(x))
        q, k, v = (part.reshape(*x.shape[:-1], config.heads, -1) for part in jnp.split(qkv, 3, -1))
        mixed = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation=config.attention
        )
        x = x + dense("attention_out", config.width)(mixed.reshape(x.shape))
        hidden = nn.gelu(dense("up", 4 * config.width)(norm("mlp_norm")(x)))
        return x + dense("down", config.width)(hidden)


class GPT2(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """From `[batch, length]` tokens to `[batch, length, vocabulary]` logits, in float32."""
        config = self.config
        words = nn.Embed(config.vocabulary, config.width, dtype=config.dtype, name="words")
        places = nn.Embed(config.context, config.width, dtype=config.dtype, name="places")
        x = words(tokens) + places(jnp.arange(tokens.shape[-1]))
        for layer in range(config.layers):
            x = Block(config, name=f"block_{layer}")(x)
        x = nn.LayerNorm(epsilon=1e-5, dtype=config.dtype, name="final_norm")(x)
        return words.attend(x).astype(jnp.float32)


def random_parameters(config: Config, key: jax.Array) -> Any:
    return jax.jit(GPT2(config).init)(key, jnp.zeros((1, config.context), jnp.int32))


def loss(config: Config, parameters: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    """The mean cross-entropy of `targets`, each of which follows its token."""
    logits = GPT2(config).apply(parameters, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
