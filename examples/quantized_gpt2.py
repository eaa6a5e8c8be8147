"""Quantises the layers of the published GPT-2, and prints its perplexity and decoding speed.

    python examples/quantized_gpt2.py                   # downloads the weights, about 550 MB
    python examples/quantized_gpt2.py --text book.txt   # in place of Python's language reference
    python examples/quantized_gpt2.py --random          # offline, with random weights and tokens

It needs what gpt2.py needs.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import optax
from gpt2 import published_model, seconds
from gpt2_model import Config, random_parameters

from jax_cutlass import cutlass_gemm, quantize

FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "bfloat16": lambda w: w.astype(jnp.bfloat16),
    "int8 columns": lambda w: quantize(w, "int8", (len(w), 1)),
    "float8 blocks": lambda w: quantize(w, "float8_e4m3fn", (128, 128)),
    "int4 groups of 128": lambda w: quantize(w, "uint4", (128, 1), symmetric=False),
    "int4 groups of 32": lambda w: quantize(w, "uint4", (32, 1), symmetric=False),
}
# Each layer's keys and values, as `[2, batch, length, heads, head width]`.
Cache = list[jax.Array]


def converted(parameters: Any, convert: Callable[[jax.Array], Any]) -> Any:
    """The embeddings, biases and norms stay in bfloat16."""
    return jax.tree.map_with_path(
        lambda path, leaf: convert(leaf) if path[-1].key == "kernel" else leaf.astype(jnp.bfloat16),
        parameters["params"],
    )


def dense(layer: Any, x: jax.Array, **options: Any) -> Any:
    return cutlass_gemm(x, layer["kernel"], bias=layer["bias"], **options)


def norm(layer: Any, x: jax.Array) -> jax.Array:
    standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
    return (standard * layer["scale"] + layer["bias"]).astype(x.dtype)


def empty_cache(config: Config, batch: int, length: int) -> Cache:
    shape = (2, batch, length, config.heads, config.width // config.heads)
    return [jnp.zeros(shape, jnp.bfloat16)] * config.layers


def forward(
    config: Config, model: Any, cache: Cache, tokens: jax.Array, start: jax.Array | int
) -> tuple[jax.Array, Cache]:
    """The logits after `tokens`, which follow the `start` tokens that are in the cache."""
    places = start + jnp.arange(tokens.shape[1])
    x = model["words"]["embedding"][tokens] + model["places"]["embedding"][places]
    is_seen = jnp.arange(cache[0].shape[2]) <= places[:, None]
    new_cache = []
    for layer, old in enumerate(cache):
        block = model[f"block_{layer}"]
        qkv = dense(block["qkv"], norm(block["attention_norm"], x))
        qkv = jnp.moveaxis(qkv.reshape(*tokens.shape, 3, config.heads, -1), 2, 0)
        new_cache.append(jax.lax.dynamic_update_slice_in_dim(old, qkv[1:], start, 2))
        keys, values = new_cache[-1]
        mixed = jax.nn.dot_product_attention(qkv[0], keys, values, mask=is_seen)
        x = dense(block["attention_out"], mixed.reshape(x.shape), c=x)
        hidden = dense(block["up"], norm(block["mlp_norm"], x), activation="gelu")
        x = dense(block["down"], hidden, c=x)
    x, words = norm(model["final_norm"], x), model["words"]["embedding"]
    return cutlass_gemm(x, words, transpose_b=True, out_dtype=jnp.float32), new_cache


@functools.partial(jax.jit, static_argnums=0)
def perplexity(config: Config, model: Any, windows: jax.Array) -> jax.Array:
    def loss(window: jax.Array) -> jax.Array:
        cache = empty_cache(config, 1, len(window) - 1)
        logits, _ = forward(config, model, cache, window[None, :-1], 0)
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], window[1:]).mean()

    return jnp.exp(jax.lax.map(loss, windows).mean())


@functools.partial(jax.jit, static_argnums=(0, 3))
def decode(config: Config, model: Any, first: jax.Array, steps: int) -> jax.Array:
    """The likeliest tokens after each of `first`, as `[batch, steps]`."""

    def step(carry: tuple[jax.Array, Cache], place: jax.Array) -> Any:
        logits, cache = forward(config, model, carry[1], carry[0][:, None], place)
        token = logits[:, 0].argmax(-1)
        return (token, cache), token

    carry = first, empty_cache(config, len(first), steps)
    return jax.lax.scan(step, carry, jnp.arange(steps))[1].T


def report(config: Config, parameters: Any, windows: jax.Array, steps: int) -> None:
    print(f"{windows[:, 1:].size} tokens, on {jax.devices()[0].device_kind}.")
    print(f"{'Weights':20}{'Layers, MB':>12}{'Perplexity':>12}{'Tokens a second':>17}")
    for name, convert in FORMATS.items():
        model = converted(parameters, convert)
        layers = jax.tree.leaves([model[f"block_{layer}"] for layer in range(config.layers)])
        size = sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in layers) / 8e6
        speed = steps / seconds(decode, (config, model, windows[0, :1], steps), repeats=3)
        print(f"{name:20}{size:12.1f}{perplexity(config, model, windows):12.2f}{speed:17.0f}")


def main() -> None:
    config, on_gpu = Config(), jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="use random weights and tokens")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure perplexity on")
    parser.add_argument("--windows", type=int, default=16 if on_gpu else 2, help="of 1024 tokens")
    parser.add_argument("--steps", type=int, default=256 if on_gpu else 4, help="tokens to decode")
    options = parser.parse_args()
    if min(options.windows, options.steps) < 1 or options.steps > config.context:
        parser.error(f"counts must be positive, and --steps at most {config.context}")
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    most = options.windows * config.context
    if options.random:
        parameters = random_parameters(config, jax.random.key(0))
        tokens = jax.random.randint(jax.random.key(1), (most,), 0, config.vocabulary)
    else:
        parameters, tokenizer = published_model(config)
        tokens = jnp.array(tokenizer.encode(text).ids[:most])
    if len(tokens) < 2:
        parser.error("the text must have two tokens or more")
    length = min(len(tokens), config.context)
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    report(config, parameters, windows, options.steps)
    if not on_gpu:
        print("There is no GPU here, so XLA's own operations stood in for the kernels.")


if __name__ == "__main__":
    main()
