"""Each token's cross-entropy and its gradients, a chunk of tokens at a time."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import BOOL, FLOAT16, INT32, DType, accumulator_for
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.placement import conform, varying_axes, varying_type
from jax_cutlass._epilogue.program import Builder, Program
from jax_cutlass._epilogue.reducers import MAXIMUM, SUM, SUM_DIFFERENCE, SUM_EXP
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.softmax.derivative import Derivative, softmax_costs

_TOKENS, _WORDS, _WIDTH = 0, 1, 2
# Cotangents are scaled to about 2^8, so that float16 neither loses nor overflows a logit's.
_COTANGENT_EXPONENT = 8
# The power of two that does so stays well within float32's normal numbers, as its inverse does.
_LARGEST_SCALING = 100
# Each word's weight in the mean logit, up to a factor. A sum of the lowest floats stays finite.
_SHARE = 2.0**-20

# The positions of the arrays that have gradients.
X, W, BIAS = range(3)


@dataclass(frozen=True)
class TokenLosses:
    """Computes each token's loss from the arrays `[x, w, bias]`, where x is `[tokens, width]`.

    The bias may be None. It and w may have zeros beyond the vocabulary, where a label picks
    nothing.
    """

    vocabulary: Any
    transpose_w: bool
    soft_cap: float | None
    label_smoothing: float
    z_loss: float
    allows_tf32: bool

    def __call__(self, arrays: Sequence[Any], labels: jax.Array) -> jax.Array:
        x, w, bias = arrays
        spec = self._spec(arrays)

        def step(_: None, x: jax.Array, labels: jax.Array) -> Any:
            return None, self._finish(*gemm(spec, *_inputs(x, w, bias, labels)))

        return self._over_chunks(step, None, x, labels)[1]

    def with_gradients(
        self,
        arrays: Sequence[Any],
        labels: jax.Array,
        cotangents: jax.Array,
        wanted: Collection[int],
    ) -> tuple[jax.Array, dict[int, jax.Array]]:
        """Returns the losses, and the unrounded gradients of the arrays `wanted`."""
        x, w, bias = arrays
        spec, wide = self._spec(arrays), accumulator_for(x.dtype, w.dtype)
        perturbed = [("product", 0)] if X in wanted or W in wanted else []
        perturbed += [("operand", 1)] if BIAS in wanted else []
        largest = abs(lax.stop_gradient(cotangents)).max(initial=0)
        exponent = jnp.frexp(largest)[1] - _COTANGENT_EXPONENT
        exponent = jnp.clip(exponent, -_LARGEST_SCALING, _LARGEST_SCALING)
        unit = jnp.ldexp(jnp.ones((), wide), exponent) if x.dtype == FLOAT16 else 1

        def unrounded(array: jax.Array) -> Any:
            return varying_type(jax.typeof(array), varying_axes([jax.typeof(x)])).update(dtype=wide)

        def step(sums: dict[int, Any], x: jax.Array, labels: jax.Array, cotangents: Any) -> Any:
            inputs = _inputs(x, w, bias, labels)
            derivative = Derivative(spec, list(map(jax.typeof, inputs)), perturbed)
            (maximum, *statistics), saved = derivative.forward(inputs)
            losses, pull_back = jax.vjp(functools.partial(self._finish, maximum), *statistics)
            product, operands = derivative.backward((x, w), saved, pull_back(cotangents / unit))
            sums, rows = dict(sums), {}
            if product and X in wanted:
                rows[X] = product.factor_gradient(X, w, unrounded(x))
            if product and W in wanted:
                sums[W] = product.factor_gradient(W, x, unrounded(w), onto=sums.get(W))
            if BIAS in wanted:
                sums[BIAS] = sums.get(BIAS, 0) + conform(operands[0], unrounded(bias))
            return sums, (losses, rows)

        summed = [place for place in wanted if place != X and self._chunks(x.shape[0]) > 1]
        zeros = {i: conform(jnp.zeros_like(arrays[i], wide), unrounded(arrays[i])) for i in summed}
        sums, (losses, rows) = self._over_chunks(step, zeros, x, labels, cotangents.astype(wide))
        return losses, {place: gradient * unit for place, gradient in (sums | rows).items()}

    def _spec(self, arrays: Sequence[Any]) -> GemmSpec:
        x, w, bias = arrays
        is_padded = w.shape[0 if self.transpose_w else 1] != self.vocabulary
        program = self._program(accumulator_for(x.dtype, w.dtype), bias is not None, is_padded)
        reducers = (MAXIMUM, SUM_EXP, SUM, SUM_DIFFERENCE)[: len(program.outputs)]
        return GemmSpec(
            a=(_TOKENS, _WIDTH),
            b=(_WORDS, _WIDTH) if self.transpose_w else (_WIDTH, _WORDS),
            space=(_TOKENS, _WORDS),
            program=program,
            results=tuple(Result((_TOKENS,), reducer) for reducer in reducers),
            operands=((_TOKENS,), *[(_WORDS,)] * (bias is not None)),
            allows_tf32=self.allows_tf32,
            # `with_gradients` scales the cotangents into float16's range.
            nominal_dtype=FLOAT16 if x.dtype == FLOAT16 else None,
            unpadded=((_WORDS, self.vocabulary),) * is_padded,
        )

    def _program(self, wide: DType, has_bias: bool, is_padded: bool) -> Program:
        """Returns the program whose outputs are reduced to the statistics that `_finish` takes."""
        builder = Builder()
        logit, index = builder.add("product", (), wide, 0), builder.add("index", (), INT32, _WORDS)
        bias = builder.add("operand", (), wide, 1)
        if has_bias:
            logit = builder.apply("add", logit, bias)
        if self.soft_cap is not None:
            cap, inverse = (builder.constant(c, wide) for c in (self.soft_cap, 1 / self.soft_cap))
            squashed = builder.apply("tanh", builder.apply("mul", logit, inverse))
            logit = builder.apply("mul", squashed, cap)
            if has_bias:
                is_allowed = builder.add("ne", (bias, builder.constant(-math.inf, wide)), BOOL)
                logit = builder.masked(logit, is_allowed, -math.inf)
        is_word = None
        if is_padded:
            is_word = builder.add("lt", (index, builder.constant(self.vocabulary, INT32)), BOOL)
        exponent = builder.masked(logit, is_word, -math.inf)
        is_label = builder.add("eq", (index, builder.add("operand", (), INT32, 0)), BOOL)
        outputs = [builder.apply("stop_gradient", exponent), exponent]
        outputs.append(builder.masked(exponent, is_label))
        if self.label_smoothing:
            share = builder.masked(builder.constant(_SHARE, wide), is_word)
            outputs.append(builder.apply("weighted", exponent, share))
        return builder.finish(outputs)

    def _finish(
        self, maximum: jax.Array, total: jax.Array, picked: jax.Array, *differences: jax.Array
    ) -> jax.Array:
        """Returns the losses. `total` sums exponentials, and only smoothing has `differences`."""
        # Differences come first, as a huge maximum would swallow the logarithm.
        distance = maximum - picked
        if self.label_smoothing:
            uniform = differences[0] * (-self.label_smoothing / _SHARE / self.vocabulary)
            share = 1 - self.label_smoothing
            distance = uniform + (share * distance if share else 0)
        loss = distance + jnp.log(total)
        return loss + self.z_loss * jnp.square(maximum + jnp.log(total)) if self.z_loss else loss

    def _chunks(self, tokens: Any) -> int:
        if not isinstance(tokens, int) or not isinstance(self.vocabulary, int):
            return 1
        costs = softmax_costs()
        longest = max(costs.chunk_tokens, costs.chunk_logits // self.vocabulary)
        least = divide_up(max(tokens, 1), longest)
        # One more chunk is better than padding the tokens.
        return next((count for count in range(least, least + 2) if tokens % count == 0), least)

    def _over_chunks(self, step: Callable[..., Any], start: Any, *arrays: jax.Array) -> Any:
        """Scans `step(carry, *chunks)`, which gives the carry and arrays with a row for each token.

        Chunk c has every `count`-th token from c on, so sharded tokens stay where they are.
        """
        tokens = arrays[0].shape[0]
        if (count := self._chunks(tokens)) == 1:
            return step(start, *arrays)
        rows = divide_up(tokens, count)

        def split(array: jax.Array) -> jax.Array:
            array = jnp.pad(array, [(0, rows * count - tokens)] + [(0, 0)] * (array.ndim - 1))
            return array.reshape(rows, count, *array.shape[1:]).swapaxes(0, 1)

        def join(array: jax.Array) -> jax.Array:
            return array.swapaxes(0, 1).reshape(rows * count, *array.shape[2:])[:tokens]

        carry, stacks = lax.scan(
            lambda carry, chunks: step(carry, *chunks), start, list(map(split, arrays))
        )
        return carry, jax.tree.map(join, stacks)


def _inputs(x: jax.Array, w: jax.Array, bias: jax.Array | None, labels: jax.Array) -> list[Any]:
    return [x, w, labels, *([] if bias is None else [bias])]
