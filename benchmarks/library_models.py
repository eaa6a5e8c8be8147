"""The rows that train scanned decoders of other sizes, written with Flax and Equinox."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.decoder import causal_attention, rms_norm, rotated
from benchmarks.row import Program, Row
from jax_cutlass import fuse

Array = jax.Array
BATCH, LENGTH, HEAD_WIDTH = 8, 1024, 64


@dataclass(frozen=True)
class Config:
    depth: int
    width: int
    hidden: int
    vocabulary: int
    activation: Callable[[Array], Array]
    # Of the activations. Parameters are float32.
    dtype: Any = jnp.bfloat16

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        square = dict.fromkeys(["query", "key", "value", "out"], (self.width, self.width))
        gates = dict.fromkeys(["gate", "up"], (self.width, self.hidden))
        return square | gates | {"down": (self.hidden, self.width)}


def _layer(config: Config, layers: Callable[[str], Program], x: Array) -> Array:
    """`layers` gives the library's own linear layer, or norm, for a name."""
    normed, positions = layers("attention_norm")(x), jnp.arange(x.shape[1])
    q, k, v = (
        layers(name)(normed).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        for name in ("query", "key", "value")
    )
    mixed = causal_attention(rotated(q, positions), rotated(k, positions), v)
    x = x + layers("out")(mixed.reshape(x.shape))
    normed = layers("mlp_norm")(x)
    return x + layers("down")(config.activation(layers("gate")(normed)) * layers("up")(normed))


_NORMS = ("attention_norm", "mlp_norm")
# From a key to the layers' parameters, and from those and an input to the output.
Stack = tuple[Callable[[Array], Any], Callable[[Any, Array], Array]]


def _linen(config: Config) -> Stack:
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: Array, _: None) -> tuple[Array, None]:
            def layers(name: str) -> nn.Module:
                if name in _NORMS:
                    return nn.RMSNorm(dtype=config.dtype, name=name)
                width = config.matrices[name][1]
                return nn.Dense(width, use_bias=False, dtype=config.dtype, name=name)

            return _layer(config, layers, x), None

    axes: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model: Any = nn.scan(Block, length=config.depth, **axes)()
    example = jnp.zeros((1, 128, config.width), config.dtype)
    return lambda key: model.init(key, example, None), lambda own, x: model.apply(own, x, None)[0]


def _nnx(config: Config) -> Stack:
    from flax import nnx

    def block(key: Array) -> Any:
        options: dict[str, Any] = {"dtype": config.dtype, "rngs": nnx.Rngs(key)}
        layers: dict[str, Any] = {name: nnx.RMSNorm(config.width, **options) for name in _NORMS}
        for name, (inputs, outputs) in config.matrices.items():
            layers[name] = nnx.Linear(inputs, outputs, use_bias=False, **options)
        return nnx.Dict(layers)

    def blocks(key: Array) -> Any:
        return nnx.vmap(block)(jax.random.split(key, config.depth))

    def apply(state: Any, x: Array) -> Array:
        graph = nnx.graphdef(nnx.eval_shape(blocks, jax.random.key(0)))
        scanned = nnx.scan(
            lambda x, own: _layer(config, own.__getitem__, x),
            in_axes=(nnx.Carry, 0),
            out_axes=nnx.Carry,
        )
        result: Array = scanned(x, nnx.merge(graph, state))
        return result

    return lambda key: nnx.state(blocks(key)), apply


def _equinox(config: Config) -> Stack:
    def block(key: Array) -> dict[str, eqx.Module]:
        keys = jax.random.split(key, len(config.matrices))
        return {name: eqx.nn.RMSNorm(config.width, use_bias=False) for name in _NORMS} | {
            name: eqx.nn.Linear(*sizes, use_bias=False, key=own)
            for own, (name, sizes) in zip(keys, config.matrices.items(), strict=True)
        }

    def advance(x: Array, own: Any) -> tuple[Array, None]:
        cast = jax.tree.map(lambda array: array.astype(config.dtype), own)
        return _layer(config, lambda name: jax.vmap(jax.vmap(cast[name])), x), None

    return (
        lambda key: eqx.filter_vmap(block)(jax.random.split(key, config.depth)),
        lambda blocks, x: jax.lax.scan(advance, x, blocks)[0],
    )


def _row(how: str, stack: Callable[[Config], Stack], config: Config) -> Row:
    def arguments(key: Array) -> list[Any]:
        keys = jax.random.split(key, 3)
        words = 0.02 * jax.random.normal(keys[0], (config.vocabulary, config.width))
        text = jax.random.randint(keys[1], (BATCH, LENGTH + 1), 0, config.vocabulary)
        return [{"words": words, "layers": stack(config)[0](keys[2])}, text]

    def loss(config: Config, model: Any, text: Array) -> Array:
        words = model["words"].astype(config.dtype)
        x = stack(config)[1](model["layers"], words[text[:, :-1]])
        logits = (rms_norm(x, jnp.ones((), x.dtype)) @ words.T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    step, in_float32 = (
        jax.value_and_grad(functools.partial(loss, each))
        for each in (config, replace(config, dtype=jnp.float32))
    )

    def reference(model: Any, text: Array) -> Any:
        """A sequence at a time, as attention in float32 takes much memory."""
        steps = jax.lax.map(lambda sequence: in_float32(model, sequence[None]), text)
        return jax.tree.map(lambda values: values.mean(0), steps)

    name = f"{how}, {config.depth} layers of {config.width}x{config.hidden}, fuse"
    return Row("llama", name, 1.15, arguments, fuse(step), step, reference, memory_target=0.45)


ROWS = [
    _row("linen nn.scan, GeGLU", _linen, Config(8, 1536, 6144, 64000, jax.nn.gelu)),
    _row("nnx.scan, SwiGLU", _nnx, Config(16, 1024, 2816, 32000, jax.nn.silu)),
    _row("Equinox scan, ReGLU", _equinox, Config(4, 2560, 6912, 50304, jax.nn.relu)),
]
