"""The rows that are a training step: a result and every argument's gradient."""

from typing import Any

import jax

from benchmarks.row import Normal, Program, Row, drawing, weights
from jax_cutlass import cutlass_gemm

Array = jax.Array


def _step(layer: Program) -> Program:
    def step(cotangent: Array, *arguments: Array) -> Any:
        result, pull_back = jax.vjp(layer, *arguments)
        return result, pull_back(cotangent)

    return step


def _gelu_mlp(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    return x + (jax.nn.gelu(x @ w1 + b1) @ w2 + b2)


def _gelu_mlp_by_hand(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    return cutlass_gemm(cutlass_gemm(x, w1, bias=b1, activation="gelu"), w2, x, bias=b2)


def _gelu_row(how: str, target: float, ours: Program, tokens: int, width: int, hidden: int) -> Row:
    x = Normal((tokens, width))
    parameters = weights(width, hidden), Normal((hidden,)), weights(hidden, width), Normal((width,))
    name = f"GELU MLP {tokens}x{width}x{hidden}, {how}"
    return Row("train", name, target, drawing(x, x, *parameters), ours, _step(_gelu_mlp))


ROWS = [
    _gelu_row("cutlass_gemm", 1.10, _step(_gelu_mlp_by_hand), 16384, 768, 3072),
]
