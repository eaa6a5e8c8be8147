"""A mixture of SwiGLU experts in plain JAX, with two ways to send tokens to them."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.programs.decoder import gated_mlp
from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.steps import gradient_step
from benchmarks.row import Normal, Program, Row, drawing, weights

Array = jax.Array

_EXPERTS = 8
_EXPERTS_PER_TOKEN = 2


def _affinities(router: Array, x: Array) -> Array:
    """In true float32, so that a narrow dtype does not change the routes."""
    return jax.nn.softmax(jnp.dot(x.astype(jnp.float32), router, precision="highest"))


def _combined(x: Array, tokens: Array, shares: Array, results: Array) -> Array:
    return x.at[tokens].add(shares[..., None].astype(x.dtype) * results)


def _experts_choose(model: dict[str, Any], x: Array) -> Array:
    """Each expert takes equally many tokens, so the products are batched."""
    capacity = len(x) * _EXPERTS_PER_TOKEN // _EXPERTS
    shares, tokens = jax.lax.top_k(_affinities(model["router"], x).T, capacity)
    return _combined(x, tokens, shares, jax.vmap(gated_mlp)(model["experts"], x[tokens]))


def _tokens_choose(model: dict[str, Any], x: Array) -> Array:
    """Tokens are sorted by their experts and none is dropped, so the products are ragged."""
    shares, choices = jax.lax.top_k(_affinities(model["router"], x), _EXPERTS_PER_TOKEN)
    order = jnp.argsort(choices.ravel())
    sizes = jnp.bincount(choices.ravel(), length=_EXPERTS)
    tokens = order // _EXPERTS_PER_TOKEN

    def project(rows: Array, name: str) -> Array:
        return jax.lax.ragged_dot(rows, model["experts"][name], sizes)

    rows = x[tokens]
    results = project(jax.nn.silu(project(rows, "gate")) * project(rows, "up"), "down")
    return _combined(x, tokens, shares.ravel()[order], results)


def _training(how: str, layer: Program, tokens: int, width: int, hidden: int) -> Row:
    def arguments(key: Array) -> list[Any]:
        wide = Normal((_EXPERTS, width, hidden), scale=width**-0.5)
        narrow = Normal((_EXPERTS, hidden, width), scale=hidden**-0.5)
        arrays = weights(width, _EXPERTS, "float32"), wide, wide, narrow, Normal((tokens, width))
        router, gate, up, down, x = drawing(*arrays)(key)
        return [{"router": router, "experts": {"gate": gate, "up": up, "down": down}}, x]

    def losses(model: dict[str, Any], x: Array) -> Array:
        return (layer(model, x).astype(jnp.float32) ** 2).mean(-1)

    name = f"{_EXPERTS} experts {tokens}x{width}x{hidden}, {how}, gradients"
    return fused_row(name, arguments, gradient_step(losses))


ROWS = [
    _training("batched", _experts_choose, 8192, 1024, 2048),
    _training("ragged", _tokens_choose, 4096, 1024, 2048),
]
