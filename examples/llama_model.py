"""A Llama in plain JAX, with its layers under `scan`. It knows nothing of jax_cutlass."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Config:
    """The defaults are those of SmolLM2 135M."""

    vocabulary: int = 49152
    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    key_value_heads: int = 3
    rope_base: float = 100_000.0
    dtype: Any = jnp.bfloat16
    attention: Literal["xla", "cudnn"] = "xla"

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """A layer's, each as (outputs, inputs)."""
        shared = self.width // self.heads * self.key_value_heads
        return {
            "query": (self.width, self.width),
            "key": (shared, self.width),
            "value": (shared, self.width),
            "out": (self.width, self.width),
            "gate": (self.hidden, self.width),
            "up": (self.hidden, self.width),
            "down": (self.width, self.hidden),
        }


def random_parameters(config: Config, key: jax.Array) -> Parameters:
    first, *keys = jax.random.split(key, 1 + len(config.matrices))
    layers = {
        name: jax.random.normal(own, (config.layers, *shape)) * shape[1] ** -0.5
        for own, (name, shape) in zip(keys, config.matrices.items(), strict=True)
    }
    gains = {
        name: jnp.ones((config.layers, config.width)) for name in ("attention_gain", "mlp_gain")
    }
    words = 0.1 * jax.random.normal(first, (config.vocabulary, config.width))
    return {"words": words, "layers": layers | gains, "gain": jnp.ones(config.width)}


def _normed(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return (wide * scale).astype(x.dtype) * gain


def _rotated(x: jax.Array, base: float) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)


def logits(config: Config, parameters: Parameters, tokens: jax.Array) -> jax.Array:
    """The parameters are float32, and are cast to `config.dtype` for the products."""
    own = jax.tree.map(lambda array: array.astype(config.dtype), parameters)

    @jax.named_scope("layer")
    def layer(x: jax.Array, w: Parameters) -> tuple[jax.Array, None]:
        h = _normed(x, w["attention_gain"])
        q, k, v = (
            (h @ w[name].T).reshape(*tokens.shape, -1, config.width // config.heads)
            for name in ("query", "key", "value")
        )
        q, k = (_rotated(part, config.rope_base) for part in (q, k))
        mixed = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation=config.attention
        )
        x = x + mixed.reshape(x.shape) @ w["out"].T
        h = _normed(x, w["mlp_gain"])
        return x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T, None

    x, _ = jax.lax.scan(layer, own["words"][tokens], own["layers"])
    return (_normed(x, own["gain"]) @ own["words"].T).astype(jnp.float32)


def loss(config: Config, parameters: Parameters, text: jax.Array) -> jax.Array:
    scores = logits(config, parameters, text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()
