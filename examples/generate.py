"""Generates text from an unedited Llama, in bfloat16 and in 4 bits, and prints tokens a second.

    python examples/generate.py            # downloads SmolLM2 135M, about 270 MB
    python examples/generate.py --random   # offline, with random weights and tokens

It needs optax, and for the published weights huggingface_hub, safetensors and tokenizers>=1.
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llama import published_model
from llama_model import Config, Parameters, decode, empty_cache, random_parameters

from jax_cutlass import dequantize, explain, fuse, quantize

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>"
GROUP = 32


def in_four_bits(config: Config, parameters: Parameters) -> Parameters:
    """Quantises the layers' matrices, in groups of inputs. The embedding stays as it is."""
    layers = parameters["layers"]
    matrices = {
        name: quantize(layers[name].mT, "uint4", (GROUP, 1), symmetric=False).mT
        for name in config.matrices
    }
    return parameters | {"layers": layers | matrices}


def step(
    config: Config, parameters: Parameters, cache: jax.Array, tokens: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the likeliest token after each of `tokens`, and the cache."""
    scores, cache = decode(config, dequantize(parameters), cache, tokens, start)
    return scores.argmax(-1), cache


def fused_step(config: Config) -> Callable[..., Any]:
    """This model's matrices are so small that `fuse` would leave most of them to XLA."""
    return fuse(
        functools.partial(step, config), take=lambda gemm: "uint4" in gemm.operand_dtypes or None
    )


def bucket(length: int) -> int:
    """Lengths are rounded up to a power of two, so that few shapes are compiled."""
    return max(16, 1 << (length - 1).bit_length())


def generate(
    config: Config,
    run: Callable[..., Any],
    parameters: Parameters,
    prompt: Sequence[int],
    count: int,
) -> tuple[list[int], float]:
    """Returns `count` tokens that follow the prompt, and the seconds for all but the first."""
    # No token sees the padding, whose keys and values the next steps overwrite.
    padded = np.pad(np.array([prompt], np.int32), [(0, 0), (0, bucket(len(prompt)) - len(prompt))])
    cache = empty_cache(config, 1, bucket(len(prompt) + count))
    following, cache = run(parameters, cache, padded, 0)
    tokens = [following[:, len(prompt) - 1, None].block_until_ready()]
    begun = time.perf_counter()
    for position in range(len(prompt), len(prompt) + count - 1):
        # The token stays on the device, so the host runs ahead of it.
        token, cache = run(parameters, cache, tokens[-1], position)
        tokens.append(token)
    tokens[-1].block_until_ready()
    seconds = time.perf_counter() - begun
    return [int(token[0, 0]) for token in jax.device_get(tokens)], seconds


def compare(
    config: Config, parameters: Parameters, prompt: Sequence[int], count: int
) -> dict[str, list[int]]:
    """Prints each format's size and speed, and returns its tokens."""
    parameters = jax.tree.map(lambda array: array.astype(config.dtype), parameters)
    formats = {"bfloat16": parameters, "4 bits": in_four_bits(config, parameters)}
    fused = fused_step(config)
    run = jax.jit(fused, donate_argnums=1)
    cache = jax.eval_shape(lambda: empty_cache(config, 1, bucket(len(prompt) + count)))
    print(explain(fused, formats["4 bits"], cache, np.zeros((1, 1), np.int32), 0))
    print(f"\n{count} tokens on {jax.devices()[0].device_kind}:")
    print(f"{'':10}{'weights, MB':>12}{'tokens a second':>18}")
    texts = {}
    for name, own in formats.items():
        # The first run compiles.
        generate(config, run, own, prompt, count)
        texts[name], seconds = generate(config, run, own, prompt, count)
        size = sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves(own))
        print(f"{name:10}{size / 1e6:12.1f}{(count - 1) / seconds:18.1f}")
    return texts


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="use random weights and tokens")
    parser.add_argument("--prompt", default="Why does ice float on water?")
    parser.add_argument("--tokens", type=int, default=128 if on_gpu else 16, help="to generate")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    config = Config()

    if options.random:
        prompt = np.random.default_rng(0).integers(0, config.vocabulary, 12).tolist()
        compare(config, random_parameters(config, jax.random.key(0)), prompt, options.tokens)
    else:
        parameters, tokenizer = published_model(config)
        prompt, (end,) = (tokenizer.encode(text).ids for text in (CHAT.format(options.prompt), END))
        for name, tokens in compare(config, parameters, prompt, options.tokens).items():
            print(f"\n{name}: {tokenizer.decode(tokens[: [*tokens, end].index(end)])}")
    if not on_gpu:
        print("\nThere is no GPU here, so XLA's own operations stood in for the kernels.")


if __name__ == "__main__":
    main()
