"""Short programs whose sizes suit no tile: a short K, an odd N, an odd length."""

import jax
import jax.numpy as jnp

from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.steps import gradient_step
from benchmarks.row import Normal, Row, drawing, weights

Array = jax.Array


def _tanh_layer(m: int, n: int, k: int, dtype: str = "bfloat16") -> Row:
    arguments = drawing(Normal((m, k), dtype), weights(k, n, dtype))
    return fused_row(f"tanh(x @ w) {m}x{n}x{k}, {dtype}", arguments, lambda x, w: jnp.tanh(x @ w))


def _log_partition(m: int, n: int, k: int) -> Row:
    def total(x: Array, w: Array) -> Array:
        return jax.nn.logsumexp(x @ w, axis=-1).sum()

    arguments = drawing(Normal((m, k)), weights(k, n))
    return fused_row(f"logsumexp(x @ w) {m}x{n}x{k}, gradients", arguments, jax.grad(total, (0, 1)))


def _attention(batch: int, length: int, heads: int, head_width: int) -> Row:
    def attend(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * head_width**-0.5
        shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", shares, v)

    def step(cotangent: Array, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        result, pull_back = jax.vjp(attend, q, k, v)
        return result, *pull_back(cotangent)

    arguments = drawing(*[Normal((batch, length, heads, head_width))] * 4)
    return fused_row(f"Attention by hand, length {length}, gradients", arguments, step)


def _autoencoder(batch: int, features: int, hidden: int, code: int) -> Row:
    def arguments(key: Array) -> list[list[Array] | Array]:
        shapes = (features, hidden), (hidden, code), (code, hidden), (hidden, features)
        x, *matrices = drawing(Normal((batch, features)), *(weights(k, n) for k, n in shapes))(key)
        return [matrices, x]

    def losses(matrices: list[Array], x: Array) -> Array:
        activations = x
        for matrix in matrices[:-1]:
            activations = jax.nn.silu(activations @ matrix)
        return ((activations @ matrices[-1] - x).astype(jnp.float32) ** 2).mean(-1)

    name = f"Autoencoder {features}-{hidden}-{code}, batch {batch}, gradients"
    return fused_row(name, arguments, gradient_step(losses))


ROWS = [
    _tanh_layer(2097152, 64, 3, "float32"),
    _tanh_layer(1048576, 256, 63),
    _tanh_layer(16384, 16384, 2),
    _log_partition(8192, 30001, 768),
    _attention(64, 197, 12, 64),
    _autoencoder(10007, 3001, 1001, 77),
]
