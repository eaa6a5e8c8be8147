"""Prints the memory, collectives and passes of sharded training steps, with and without `fuse`."""

import argparse
import dataclasses
import os

import jax

from benchmarks.meshes.comparison import cases, compare
from benchmarks.meshes.steps import Sizes

SIZES = Sizes(
    width=2048,
    hidden=8192,
    heads=16,
    vocabulary=128256,
    layers=4,
    experts=8,
    sequences=256,
    length=256,
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.meshes", description=__doc__)
    parser.add_argument("--float8", action="store_true", help="pass float8=True to fuse")
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    options = parser.parse_args()
    # Lowering over Auto axes needs as many devices as the mesh has, and any will do.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    print("| Sharding | Products taken | Temporary memory | Collectives | Passes |")
    print("|---|--:|--:|--:|--:|")
    for layout, kind in cases():
        if options.only in (name := f"{layout.name}, {kind.name}"):
            found = compare(SIZES, layout, kind, float8=options.float8)
            pairs = zip(*map(dataclasses.astuple, (found.fused, found.xla)), strict=True)
            cells = (f"{ours / xla:.2f} of {xla / 2**30:.1f} GiB" for ours, xla in pairs)
            print(
                f"| {name} | {found.taken} of {found.products} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
