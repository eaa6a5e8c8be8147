"""Trains an unedited Llama with and without `fuse`, and compares predictions, time and memory.

    python examples/llama.py            # downloads SmolLM2 135M, about 270 MB
    python examples/llama.py --random   # offline, with random weights and tokens

It needs optax, and for the published weights huggingface_hub, safetensors and tokenizers>=1.
"""

import argparse
import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from llama_model import Config, Parameters, logits, loss, random_parameters
from predictions import compare_logits

from jax_cutlass import dequantize, explain, fuse, load_checkpoint

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Water freezes at zero degrees Celsius and boils at one hundred. Ice is lighter than water, so "
    "a lake freezes from the top down, and the fish survive the winter in the water under the"
)
# Our name for each part of a layer, and the checkpoint's.
LAYER_PARTS = {
    "attention_gain": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_gain": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def published_model(config: Config) -> tuple[Parameters, Any]:
    """The parameters and the tokenizer."""
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = snapshot_download(REPOSITORY, allow_patterns=files)
    tensors = dequantize(load_checkpoint(folder))

    def weight(name: str) -> jax.Array:
        return tensors[f"model.{name}.weight"].astype(jnp.float32)

    layers = {
        ours: jnp.stack([weight(f"layers.{layer}.{own}") for layer in range(config.layers)])
        for ours, own in LAYER_PARTS.items()
    }
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    return {"words": weight("embed_tokens"), "layers": layers, "gain": weight("norm")}, tokenizer


def compare_predictions(
    config: Config, parameters: Parameters, tokens: Any
) -> dict[str, jax.Array]:
    """Prints how far each bfloat16 run is from a float32 one. Returns each run's next tokens."""
    # cuDNN has no float32 attention, and all three runs should have the same.
    config = dataclasses.replace(config, attention="xla")
    predict = functools.partial(logits, config)
    with jax.default_matmul_precision("highest"):
        in_float32 = dataclasses.replace(config, dtype=jnp.float32)
        exact = jax.jit(functools.partial(logits, in_float32))(parameters, tokens)
    runs = {
        "float32": exact,
        "XLA": jax.jit(predict)(parameters, tokens),
        # So few tokens would leave every product to XLA.
        "fuse": jax.jit(fuse(predict, take=lambda gemm: True))(parameters, tokens),
    }
    return compare_logits(runs, tokens)


def compare_training(
    config: Config, parameters: Parameters, shape: tuple[int, int], steps: int
) -> None:
    """Takes the same steps of AdamW both ways, on one batch of random tokens."""
    optimizer = optax.adamw(1e-4)
    text = jax.random.randint(jax.random.key(1), (shape[0], shape[1] + 1), 0, config.vocabulary)

    def step(state: Any, text: jax.Array) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(functools.partial(loss, config))(parameters, text)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    start = parameters, optimizer.init(parameters)
    print(explain(fuse(step), start, text))
    print(f"\n{steps + 1} steps of {shape[0]}x{shape[1]} tokens on {jax.devices()[0].device_kind}:")
    print(f"{'':8}{'last loss':>10}{'ms a step':>12}{'temporary MiB':>16}")
    for name, function in {"XLA": step, "fuse": fuse(step)}.items():
        compiled = jax.jit(function, donate_argnums=0).lower(start, text).compile()
        state, times = jax.tree.map(jnp.copy, start), []
        for _ in range(steps + 1):
            begun = time.perf_counter()
            state, value = jax.block_until_ready(compiled(state, text))
            times.append(time.perf_counter() - begun)
        memory: Any = compiled.memory_analysis()
        milliseconds = 1e3 * np.median(times[1:])
        print(f"{name:8}{value:10.3f}{milliseconds:12.1f}{memory.temp_size_in_bytes >> 20:16}")


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="use random weights and tokens")
    parser.add_argument("--batch", type=int, default=8 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=2048 if on_gpu else 32)
    parser.add_argument("--steps", type=int, default=20 if on_gpu else 1, help="that are timed")
    options = parser.parse_args()
    if min(options.batch, options.length, options.steps) < 1:
        parser.error("--batch, --length and --steps must be positive")
    config = Config(attention="cudnn" if on_gpu else "xla")

    if options.random:
        parameters = random_parameters(config, jax.random.key(0))
        tokens = jax.random.randint(jax.random.key(2), (1, 64), 0, config.vocabulary)
        compare_predictions(config, parameters, tokens)
    else:
        parameters, tokenizer = published_model(config)
        predictions = compare_predictions(
            config, parameters, jnp.array([tokenizer.encode(TEXT).ids])
        )
        print(f"\n{TEXT} ...")
        for name, following in predictions.items():
            print(f"{name:8}{tokenizer.decode([int(following[0, -1])])}")
    print()
    compare_training(config, parameters, (options.batch, options.length), options.steps)
    if not on_gpu:
        print("There is no GPU here, so XLA's own operations stood in for the kernels.")


if __name__ == "__main__":
    main()
