"""Chained products in plain JAX under `fuse`: attention, a kernel matrix and a narrow MLP."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import attention, stock_models
from benchmarks.row import Normal, Program, Row, drawing, weights
from jax_cutlass import fuse

Array = jax.Array


def _row(
    name: str,
    target: float,
    arguments: Callable[[Array], Sequence[Any]],
    program: Program,
    memory: float = 0.1,
) -> Row:
    return Row("chains", name, target, arguments, fuse(program), program, memory_target=memory)


def _under_fuse(row: Row) -> Row:
    """One of the rows that have attention as an epilogue, with its plain program in that place."""
    group = "chains" if row.group == "attention" else row.group
    return replace(row, group=group, name=f"{row.name}, fuse", ours=fuse(row.reference or row.xla))


def _heads(
    batch: int, length: int, heads: int, key_heads: int, width: int, dtype: str = "bfloat16"
) -> list[Normal]:
    return [Normal((batch, length, own, width), dtype) for own in (heads, key_heads, key_heads)]


def _capped(q: Array, k: Array, v: Array) -> Array:
    """Gemma 2's local attention, with a soft cap of 50 and a window of 1024."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1]) * q.shape[-1] ** -0.5
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, k, preferred_element_type=jnp.float32)
    distances = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    scores = jnp.where((distances >= 0) & (distances < 1024), 50 * jnp.tanh(scores / 50), -1e30)
    mixed = jnp.einsum("bkgts,bskh->btkgh", jax.nn.softmax(scores).astype(v.dtype), v)
    return mixed.reshape(q.shape)


def _packed(q: Array, k: Array, v: Array, documents: Array) -> Array:
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def _packed_arguments(key: Array) -> list[Array]:
    q, k, v = _heads(2, 4096, 16, 4, 128)
    *arrays, cotangent = drawing(q, k, v, q)(key)
    return [*arrays, jnp.tile(jnp.arange(4096) // 512, (2, 1)), cotangent]


def _tangent(*arrays: Array) -> Any:
    return jax.jvp(jax.nn.dot_product_attention, arrays[:3], arrays[3:])


def _gaussian(x: Array, y: Array, vectors: Array) -> Array:
    xx, yy = (jnp.square(own.astype(jnp.float32)).sum(-1) for own in (x, y))
    products = jnp.dot(x, y.T, preferred_element_type=jnp.float32)
    return jnp.exp(2 * products - xx[:, None] - yy).astype(vectors.dtype) @ vectors


def _mlp(x: Array, up: Array, bias: Array, down: Array) -> Array:
    return x + jax.nn.gelu(x @ up + bias) @ down


_CAPPED, _BIASED = _heads(2, 4096, 8, 4, 256), _heads(256, 256, 4, 4, 32)
_WIDE, _UNMASKED = _heads(8, 1024, 12, 12, 64, "float32"), _heads(16, 1024, 16, 16, 64)
_POINTS = Normal((32768, 64), scale=0.125)

ROWS = [
    *map(_under_fuse, attention.ROWS),
    _row(
        "soft cap and window 2x4096, 8 heads on 4 of 256, training, fuse",
        5.5,
        drawing(*_CAPPED, _CAPPED[0]),
        attention.training(_capped),
    ),
    _row(
        "learned bias 256x256, 4 heads of 32, training, fuse",
        3,
        drawing(*_BIASED, Normal((1, 4, 256, 256)), _BIASED[0]),
        attention.training(jax.nn.dot_product_attention, 4),
        memory=0.25,
    ),
    _row(
        "packed documents 2x4096, 16 heads on 4 of 128, training, fuse",
        15,
        _packed_arguments,
        attention.training(_packed),
    ),
    _row(
        "float32 causal 8x1024, 12 heads of 64, training, fuse",
        3,
        drawing(*_WIDE, _WIDE[0]),
        attention.training(functools.partial(jax.nn.dot_product_attention, is_causal=True)),
    ),
    _row("unmasked 16x1024, 16 heads of 64, jvp, fuse", 5, drawing(*_UNMASKED * 2), _tangent),
    _row(
        "Gaussian kernel 32768x32768x64 times 16 vectors, fuse",
        7,
        drawing(_POINTS, _POINTS, Normal((32768, 16))),
        _gaussian,
    ),
    _row(
        "MLP of 802816 rows, 96x384, fuse",
        3.2,
        drawing(Normal((802816, 96)), weights(96, 384), Normal((384,)), weights(384, 96)),
        _mlp,
        memory=0.5,
    ),
    *stock_models.ROWS,
]
