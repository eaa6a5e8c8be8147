"""Encoders: a small BERT in Flax NNX, and a pair of towers in Equinox."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.steps import ADAMW, gradient_step, midway, optimizer_step
from benchmarks.row import Normal, Program, Row, drawing

Array = jax.Array


def _bert(key: Array, width: int, dtype: Any, depth: int = 3) -> Any:
    """Transformer layers that normalise after each residual sum, and use the exact GELU."""
    # Imported late, as NNX fails to import on some versions of JAX.
    from flax import nnx

    options: dict[str, Any] = {"dtype": dtype, "rngs": nnx.Rngs(key)}

    class Layer(nnx.Module):
        def __init__(self) -> None:
            self.attention = nnx.MultiHeadAttention(
                width // 64, width, use_bias=False, decode=False, keep_rngs=False, **options
            )
            self.attention_norm = nnx.LayerNorm(width, **options)
            self.up = nnx.Linear(width, 4 * width, **options)
            self.down = nnx.Linear(4 * width, width, **options)
            self.mlp_norm = nnx.LayerNorm(width, **options)

        def __call__(self, x: Array) -> Array:
            x = self.attention_norm(x + self.attention(x))
            return self.mlp_norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))

    return nnx.Sequential(*(Layer() for _ in range(depth)))


def _random_bert_and_inputs(key: Array, inputs: Normal) -> list[Any]:
    from flax import nnx

    first, second = jax.random.split(key)
    _, state = nnx.split(_bert(first, inputs.shape[-1], inputs.dtype))
    return [state, inputs.draw(second)]


def _encode(state: Any, x: Array) -> Array:
    from flax import nnx

    graph, _ = nnx.split(nnx.eval_shape(lambda: _bert(jax.random.key(0), x.shape[-1], x.dtype)))
    return nnx.merge(graph, state)(x)


def _bert_inference(inputs: Normal) -> Row:
    arguments = functools.partial(_random_bert_and_inputs, inputs=inputs)
    return fused_row(f"Small BERT, inference, {inputs.dtype}, NNX", arguments, _encode)


def _bert_distillation(inputs: Normal) -> Row:
    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        state, x = _random_bert_and_inputs(first, inputs)
        return [midway(ADAMW, state), x, inputs.draw(second)]

    def losses(state: Any, x: Array, teacher: Array) -> Array:
        student = _encode(state, x).astype(jnp.float32)
        return optax.l2_loss(student, teacher.astype(jnp.float32)).mean(-1)

    return fused_row("Small BERT, AdamW, NNX", arguments, optimizer_step(ADAMW, losses))


class Tower(eqx.Module):
    """Maps one example's features to a unit vector."""

    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key: Array, width: int) -> None:
        first, second = jax.random.split(key)
        self.up = eqx.nn.Linear(width, 4 * width, dtype=jnp.bfloat16, key=first)
        self.down = eqx.nn.Linear(4 * width, width // 2, False, jnp.bfloat16, key=second)

    def __call__(self, features: Array) -> Array:
        embedding = self.down(jax.nn.gelu(self.up(features))).astype(jnp.float32)
        return (embedding / jnp.linalg.norm(embedding)).astype(features.dtype)


def _softmax_losses(logits: Array) -> Array:
    """CLIP's loss."""
    return (jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)) / 2 - logits.diagonal()


def _sigmoid_losses(logits: Array) -> Array:
    """SigLIP's loss."""
    signs = 2 * jnp.eye(len(logits)) - 1
    return -jax.nn.log_sigmoid(signs * (logits - 10)).sum(1)


def _contrastive(name: str, of_logits: Program, pairs: int, width: int) -> Row:
    def arguments(key: Array) -> list[Any]:
        *tower_keys, last = jax.random.split(key, 3)
        features = Normal((pairs, width))
        return [[Tower(key, width) for key in tower_keys], *drawing(features, features)(last)]

    def losses(towers: list[Tower], images: Array, texts: Array) -> Array:
        cosines = jax.vmap(towers[0])(images) @ jax.vmap(towers[1])(texts).T
        return of_logits(10 * cosines.astype(jnp.float32))

    name = f"Contrastive {name} loss, {pairs} pairs, gradients, Equinox"
    return fused_row(name, arguments, gradient_step(losses))


ROWS = [
    _contrastive("softmax", _softmax_losses, 8192, 1024),
    _contrastive("sigmoid", _sigmoid_losses, 8192, 1024),
    _bert_inference(Normal((128, 128, 384), "float32")),
    _bert_distillation(Normal((128, 128, 384))),
]
