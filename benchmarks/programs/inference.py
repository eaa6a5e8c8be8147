"""Decoding and prefill on four layers of Llama 8B's size, with a key-value cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.programs import matrices
from benchmarks.programs.decoder import Decoder
from benchmarks.programs.fused_row import NEVER_SLOWER, fused_row
from benchmarks.row import Normal, Row

UNROLLED = Decoder(width=4096, hidden=14336, heads=32, key_value_heads=8, depth=4)
SCANNED = replace(UNROLLED, scanned=True)

_FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "bf16": jnp.asarray,
    "int8 scaled before": matrices.Int8ScaledBefore.of,
    "int8 scaled after": matrices.Int8ScaledAfter.of,
    "int8 by int8": matrices.Int8ByInt8.of,
    "int4 groups": matrices.Int4Groups.of,
    "fp8 blocks": matrices.Float8Blocks.of,
}


def _random_arguments(
    key: jax.Array, decoder: Decoder, storage: str, batch: int, tokens: int, context: int
) -> list[Any]:
    keys = jax.random.split(key, 3)
    return [
        decoder.random_layers(keys[0], _FORMATS[storage]),
        Normal((batch, tokens, decoder.width)).draw(keys[1]),
        decoder.random_caches(keys[2], batch, context),
    ]


def decoding(decoder: Decoder, storage: str, target: float = NEVER_SLOWER) -> Row:
    def arguments(key: jax.Array) -> list[Any]:
        position = jnp.int32(1000)
        return [*_random_arguments(key, decoder, storage, 8, 1, context=1024), position]

    name = f"Llama decoding, batch 8, {storage}, {'scan' if decoder.scanned else 'unrolled'}"
    return fused_row(name, arguments, decoder, target=target)


def _prefill(decoder: Decoder, storage: str, target: float = NEVER_SLOWER) -> Row:
    def arguments(key: jax.Array) -> list[Any]:
        return _random_arguments(key, decoder, storage, 4, 1024, context=2048)

    return fused_row(f"Llama prefill, 4x1024 tokens, {storage}", arguments, decoder, target=target)


ROWS = [
    decoding(UNROLLED, "int8 scaled before", 1.3),
    decoding(SCANNED, "int8 scaled before", 1.3),
    decoding(UNROLLED, "int8 scaled after"),
    decoding(SCANNED, "int8 scaled after"),
    decoding(UNROLLED, "int8 by int8"),
    _prefill(UNROLLED, "bf16"),
    _prefill(UNROLLED, "int8 scaled before"),
    _prefill(UNROLLED, "int8 scaled after"),
    _prefill(UNROLLED, "int8 by int8", 1.1),
]
