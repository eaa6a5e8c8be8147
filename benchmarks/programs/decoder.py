"""A Llama-style decoder in plain JAX. It computes in the dtype of its input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, drawing, weights

Array = jax.Array
# Keys and values, each `[batch, length, key-value heads, head width]`.
Cache = tuple[Array, Array]
Layer = dict[str, Any]
# A list is unrolled. One layer of stacked arrays is scanned.
Layers = list[Layer] | Layer


def rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def gated_mlp(matrices: dict[str, Any], x: Array) -> Array:
    return (jax.nn.silu(x @ matrices["gate"]) * (x @ matrices["up"])) @ matrices["down"]


def rotated(x: Array, positions: Array) -> Array:
    """Rotary position embedding."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(x.dtype)


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    # cuDNN has no attention in float32, and cannot even be traced without a GPU.
    has_cudnn = q.dtype != jnp.float32 and jax.default_backend() == "gpu"
    kernel: Literal["xla", "cudnn"] = "cudnn" if has_cudnn else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)


def _attend(q: Array, k: Array, v: Array, cache: Cache | None, start: Any) -> tuple[Array, Any]:
    """One token attends to the cache. Several are the start of a text, and attend to each other."""
    if cache is not None:
        keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, 1)
        values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, 1)
        cache = keys, values
        if q.shape[1] == 1:
            is_filled = jnp.arange(keys.shape[1]) <= start
            return jax.nn.dot_product_attention(q, keys, values, mask=is_filled), cache
    return causal_attention(q, k, v), cache


@dataclass(frozen=True)
class Decoder:
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    depth: int
    scanned: bool = False
    checkpointed: bool = False

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def _for_each_layer(self, draw: Callable[[Array], Any], key: Array) -> Any:
        keys = jax.random.split(key, self.depth)
        return jax.lax.map(draw, keys) if self.scanned else list(map(jax.jit(draw), keys))

    def random_layers(self, key: Array, store: Callable[[Array], Any] = jnp.asarray) -> Layers:
        """In bfloat16. `store` may quantise each matrix."""
        shared_width = self.key_value_heads * self.head_width
        matrices = {
            **dict.fromkeys(["query", "out"], weights(self.width, self.width)),
            **dict.fromkeys(["key", "value"], weights(self.width, shared_width)),
            **dict.fromkeys(["gate", "up"], weights(self.width, self.hidden)),
            "down": weights(self.hidden, self.width),
        }

        def layer(key: Array) -> Layer:
            stored = map(store, drawing(*matrices.values())(key))
            gain = jnp.ones(self.width, jnp.bfloat16)
            gains = {"attention": gain, "mlp": gain}
            return {"matrices": dict(zip(matrices, stored, strict=True)), "gains": gains}

        return self._for_each_layer(layer, key)

    def random_caches(self, key: Array, batch: int, length: int) -> Any:
        half = Normal((batch, length, self.key_value_heads, self.head_width))
        return self._for_each_layer(lambda key: tuple(drawing(half, half)(key)), key)

    def _layer(self, x: Array, layer: Layer, cache: Cache | None, start: Any) -> tuple[Array, Any]:
        matrices, gains = layer["matrices"], layer["gains"]
        normed = rms_norm(x, gains["attention"])
        q, k, v = (
            (normed @ matrices[name]).reshape(*x.shape[:2], -1, self.head_width)
            for name in ("query", "key", "value")
        )
        positions = start + jnp.arange(x.shape[1])
        mixed, cache = _attend(rotated(q, positions), rotated(k, positions), v, cache, start)
        x = x + mixed.reshape(x.shape) @ matrices["out"]
        return x + gated_mlp(matrices, rms_norm(x, gains["mlp"])), cache

    def __call__(
        self, layers: Layers, x: Array, caches: Any = None, start: Array | int = 0
    ) -> tuple[Array, Any]:
        """From `[batch, length, width]` at position `start`, to the same and the updated caches."""

        def advance(x: Array, inputs: Any) -> tuple[Array, Any]:
            layer, cache = inputs
            return self._layer(x, layer, cache, start)

        body = jax.checkpoint(advance) if self.checkpointed else advance
        if self.scanned:
            return jax.lax.scan(body, x, (layers, caches))
        updated = []
        for inputs in zip(layers, caches or [None] * self.depth, strict=True):
            x, cache = body(x, inputs)
            updated.append(cache)
        return x, updated
