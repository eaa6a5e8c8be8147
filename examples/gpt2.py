"""Speeds up a plain Flax GPT-2 with `fuse`, and shows that its predictions stay as they were.

    python examples/gpt2.py            # downloads the published weights, about 550 MB
    python examples/gpt2.py --random   # offline, with random weights and tokens

It needs flax and optax, and for the published weights huggingface_hub, safetensors and
tokenizers>=1.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gpt2_model import GPT2, Config, loss, random_parameters
from predictions import compare_logits

from jax_cutlass import explain, fuse

REPOSITORY = "openai-community/gpt2"
TEXT = (
    "The river rose for three days, and on the fourth morning the people of the village began to "
    "carry their belongings up the hill. They took blankets, bread and water, and they left the "
    "doors of their houses open. By the end of the week the rain had stopped, and the people of "
    "the village began to carry their belongings back down the"
)
# Our name for each part of a block, and the checkpoint's.
BLOCK_PARTS = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def published_model(config: Config) -> tuple[Any, Any]:
    """The parameters and the tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def part(name: str) -> dict[str, jax.Array]:
        weight = tensors[f"{name}.weight"]
        return {"kernel" if weight.ndim == 2 else "scale": weight, "bias": tensors[f"{name}.bias"]}

    blocks = {
        f"block_{layer}": {ours: part(f"h.{layer}.{own}") for ours, own in BLOCK_PARTS.items()}
        for layer in range(config.layers)
    }
    parameters = {
        "words": {"embedding": tensors["wte.weight"]},
        "places": {"embedding": tensors["wpe.weight"]},
        "final_norm": part("ln_f"),
        **blocks,
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    return {"params": parameters}, tokenizer


def compare_predictions(config: Config, parameters: Any, tokens: jax.Array) -> dict[str, jax.Array]:
    """Prints how far each bfloat16 run is from a float32 one. Returns each run's next tokens."""
    # cuDNN has no float32 attention, and all three runs should have the same.
    config = dataclasses.replace(config, attention="xla")
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(GPT2(dataclasses.replace(config, dtype=jnp.float32)).apply)(
            parameters, tokens
        )
    apply = GPT2(config).apply
    runs = {
        "float32": exact,
        "XLA": jax.jit(apply)(parameters, tokens),
        "fuse": jax.jit(fuse(apply))(parameters, tokens),
    }
    return compare_logits(runs, tokens)


def seconds(step: Callable[..., Any], arguments: Sequence[Any], repeats: int) -> float:
    """The median time of a call, after one that compiles."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def time_training(config: Config, parameters: Any, shape: tuple[int, int], repeats: int) -> None:
    """Times the loss and its gradients, on a batch of random tokens."""
    batch, length = shape
    tokens = jax.random.randint(jax.random.key(1), (batch, length + 1), 0, config.vocabulary)
    arguments = (parameters, tokens[:, :-1], tokens[:, 1:])
    step = jax.value_and_grad(functools.partial(loss, config))
    print(explain(fuse(step), *arguments))
    plain, fused = (seconds(jax.jit(f), arguments, repeats) for f in (step, fuse(step)))
    print(
        f"\nA step of {batch}x{length} tokens on {jax.devices()[0].device_kind}: "
        f"XLA {1e3 * plain:.1f} ms, fuse {1e3 * fused:.1f} ms, speed-up {plain / fused:.2f}."
    )


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="use random weights and tokens")
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=1024 if on_gpu else 32)
    parser.add_argument("--repeats", type=int, default=20 if on_gpu else 1)
    options = parser.parse_args()
    config = Config(attention="cudnn" if on_gpu else "xla")
    if min(options.batch, options.length, options.repeats) < 1 or options.length > config.context:
        parser.error(f"sizes must be positive, and --length at most {config.context}")

    if options.random:
        parameters = random_parameters(config, jax.random.key(0))
        tokens = jax.random.randint(jax.random.key(2), (1, 64), 0, config.vocabulary)
        compare_predictions(config, parameters, tokens)
    else:
        parameters, tokenizer = published_model(config)
        tokens = jnp.array([tokenizer.encode(TEXT).ids])
        predictions = compare_predictions(config, parameters, tokens)
        print(f"\n{TEXT} ...")
        for name, following in predictions.items():
            print(f"{name:8}{tokenizer.decode([int(following[0, -1])])}")
    print()
    time_training(config, parameters, (options.batch, options.length), options.repeats)
    if not on_gpu:
        print("There is no GPU here, so XLA's own operations stood in for the kernels.")


if __name__ == "__main__":
    main()
