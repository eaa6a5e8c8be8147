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


def _rotated(x: jax.Array, base: float, start: jax.Array | int) -> jax.Array:
    half, positions = x.shape[-1] // 2, start + jnp.arange(x.shape[1])
    angles = positions[:, None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)


def _projected(
    config: Config, x: jax.Array, w: Parameters, start: jax.Array | int = 0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, keys and values of tokens from position `start` on."""
    h = _normed(x, w["attention_gain"])
    q, k, v = (
        (h @ w[name].T).reshape(*x.shape[:2], -1, config.width // config.heads)
        for name in ("query", "key", "value")
    )
    return _rotated(q, config.rope_base, start), _rotated(k, config.rope_base, start), v


def _after_attention(x: jax.Array, mixed: jax.Array, w: Parameters) -> jax.Array:
    x = x + mixed.reshape(x.shape) @ w["out"].T
    h = _normed(x, w["mlp_gain"])
    return x + (jax.nn.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T


def _scores(x: jax.Array, own: Parameters) -> jax.Array:
    return (_normed(x, own["gain"]) @ own["words"].T).astype(jnp.float32)


def logits(config: Config, parameters: Parameters, tokens: jax.Array) -> jax.Array:
    """The parameters are float32, and are cast to `config.dtype` for the products."""
    own = jax.tree.map(lambda array: array.astype(config.dtype), parameters)

    @jax.named_scope("layer")
    def layer(x: jax.Array, w: Parameters) -> tuple[jax.Array, None]:
        mixed = jax.nn.dot_product_attention(
            *_projected(config, x, w), is_causal=True, implementation=config.attention
        )
        return _after_attention(x, mixed, w), None

    x, _ = jax.lax.scan(layer, own["words"][tokens], own["layers"])
    return _scores(x, own)


def empty_cache(config: Config, batch: int, length: int) -> jax.Array:
    """Room for the keys and the values of each layer."""
    head = config.width // config.heads
    return jnp.zeros((config.layers, 2, batch, length, config.key_value_heads, head), config.dtype)


def decode(
    config: Config, parameters: Parameters, cache: jax.Array, tokens: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The logits of tokens from position `start` on, and the cache with their keys and values."""
    mask = jnp.arange(cache.shape[3]) <= start + jnp.arange(tokens.shape[1])[:, None]

    @jax.named_scope("layer")
    def layer(carry: Any, own: Any) -> tuple[Any, None]:
        (x, cache), (number, w) = carry, own
        q, k, v = _projected(config, x, w, start)
        place = number, 0, 0, start, 0, 0
        cache = jax.lax.dynamic_update_slice(cache, jnp.stack([k, v])[None], place)
        mixed = jax.nn.dot_product_attention(q, cache[number, 0], cache[number, 1], mask=mask)
        return (_after_attention(x, mixed, w), cache), None

    layers = jnp.arange(config.layers), parameters["layers"]
    (x, cache), _ = jax.lax.scan(layer, (parameters["words"][tokens], cache), layers)
    return _scores(x, parameters), cache


def loss(config: Config, parameters: Parameters, text: jax.Array) -> jax.Array:
    scores = logits(config, parameters, text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()
