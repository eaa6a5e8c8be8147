"""The rows that train an unedited model of Llama 1B's shape, in plain JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.decoder import causal_attention, rms_norm, rotated
from benchmarks.row import Normal, Program, Row, drawing
from jax_cutlass import fuse

Array = jax.Array
Layer = dict[str, Any]

DEPTH, WIDTH, HIDDEN, VOCABULARY, LENGTH = 16, 2048, 8192, 128256, 2048
HEADS, KEY_VALUE_HEADS, HEAD_WIDTH = 32, 8, 64
RANK = 16
# For each matrix, the sizes of the axes that it sums over and of those that it makes.
_MATRICES = {
    "query": ((WIDTH,), (HEADS, HEAD_WIDTH)),
    "key": ((WIDTH,), (KEY_VALUE_HEADS, HEAD_WIDTH)),
    "value": ((WIDTH,), (KEY_VALUE_HEADS, HEAD_WIDTH)),
    "out": ((HEADS, HEAD_WIDTH), (WIDTH,)),
    "gate": ((WIDTH,), (HIDDEN,)),
    "up": ((WIDTH,), (HIDDEN,)),
    "down": ((HIDDEN,), (WIDTH,)),
}


def _project(layer: Layer, name: str, x: Array, inputs: str, outputs: str) -> Array:
    result = jnp.einsum(f"bt{inputs},{inputs}{outputs}->bt{outputs}", x, layer[name])
    if "adapters" not in layer:
        return result
    a, b = layer["adapters"][name]
    thin = jnp.einsum(f"bt{inputs},{inputs}r->btr", x, a)
    return result + 2 * jnp.einsum(f"btr,r{outputs}->bt{outputs}", thin, b)


def _layer(x: Array, layer: Layer) -> tuple[Array, None]:
    project, positions = functools.partial(_project, layer), jnp.arange(x.shape[1])
    normed = rms_norm(x, layer["attention gain"])
    q, k, v = (project(name, normed, "d", "hk") for name in ("query", "key", "value"))
    x = x + project(
        "out", causal_attention(rotated(q, positions), rotated(k, positions), v), "hk", "d"
    )
    normed = rms_norm(x, layer["mlp gain"])
    gate, up = (project(name, normed, "d", "f") for name in ("gate", "up"))
    return x + project("down", jax.nn.silu(gate) * up, "f", "d"), None


def _loss(model: dict[str, Any], text: Array, *, checkpointed: bool) -> Array:
    x, layers = model["words"][text[:, :-1]], model["layers"]
    if isinstance(layers, list):
        for layer in layers:
            x, _ = (jax.checkpoint(_layer) if checkpointed else _layer)(x, layer)
    else:
        x, _ = jax.lax.scan(jax.checkpoint(_layer) if checkpointed else _layer, x, layers)
    logits = (rms_norm(x, model["gain"]) @ model["words"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def _adapted_loss(
    adapters: Any, text: Array, model: dict[str, Any], *, checkpointed: bool
) -> Array:
    layers = model["layers"] | {"adapters": adapters}
    return _loss(model | {"layers": layers}, text, checkpointed=checkpointed)


def _stack(inputs: tuple[int, ...], outputs: tuple[int, ...], scale: float | None = None) -> Normal:
    return Normal((DEPTH, *inputs, *outputs), scale=scale or math.prod(inputs) ** -0.5)


def _random_model(key: Array) -> dict[str, Any]:
    stacks = (_stack(*sizes) for sizes in _MATRICES.values())
    words, *matrices = drawing(Normal((VOCABULARY, WIDTH), scale=0.02), *stacks)(key)
    gains = dict.fromkeys(["attention gain", "mlp gain"], jnp.ones((DEPTH, WIDTH), jnp.bfloat16))
    layers = dict(zip(_MATRICES, matrices, strict=True)) | gains
    return {"words": words, "layers": layers, "gain": jnp.ones(WIDTH, jnp.bfloat16)}


def _random_adapters(key: Array) -> dict[str, list[Array]]:
    """The second of each pair has moved a little from zero."""
    keys = jax.random.split(key, len(_MATRICES))
    return {
        name: drawing(_stack(inputs, (RANK,)), _stack((RANK,), outputs, 0.02))(own)
        for own, (name, (inputs, outputs)) in zip(keys, _MATRICES.items(), strict=True)
    }


def llama_row(how: str, batch: int, target: float, memory: float) -> Row:
    def arguments(key: Array) -> list[Any]:
        keys = jax.random.split(key, 3)
        model, text = (
            _random_model(keys[0]),
            jax.random.randint(keys[1], (batch, LENGTH + 1), 0, VOCABULARY),
        )
        if how == "unrolled":
            stacks = model["layers"]
            model["layers"] = [{name: stacks[name][i] for name in stacks} for i in range(DEPTH)]
        return [_random_adapters(keys[2]), text, model] if "LoRA" in how else [model, text]

    def step_of(checkpointed: bool) -> Program:
        loss = _adapted_loss if "LoRA" in how else _loss
        return jax.value_and_grad(functools.partial(loss, checkpointed=checkpointed))

    def reference(variables: Any, text: Array, *frozen: Any) -> Any:
        """A sequence at a time and with checkpoints, as attention in float32 takes much memory."""

        def add(total: Any, sequence: Array) -> tuple[Any, None]:
            step = step_of(checkpointed=True)(variables, sequence[None], *frozen)
            return jax.tree.map(lambda so_far, own: so_far + own / batch, total, step), None

        return jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, variables)), text)[0]

    step, name = step_of("checkpoint" in how), f"Llama 1B, {batch}x{LENGTH} tokens, {how}, fuse"
    return Row("llama", name, target, arguments, fuse(step), step, reference, memory_target=memory)


ROWS = [
    llama_row("scan over checkpoint", 8, 1.08, 0.6),
    llama_row("scan", 4, 1.15, 0.45),
    llama_row("unrolled", 4, 1.08, 0.8),
    llama_row("LoRA of rank 16, scan over checkpoint", 8, 1.10, 0.8),
]
