"""Trains a small Llama on real text from one seed, in bfloat16 and in float8, and plots the losses.

    python examples/float8.py                   # on the bytes of Python's language reference
    python examples/float8.py --text book.txt

It needs optax and matplotlib. With no GPU, `fuse` computes the same recipe in plain JAX.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from llama_model import Config, loss, random_parameters
from matplotlib.figure import Figure

from jax_cutlass import explain, fuse

# In bytes, of a training example.
LENGTH = 64
HELD_OUT_ONE_IN = 10
EVALUATIONS = 20


def in_layers(gemm: Any) -> bool | None:
    """Every MLP and projection, however small. None leaves attention and the output layer alone."""
    return True if "layer" in gemm.scope and gemm.batch == 1 else None


RUNS: dict[str, Callable[..., Any]] = {
    "bfloat16": fuse,
    "float8": functools.partial(fuse, float8=in_layers),
}


def split(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and windows that are held out."""
    data = np.frombuffer(text, np.uint8).astype(np.int32)
    pages = data[: len(data) // (8 * (LENGTH + 1)) * 8 * (LENGTH + 1)].reshape(-1, 8, LENGTH + 1)
    is_held_out = np.arange(len(pages)) % HELD_OUT_ONE_IN == 0
    return pages[~is_held_out].ravel(), pages[is_held_out].reshape(-1, LENGTH + 1)[:512]


def train(
    config: Config, wrap: Callable[..., Any], text: bytes, batch: int, steps: int, seed: int = 0
) -> dict[int, float]:
    """The held-out loss after some of the steps. It is always measured in bfloat16."""
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps, 1e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))

    @wrap
    def step(state: Any, windows: jax.Array) -> Any:
        parameters, moments = state
        gradients = jax.grad(functools.partial(loss, config))(parameters, windows)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, updates), moments

    data, held_out = split(text)
    starts = np.random.default_rng(seed).integers(0, len(data) - LENGTH, (steps, batch, 1))
    parameters = random_parameters(config, jax.random.key(seed))
    state, losses = (parameters, optimizer.init(parameters)), {}
    gemms = explain(step, state, data[starts[0] + np.arange(LENGTH + 1)])
    count = sum(gemm.operand_dtypes[0].startswith("float8") for gemm in gemms)
    print(f"{count} of a step's {len(gemms)} GEMMs are in float8.")
    step, evaluate = jax.jit(step), jax.jit(functools.partial(loss, config))
    for done, own in enumerate(starts, start=1):
        state = step(state, data[own + np.arange(LENGTH + 1)])
        if (steps - done) % max(1, steps // EVALUATIONS) == 0:
            losses[done] = float(evaluate(state[0], held_out))
    return losses


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ["-", "--"], strict=True):
        axes.plot(list(losses), list(losses.values()), style, label=name)
    axes.set(xlabel="Step", ylabel="Held-out loss, nats a byte")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="any file, which is read as bytes")
    parser.add_argument("--plot", type=Path, default=Path("float8.png"))
    parser.add_argument("--layers", type=int, default=4 if on_gpu else 2)
    parser.add_argument("--batch", type=int, default=32 if on_gpu else 16)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    options = parser.parse_args()
    if min(options.layers, options.batch, options.steps) < 1:
        parser.error("counts must be positive")
    if options.seed < 0:
        parser.error("the seed must not be negative")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {options.plot.parent}")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) < 10_000:
        parser.error(f"the text has {len(text)} bytes, but needs 10000 or more")

    width = 384 if on_gpu else 128
    config = Config(256, options.layers, width, 3 * width, width // 32, width // 32)
    curves = {}
    for name, wrap in RUNS.items():
        curves[name] = train(config, wrap, text, options.batch, options.steps, options.seed)
        print(f"{name}: the final held-out loss is {curves[name][options.steps]:.4f}.")
    plot(curves, options.plot)
    print(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    main()
