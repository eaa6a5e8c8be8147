"""A stack of layers under `lax.scan`, its training step, and small and large arguments."""

import jax
import jax.numpy as jnp
from jax import lax

from tests.fusion.checks import halves
from tests.oracle import arrays, loss

DEPTH, TOKENS, WIDTH, HIDDEN = 3, 8, 16, 40
SHAPES = [(DEPTH, WIDTH, HIDDEN)] * 2 + [(DEPTH, HIDDEN, WIDTH)]
X, *WEIGHTS = arrays((TOKENS, WIDTH), *SHAPES)
LARGE = halves((8, 1024, 4096), (8, 1024, 4096), (8, 4096, 1024)), *halves((8192, 1024))


def normed(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def gated(activation):
    def layer(x, gate, up, down):
        h = normed(x)
        return x + (activation(h @ gate) * (h @ up)) @ down

    return layer


def stacked(layer, **options):
    def model(weights, x):
        return loss(lax.scan(lambda x, own: (layer(x, *own), None), x, weights, **options)[0])

    return model


def step(layer, **options):
    return jax.value_and_grad(stacked(layer, **options), (0, 1))
