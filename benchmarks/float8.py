"""The rows in float8, against XLA in bfloat16."""

from dataclasses import replace

import jax

from benchmarks.language_models import llama_row
from benchmarks.row import Normal, Row, drawing, weights
from benchmarks.training import swiglu_row
from jax_cutlass import fuse


def _in_float8(row: Row, most_error: float) -> Row:
    name, ours = f"{row.name} in float8", fuse(row.xla, float8=True)
    return replace(
        row, group="float8", name=name, ours=ours, most_error=most_error, memory_target=None
    )


def _inference_row(target: float, tokens: int, width: int, hidden: int) -> Row:
    def layer(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    up = weights(width, hidden)
    data = drawing(Normal((tokens, width)), up, up, weights(hidden, width))
    return Row(
        "float8", f"SwiGLU MLP {tokens}x{width}x{hidden} forward", target, data, layer, layer
    )


ROWS = [
    _in_float8(swiglu_row(1.5, 8192, 4096, 14336), 0.07),
    _in_float8(swiglu_row(1.35, 8192, 2048, 8192), 0.07),
    _in_float8(_inference_row(1.5, 8192, 4096, 14336), 0.07),
    # The errors of its 32 residual branches add as independent ones would, at the most.
    _in_float8(llama_row("unrolled", 4, 1.25, 1.0), 0.07 * 32**0.5),
]
