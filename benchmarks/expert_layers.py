"""Whole layers of experts in plain JAX under `fuse`: routing, sorting, products and the sum.

With a few tokens the baseline is the same code. With thousands, XLA's `ragged_dot` would multiply
every row by every expert, so the baseline pads each expert's rows to one length instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, Program, Row, drawing, weights
from jax_cutlass import fuse

Array = jax.Array
Model = dict[str, Array]

# An expert's padded length over its mean. No token of the benchmark's is dropped at this.
_CAPACITY = 1.25


def _on_a_grid(array: Array, step: float) -> Array:
    """The router's sums are then exact, so every program sends a token to the same experts."""
    return (jnp.round(array.astype(jnp.float32) / step) * step).astype(array.dtype)


@dataclass(frozen=True)
class Layer:
    experts: int
    width: int
    hidden: int
    # How many experts each token goes to.
    top: int
    # Whether it has gpt-oss's biases, and its interleaved and clamped gate.
    is_gpt_oss: bool = False

    def __str__(self) -> str:
        name = f"{self.experts} experts of {self.width}x{self.hidden}, top {self.top}"
        return name + ", as in gpt-oss" * self.is_gpt_oss

    def draw(self, key: Array) -> Model:
        def stack(k: int, n: int) -> Normal:
            return Normal((self.experts, k, n), scale=k**-0.5)

        arrays = {
            "router": weights(self.width, self.experts),
            "down": stack(self.hidden, self.width),
        }
        if self.is_gpt_oss:
            arrays["packed"] = stack(self.width, 2 * self.hidden)
            arrays["packed bias"] = Normal((self.experts, 2 * self.hidden))
            arrays["down bias"] = Normal((self.experts, self.width))
        else:
            arrays |= dict.fromkeys(["gate", "up"], stack(self.width, self.hidden))
        model = dict(zip(arrays, drawing(*arrays.values())(key), strict=True))
        return model | {"router": _on_a_grid(model["router"], 2**-9)}

    def tokens(self, key: Array, count: int) -> Array:
        return _on_a_grid(Normal((count, self.width)).draw(key), 2**-4)

    def ragged(self, x: Array, model: Model) -> Array:
        shares, choices, order, sizes = self._route(x, model)

        def linear(rows: Array, matrix: Array, bias: Array | None = None) -> Array:
            product = jax.lax.ragged_dot(rows, matrix, sizes)
            return product if bias is None else product + bias[choices[order]]

        results = self._experts(x[order // self.top], model, linear)
        return self._combined(shares, results[jnp.argsort(order)])

    def padded(self, x: Array, model: Model) -> Array:
        shares, choices, order, sizes = self._route(x, model)
        capacity = 8 * int(_CAPACITY * len(order) / self.experts / 8)
        starts = jnp.cumsum(sizes) - sizes
        rows = x[order.at[starts[:, None] + jnp.arange(capacity)].get(mode="clip") // self.top]

        def linear(rows: Array, matrix: Array, bias: Array | None = None) -> Array:
            if bias is None:
                return rows @ matrix
            # In bfloat16, XLA's sum for the gradient of the bias errs by 13%.
            return (rows @ matrix + bias[:, None].astype(jnp.float32)).astype(rows.dtype)

        results = self._experts(rows, model, linear)
        return self._combined(shares, results[choices, jnp.argsort(order) - starts[choices]])

    def _route(self, x: Array, model: Model) -> tuple[Array, Array, Array, Array]:
        logits = jnp.dot(x, model["router"], preferred_element_type=jnp.float32)
        logits, choices = jax.lax.top_k(logits, self.top)
        choices = choices.ravel()
        sizes = jnp.bincount(choices, length=self.experts)
        return jax.nn.softmax(logits), choices, jnp.argsort(choices), sizes

    def _experts(self, rows: Array, model: Model, linear: Program) -> Array:
        if not self.is_gpt_oss:
            gate, up = (linear(rows, model[name]) for name in ("gate", "up"))
            return linear(jax.nn.silu(gate) * up, model["down"])
        packed = linear(rows, model["packed"], model["packed bias"])
        gate, up = jnp.minimum(packed[..., ::2], 7), packed[..., 1::2].clip(-7, 7)
        hidden = (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)
        return linear(hidden, model["down"], model["down bias"])

    def _combined(self, shares: Array, results: Array) -> Array:
        by_token = results.reshape(*shares.shape, self.width)
        return (shares[..., None] * by_token).sum(1).astype(results.dtype)

    def training(self, tokens: int) -> Row:
        def arguments(key: Array) -> list[Any]:
            first, second = jax.random.split(key)
            return [self.tokens(first, tokens), self.draw(second)]

        def step(layer: Callable[[Array, Model], Array]) -> Program:
            def loss(x: Array, model: Model) -> Array:
                return (layer(x, model).astype(jnp.float32) ** 2).mean()

            return jax.value_and_grad(loss, (0, 1))

        name = f"{self}, training on {tokens} tokens, against padded experts"
        return Row(
            "expert-layers", name, 1.0, arguments, fuse(step(self.ragged)), step(self.padded)
        )

    def decoding(self, tokens: int, layers: int = 1) -> Row:
        def arguments(key: Array) -> list[Any]:
            keys = jax.random.split(key, (2, layers))
            return [[self.tokens(own, tokens) for own in keys[0]], list(map(self.draw, keys[1]))]

        def step(inputs: list[Array], models: list[Model]) -> list[Array]:
            """Each layer waits for the last, whose rounding errors must not change its routes."""
            results: list[Array] = []
            for x, model in zip(inputs, models, strict=True):
                results.append(self.ragged(x + 1e-30 * results[-1] if results else x, model))
            return results

        name = f"{self}, {tokens} token{'s' * (tokens > 1)}" + f", {layers} layers" * (layers > 1)
        return Row("expert-layers", name, 1.0, arguments, fuse(step), step)


QWEN, MIXTRAL, GPT_OSS = (
    Layer(128, 2048, 768, 8),
    Layer(8, 4096, 14336, 2),
    Layer(32, 2880, 2880, 4, True),
)

ROWS = [
    replace(QWEN.training(16384), most_microseconds=7800),
    replace(QWEN.decoding(1, layers=8), most_microseconds=350),
    *(
        row
        for layer in (MIXTRAL, GPT_OSS)
        for row in (layer.decoding(1), layer.decoding(16), layer.training(8192))
    ),
]
