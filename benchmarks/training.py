"""The rows that are a training step: a result and every argument's gradient."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.epilogues import swiglu
from benchmarks.row import Normal, Program, Row, drawing, weights
from examples import gpt2_model
from jax_cutlass import cutlass_gemm, fuse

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


def swiglu_row(target: float, tokens: int, width: int, hidden: int) -> Row:
    x, up = Normal((tokens, width)), weights(width, hidden)
    step = _step(lambda x, gate, up, down: x + swiglu(x @ gate, x @ up) @ down)
    data = drawing(x, x, up, up, weights(hidden, width))
    return Row(
        "train", f"SwiGLU MLP {tokens}x{width}x{hidden}, fuse", target, data, fuse(step), step
    )


def _gpt2_row(target: float, vocabulary: int) -> Row:
    config = gpt2_model.Config(vocabulary=vocabulary, attention="cudnn")
    exact = replace(config, dtype=jnp.float32, attention="xla")

    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        text = jax.random.randint(second, (16, config.context + 1), 0, vocabulary)
        return [gpt2_model.random_parameters(exact, first), text[:, :-1], text[:, 1:]]

    step, in_float32 = (
        jax.value_and_grad(functools.partial(gpt2_model.loss, each)) for each in (config, exact)
    )

    def reference(parameters: Any, *text: Array) -> Any:
        """A sequence at a time, as attention in float32 takes too much memory."""
        steps = jax.lax.map(lambda one: in_float32(parameters, *one), [t[:, None] for t in text])
        return jax.tree.map(lambda values: values.mean(0), steps)

    name = f"GPT-2 124M, vocabulary {vocabulary}, fuse"
    return Row("model", name, target, arguments, fuse(step), step, reference)


ROWS = [
    _gelu_row("cutlass_gemm", 1.10, _step(_gelu_mlp_by_hand), 16384, 768, 3072),
    _gelu_row("fuse", 1.22, fuse(_step(_gelu_mlp)), 16384, 768, 3072),
    _gelu_row("fuse", 1.0, fuse(_step(_gelu_mlp)), 8192, 4096, 16384),
    swiglu_row(1.12, 16384, 1024, 2816),
    swiglu_row(1.0, 8192, 4096, 14336),
    _gpt2_row(1.42, 50257),
    _gpt2_row(1.22, 50304),
]
