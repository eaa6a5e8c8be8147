"""Training and fine-tuning of a Llama-style language model."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.decoder import Decoder, gated_mlp, rms_norm
from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.matrices import LowRankAdapted, random_adapter
from benchmarks.programs.steps import ADAMW, gradient_step, midway, optimizer_step
from benchmarks.row import Normal, Row, drawing, weights

Array = jax.Array

_RANK = 16
_SMALL = Decoder(width=1024, hidden=2816, heads=16, key_value_heads=4, depth=2)


def _cast(parameters: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), parameters)


def _random_model_and_text(
    key: Array, decoder: Decoder, vocabulary: int = 32000, batch: int = 8, length: int = 1024
) -> list[Any]:
    keys = jax.random.split(key, 3)
    model = {
        "words": Normal((vocabulary, decoder.width), scale=0.02).draw(keys[0]),
        "layers": decoder.random_layers(keys[1]),
        "gain": jnp.ones(decoder.width, jnp.bfloat16),
    }
    return [model, jax.random.randint(keys[2], (batch, length + 1), 0, vocabulary)]


def _next_token_losses(decoder: Decoder, model: dict[str, Any], text: Array) -> Array:
    x, _ = decoder(model["layers"], model["words"][text[:, :-1]])
    logits = (rms_norm(x, model["gain"]) @ model["words"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])


def _mixed_precision(decoder: Decoder) -> Row:
    """The optimizer keeps float32 weights, and the model runs on a bfloat16 copy."""

    def arguments(key: Array) -> list[Any]:
        model, text = _random_model_and_text(key, decoder)
        return [midway(ADAMW, _cast(model, jnp.float32)), text]

    losses = functools.partial(_next_token_losses, decoder)
    step = optimizer_step(ADAMW, lambda model, text: losses(_cast(model, jnp.bfloat16), text))
    return fused_row("Llama, AdamW", arguments, step, reference=optimizer_step(ADAMW, losses))


def _gradients(how: str, decoder: Decoder) -> Row:
    arguments = functools.partial(_random_model_and_text, decoder=decoder)
    step = gradient_step(functools.partial(_next_token_losses, decoder))
    return fused_row(f"Llama gradients, {how}", arguments, step)


def _random_adapters(key: Array, frozen: dict[str, Array]) -> dict[str, list[Array]]:
    keys = dict(zip(frozen, jax.random.split(key, len(frozen)), strict=True))
    return {name: random_adapter(keys[name], frozen[name], _RANK) for name in frozen}


def _adapted(frozen: dict[str, Array], adapters: dict[str, list[Array]]) -> dict[str, Any]:
    return {name: LowRankAdapted(frozen[name], *adapters[name]) for name in frozen}


def _adapted_model(decoder: Decoder) -> Row:
    """LoRA on all seven matrices of each layer of a scanned decoder."""

    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        model, text = _random_model_and_text(first, decoder)
        return [_random_adapters(second, model["layers"]["matrices"]), text, model]

    def losses(adapters: Any, text: Array, model: dict[str, Any]) -> Array:
        layers = model["layers"] | {"matrices": _adapted(model["layers"]["matrices"], adapters)}
        return _next_token_losses(decoder, model | {"layers": layers}, text)

    name = f"Llama gradients, LoRA of rank {_RANK}, scan over checkpoint"
    return fused_row(name, arguments, gradient_step(losses))


def _adapted_mlp(tokens: int, width: int, hidden: int) -> Row:
    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        rows, wide = Normal((tokens, width)), weights(width, hidden)
        x, wanted, gate, up, down = drawing(rows, rows, wide, wide, weights(hidden, width))(first)
        frozen = {"gate": gate, "up": up, "down": down}
        return [(_random_adapters(second, frozen), x), wanted, frozen]

    def losses(variables: Any, wanted: Array, frozen: dict[str, Array]) -> Array:
        # Earlier layers would need the gradient of `x`.
        adapters, x = variables
        result = x + gated_mlp(_adapted(frozen, adapters), x)
        return optax.l2_loss(result.astype(jnp.float32), wanted.astype(jnp.float32)).mean(-1)

    name = f"SwiGLU MLP gradients {tokens}x{width}x{hidden}, LoRA of rank {_RANK}"
    return fused_row(name, arguments, gradient_step(losses))


ROWS = [
    _adapted_mlp(8192, 2048, 8192),
    _adapted_model(replace(_SMALL, depth=4, scanned=True, checkpointed=True)),
    _gradients("scan", replace(_SMALL, depth=4, scanned=True)),
    _gradients("scan over checkpoint", replace(_SMALL, depth=4, scanned=True, checkpointed=True)),
    _mixed_precision(_SMALL),
]
