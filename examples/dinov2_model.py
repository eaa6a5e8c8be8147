"""The vision transformer DINOv2, in Flax's stock layers. Nothing here knows of jax_cutlass."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

PATCH = 14


@dataclass(frozen=True)
class Config:
    """The defaults are those of the published small model."""

    width: int = 384
    heads: int = 6
    layers: int = 12
    # The patches along each side of the images that it was trained on.
    grid: int = 37
    # Of the activations. Parameters are float32.
    dtype: Any = jnp.bfloat16


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, dtype = self.config.width, self.config.dtype
        gains = self.param("gains", nn.initializers.ones, (2, width)).astype(dtype)
        attention = nn.MultiHeadDotProductAttention(self.config.heads, dtype, name="attention")
        x += gains[0] * attention(nn.LayerNorm(dtype=dtype, name="attention_norm")(x))
        hidden = nn.LayerNorm(dtype=dtype, name="mlp_norm")(x)
        hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype, name="up")(hidden), approximate=False)
        return x + gains[1] * nn.Dense(width, dtype=dtype, name="down")(hidden)


class DINOv2(nn.Module):
    """Takes normalised images of [batch, height, width, 3], and gives each patch's features."""

    config: Config

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        width, grid, dtype = self.config.width, self.config.grid, self.config.dtype
        x = nn.Conv(width, (PATCH, PATCH), PATCH, "VALID", dtype=dtype, name="patches")(images)
        places = self.param("places", nn.initializers.normal(), (grid, grid, width))
        x += jax.image.resize(places, x.shape[1:], "bicubic", antialias=False).astype(dtype)
        token = self.param("token", nn.initializers.normal(), (1, 1, width)).astype(dtype)
        x = jnp.concatenate([token.repeat(len(x), 0), x.reshape(len(x), -1, width)], 1)
        for layer in range(self.config.layers):
            x = Block(self.config, name=f"block_{layer}")(x)
        return nn.LayerNorm(dtype=dtype, name="final_norm")(x)[:, 1:]


def random_parameters(config: Config, seed: int = 0) -> Any:
    """Draws them on the CPU, as a GPU takes a minute to compile a generator for each matrix."""
    with jax.default_device(jax.devices("cpu")[0]):
        key = jax.random.key(seed)
        parameters = DINOv2(config).init(key, jnp.zeros((1, PATCH, PATCH, 3)))
    return jax.device_put(jax.device_get(parameters))
