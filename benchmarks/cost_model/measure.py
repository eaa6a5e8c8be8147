"""Times random products under several configs each, for `benchmarks.cost_model.fit`."""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.cost_model import samples
from benchmarks.cost_model.samples import Sample
from benchmarks.row import Program, key
from jax_cutlass import GemmConfig
from jax_cutlass._kernels.config import config_of
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import ranked
from jax_cutlass._runtime.devices import attached_device

_ROUND_SECONDS = 0.02
_ROUNDS = 3


def configs_for(sample: Sample, device: Device, count: int, seed: int) -> list[GemmConfig]:
    """Half are the model's favourites. The rest are drawn from its next best, and from `warp`."""
    problem, generator = sample.problem(), random.Random(seed)
    tilings = ranked(problem, GemmConfig(), device)
    portable = ranked(problem, GemmConfig(kernel="warp"), device)[:4]
    best, others = tilings[: count // 2], tilings[count // 2 : 6 * count]
    drawn = generator.sample(others, min(len(others), count - len(best) - 1))
    return list(dict.fromkeys(map(config_of, [*best, *drawn, generator.choice(portable)])))


def _compile(sample: Sample, configs: list[GemmConfig]) -> list[Program]:
    """The data's program, and then one for each config."""
    shapes = sample.shapes()
    return [
        jax.jit(sample.arguments).lower(key()).compile(),
        *(jax.jit(sample.program(config)).lower(*shapes).compile() for config in configs),
    ]


def _seconds(programs: list[Program], arguments: list[jax.Array]) -> list[float]:
    """Short kernels by their own time. Long ones back to back, at the card's power limit."""
    sets = timing.with_rotated_weights(arguments)
    first = timing.kernel_seconds(programs[0], sets)
    if first < timing.SHORT_SECONDS:
        return [first, *(timing.kernel_seconds(program, sets) for program in programs[1:])]
    calls = max(3, round(_ROUND_SECONDS / first))
    rounds = [
        [timing.wall_seconds(program, arguments, calls) for program in programs]
        for _ in range(1 + _ROUNDS)
    ]
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cost_model.measure", description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument("--shapes", type=int, default=80)
    parser.add_argument("--configs", type=int, default=10, help="for each shape, at least 2")
    parser.add_argument("--seed", type=int, default=2026)
    options = parser.parse_args()
    if options.configs < 2:
        parser.error(f"--configs is {options.configs}, but must be at least 2")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    device = attached_device()
    if device is None:
        parser.error("it needs an NVIDIA GPU")

    generator = random.Random(options.seed)
    drawn = [Sample.draw(generator) for _ in range(options.shapes)]
    configs = [configs_for(sample, device, options.configs, i) for i, sample in enumerate(drawn)]
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(_compile, drawn, configs))
    times: samples.Times = {}
    for sample, own, (draw, *programs) in zip(drawn, configs, compiled, strict=True):
        times[sample] = dict(zip(own, _seconds(programs, draw(key())), strict=True))
        samples.write(options.output, device, times)
        print(f"{sample}: {1e6 * min(times[sample].values()):.1f} µs at best", flush=True)


if __name__ == "__main__":
    main()
