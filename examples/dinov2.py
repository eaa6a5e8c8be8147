"""Speeds up a vision transformer in stock Flax with `fuse`, and shows that its predictions stay.

    python examples/dinov2.py                    # downloads DINOv2's small model, about 90 MB
    python examples/dinov2.py --image cat.jpg    # in place of scikit-learn's two photographs
    python examples/dinov2.py --random           # offline, with random weights

The model matches each patch of a photograph with a patch of its mirror image. It needs flax, optax,
pillow and scikit-learn, and for the published weights huggingface_hub and safetensors.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dinov2_model import PATCH, Config, DINOv2, random_parameters
from gpt2 import seconds
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from jax_cutlass import explain, fuse

REPOSITORY = "facebook/dinov2-small"
# Of each colour in ImageNet, by which the model's inputs are normalised.
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# Our name for each part of a block, and the checkpoint's.
BLOCK_PARTS = {"attention_norm": "norm1", "mlp_norm": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"}


def published_parameters(config: Config) -> Any:
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def part(name: str) -> dict[str, jax.Array]:
        """PyTorch puts a weight's outputs first and its inputs second, and Flax puts them last."""
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        return {"kernel": jnp.moveaxis(weight, (0, 1), (-1, -2)), "bias": bias}

    def block(name: str) -> dict[str, Any]:
        attention = {x: part(f"{name}.attention.attention.{x}") for x in ("query", "key", "value")}
        return {
            "attention": {**attention, "out": part(f"{name}.attention.output.dense")},
            "gains": jnp.stack([tensors[f"{name}.layer_scale{i}.lambda1"] for i in (1, 2)]),
            **{ours: part(f"{name}.{own}") for ours, own in BLOCK_PARTS.items()},
        }

    places = tensors["embeddings.position_embeddings"]
    parameters = {
        "patches": part("embeddings.patch_embeddings.projection"),
        "token": tensors["embeddings.cls_token"] + places[:, :1],
        "places": places[:, 1:],
        "final_norm": part("layernorm"),
        **{f"block_{layer}": block(f"encoder.layer.{layer}") for layer in range(config.layers)},
    }
    # Flax gives the heads an axis of their own.
    shapes = jax.eval_shape(DINOv2(config).init, jax.random.key(0), np.zeros((1, PATCH, PATCH, 3)))
    return jax.tree.map(lambda x, like: x.reshape(like.shape), {"params": parameters}, shapes)


def prepared(photographs: Sequence[Image.Image], grid: int) -> np.ndarray:
    """Crops each to a square of `grid` patches a side, and normalises it."""
    upright = (ImageOps.exif_transpose(own).convert("RGB") for own in photographs)
    pixels = np.array([ImageOps.fit(own, (grid * PATCH,) * 2) for own in upright])
    return np.asarray((pixels / 255 - MEAN) / DEVIATION, np.float32)


def compare_matches(config: Config, parameters: Any, images: np.ndarray) -> dict[str, np.ndarray]:
    """Prints how far each bfloat16 run is from a float32 one. Returns each run's matches."""
    both, apply = np.concatenate([images, images[:, :, ::-1]]), DINOv2(config).apply
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(DINOv2(dataclasses.replace(config, dtype=jnp.float32)).apply)(
            parameters, both
        )
    runs = {
        "float32": exact,
        "XLA": jax.jit(apply)(parameters, both),
        "fuse": jax.jit(fuse(apply))(parameters, both),
    }
    grid, matches = images.shape[1] // PATCH, {}
    rows, columns = np.divmod(np.arange(grid**2), grid)
    print(f"{'':8}{'within a patch of the truth':>30}{'same match':>13}{'error of features':>20}")
    for name, result in runs.items():
        features = np.asarray(result, np.float32)
        plain, mirrored = np.split(features / np.linalg.norm(features, axis=-1, keepdims=True), 2)
        matches[name] = (plain @ mirrored.mT).argmax(-1)
        row, column = np.divmod(matches[name], grid)
        near = np.maximum(abs(row - rows), abs(grid - 1 - column - columns)) <= 1
        same = matches[name] == matches["float32"]
        error = np.linalg.norm(features - exact) / np.linalg.norm(exact)
        print(f"{name:8}{near.mean():30.1%}{same.mean():13.1%}{error:20.4f}")
    return matches


def time_inference(config: Config, parameters: Any, images: jax.Array, repeats: int) -> None:
    apply = DINOv2(config).apply
    print(explain(fuse(apply), parameters, images))
    print(f"\nA batch of {images.shape} on {jax.devices()[0].device_kind}:")
    for name, function in [("XLA", apply), ("fuse", fuse(apply))]:
        compiled: Any = jax.jit(function).lower(parameters, images).compile()
        time = seconds(compiled, (parameters, images), repeats)
        memory = compiled.memory_analysis().temp_size_in_bytes
        print(f"{name:8}{1e3 * time:8.1f} ms{memory / 2**20:8.0f} MiB of temporary memory")


def main() -> None:
    config, on_gpu = Config(), jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--image", type=Path, nargs="+", help="photographs to match")
    parser.add_argument("--grid", type=int, default=37 if on_gpu else 12, help="patches a side")
    parser.add_argument("--batch", type=int, default=32 if on_gpu else 1, help="images to time")
    parser.add_argument("--repeats", type=int, default=20 if on_gpu else 1)
    options = parser.parse_args()
    if min(options.grid, options.batch, options.repeats) < 1:
        parser.error("counts must be positive")
    try:
        given = [Image.open(path) for path in options.image or ()]
        images = prepared(
            given or [*map(Image.fromarray, load_sample_images().images)], options.grid
        )
    except OSError as error:
        parser.error(f"cannot read an image: {error}")

    load = random_parameters if options.random else published_parameters
    parameters = load(config)
    compare_matches(config, parameters, images)
    print()
    batch = jnp.asarray(np.resize(images, (options.batch, *images.shape[1:])))
    time_inference(config, parameters, batch, options.repeats)
    if not on_gpu:
        print("There is no GPU here, so XLA's own operations stood in for the kernels.")


if __name__ == "__main__":
    main()
