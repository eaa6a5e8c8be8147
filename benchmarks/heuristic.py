"""Measures how far the heuristic is from the best config and from XLA, on random shapes."""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import timing
from benchmarks.products import product
from benchmarks.row import Row, key
from jax_cutlass._kernels.config import config_of
from jax_cutlass._kernels.heuristic import ranked
from jax_cutlass._report.products import problems_in
from jax_cutlass._runtime.devices import attached_device


def _rows(generator: random.Random, candidates: int) -> list[Row]:
    """One random product: by default, and then with each of the next best configs."""
    m, n, k = (int(2 ** generator.uniform(least, 14)) // 8 * 8 for least in (4, 8, 8))
    layout = generator.choice(["NN", "NN", "NT", "TN"])
    default = product("random", 1, (m, n, k), layout)
    (local,) = problems_in(jax.make_jaxpr(default.ours)(*jax.eval_shape(default.arguments, key())))
    device = attached_device()
    assert device
    others = ranked(local.folded.problem, local.spec.config, device)[1:candidates]
    return [
        default,
        *(product("random", 1, (m, n, k), layout, config=config_of(t)) for t in others),
    ]


def _compile(rows: list[Row]) -> list[jax.stages.Compiled]:
    """The data's program, and then each of ours."""
    draw = jax.jit(rows[0].arguments).lower(key()).compile()
    return [draw, *(row.compile(row.ours) for row in rows)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.heuristic", description=__doc__)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--candidates", type=int, default=16, help="configs for each shape")
    parser.add_argument("--seed", type=int, default=2028)
    options = parser.parse_args()
    if attached_device() is None:
        parser.error("it needs an NVIDIA GPU")

    generator = random.Random(options.seed)
    shapes = [_rows(generator, options.candidates) for _ in range(options.shapes)]
    with ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(_compile, shapes))
    print("| Shape | XLA, µs | Default, µs | Best, µs |\n|---|--:|--:|--:|")
    of_best, of_xla = [], []
    for rows, (draw, *programs) in zip(shapes, compiled, strict=True):
        sets = timing.with_rotated_weights(draw(key()))
        # Only now, as a busy host would mislead XLA's autotuner.
        baseline = rows[0].compile(rows[0].xla)
        xla, *ours = (1e6 * timing.kernel_seconds(p, sets) for p in (baseline, *programs))
        print(f"| {rows[0].name} | {xla:.1f} | {ours[0]:.1f} | {min(ours):.1f} |", flush=True)
        of_best.append(min(ours) / ours[0])
        of_xla.append(xla / ours[0])
    for name, ratios in [("the best config", of_best), ("XLA", of_xla)]:
        print(
            f"Speed relative to {name}: geometric mean {statistics.geometric_mean(ratios):.3f}, "
            f"least {min(ratios):.2f}, greatest {max(ratios):.2f}."
        )


if __name__ == "__main__":
    main()
