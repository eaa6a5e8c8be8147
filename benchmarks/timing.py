"""Times programs against each other on the GPU."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from benchmarks.row import Program
from benchmarks.torch_peer import InTorch

# Below this, launching from Python takes about as long as the kernels do.
SHORT_SECONDS = 100e-6
_ROUND_SECONDS = 0.1
_LEAST_LAUNCHES = 20
# Three times the L2 cache of an H100.
ROTATED_BYTES = 150 << 20


class Rotation:
    """Calls a program on each set of arguments in turn.

    The profiler would jit, and so freeze, anything that lacks `trace` and `lower`.
    """

    trace = lower = NotImplemented

    def __init__(self, program: Program, sets: Sequence[Sequence[Any]]) -> None:
        self._program = program
        self._sets = itertools.cycle(sets)

    def __call__(self) -> None:
        """Returns nothing, as the profiler would keep every call's result in memory."""
        jax.block_until_ready(self._program(*next(self._sets)))


def kernel_seconds(program: Program, sets: Sequence[Sequence[Any]]) -> float:
    """The median time of a call's kernels, added up."""
    launches = max(len(sets), _LEAST_LAUNCHES)
    if isinstance(program, InTorch):
        jax.block_until_ready([program(*own) for own in sets])
    measure = profiler.Cupti().measure(Rotation(program, sets), iterations=launches)
    return statistics.median(measure()[1]) / 1000


def wall_seconds(program: Program, arguments: Sequence[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        program(*arguments)
    jax.block_until_ready(program(*arguments))
    return (time.perf_counter() - start) / calls


def with_rotated_weights(arguments: Sequence[Any]) -> list[Sequence[Any]]:
    first, weights, *rest = arguments
    size = sum(leaf.on_device_size_in_bytes() for leaf in jax.tree.leaves(weights))
    copies = max(2, min(256, 1 + ROTATED_BYTES // size))
    return [(first, jax.tree.map(jnp.copy, weights), *rest) for _ in range(copies)]


def alternate(
    programs: Sequence[Program], arguments: Sequence[Any], rounds: int
) -> tuple[str, list[list[float]]]:
    """The method, which the fastest program decides, and each program's seconds in each round."""

    def wall_round(estimates: Sequence[float]) -> list[float]:
        calls = [max(3, round(_ROUND_SECONDS / seconds)) for seconds in estimates]
        return list(map(wall_seconds, programs, itertools.repeat(arguments), calls))

    # The first round is not counted. It brings the card to its power limit and sizes the others,
    # and is long enough that a pause of the host does not decide the method.
    times = [wall_round([min(wall_seconds(p, arguments, n) for n in (1, 4)) for p in programs])]
    if min(times[0]) < 3 * SHORT_SECONDS:
        sets = with_rotated_weights(arguments)
        if kernel_seconds(programs[times[0].index(min(times[0]))], sets) < SHORT_SECONDS:
            times = [[kernel_seconds(p, sets) for p in programs] for _ in range(rounds)]
            return "kernel", list(map(list, zip(*times, strict=True)))
        # The card has cooled meanwhile.
        wall_round(times[0])
    for _ in range(rounds):
        times.append(wall_round(times[-1]))
    return "wall", list(map(list, zip(*times[1:], strict=True)))
