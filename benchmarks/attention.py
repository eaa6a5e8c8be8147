"""Attention as a chained product, against XLA and against cuDNN.

Arrays have the layout of `jax.nn.dot_product_attention`: [batch, length, heads, width].
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, Program, Row, drawing
from jax_cutlass import cutlass_gemm

Array = jax.Array


def chained_attention(q: Array, k: Array, v: Array, *, is_causal: bool) -> Array:
    """Each `vmap` only labels an axis, so the heads are read and written where they lie."""

    def head(q: Array, k: Array, v: Array) -> Array:
        def epilogue(z: Array) -> Array:
            z = z * q.shape[-1] ** -0.5
            z = jnp.where(jnp.tri(len(q), len(k), dtype=bool), z, -jnp.inf) if is_causal else z
            return jax.nn.softmax(z).astype(v.dtype) @ v

        result: Array = cutlass_gemm(q, k, transpose_b=True, epilogue=epilogue)
        return result

    group = jax.vmap(head, (1, None, None), 1)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    return jax.vmap(jax.vmap(group, 1, 1))(grouped, k, v).reshape(q.shape)


def training(function: Program, differentiated: int = 3) -> Program:
    """Returns a step that gives the result and gradients. Its last argument is the cotangent."""

    def step(*arguments: Array) -> tuple[Array, ...]:
        moving, fixed = arguments[:differentiated], arguments[differentiated:-1]
        result, pull_back = jax.vjp(lambda *own: function(*own, *fixed), *moving)
        return result, *pull_back(arguments[-1])

    return step


@dataclass(frozen=True)
class Attention:
    batch: int
    length: int
    heads: int
    key_heads: int
    width: int
    is_causal: bool = True

    def __str__(self) -> str:
        heads = f"{self.heads} heads" + f" on {self.key_heads}" * (self.key_heads < self.heads)
        mask = "causal" if self.is_causal else "unmasked"
        return f"{mask} {self.batch}x{self.length}, {heads} of {self.width}"

    def rows(self, *, trains: bool, of_xla: float, of_cudnn: float | None) -> list[Row]:
        """The targets are speed-ups. cuDNN refuses to train at an odd length."""
        q, k = (
            Normal((self.batch, self.length, heads, self.width))
            for heads in (self.heads, self.key_heads)
        )

        def program(attention: Callable[..., Array], **options: Any) -> Program:
            bound = functools.partial(attention, is_causal=self.is_causal, **options)
            return training(bound) if trains else bound

        plain = Row(
            "attention",
            f"{self}, {'training' if trains else 'forward'}",
            of_xla,
            drawing(q, k, k, *[q] * trains),
            program(chained_attention),
            program(jax.nn.dot_product_attention),
            memory_target=0.1 if self.length >= 512 else 0.25,
        )
        if of_cudnn is None:
            return [plain]
        cudnn = program(jax.nn.dot_product_attention, implementation="cudnn")
        against = replace(plain, xla=cudnn, reference=plain.xla, memory_target=None)
        return [plain, replace(against, group="against-cudnn", target=of_cudnn)]


_NARROW, _WIDE = Attention(4, 2048, 32, 8, 64), Attention(2, 4096, 32, 8, 128)
_SHORT = Attention(128, 197, 12, 12, 64, is_causal=False)

ROWS = [
    *_NARROW.rows(trains=False, of_xla=4, of_cudnn=0.95),
    *_NARROW.rows(trains=True, of_xla=4, of_cudnn=0.9),
    *_WIDE.rows(trains=False, of_xla=4, of_cudnn=0.95),
    *_WIDE.rows(trains=True, of_xla=4, of_cudnn=0.85),
    *_SHORT.rows(trains=False, of_xla=4, of_cudnn=0.9),
    *_SHORT.rows(trains=True, of_xla=4, of_cudnn=None),
]
