"""Times many recipes of one product, on random data that all products share."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from cuda.bindings import driver
from jax.experimental.mosaic.gpu import profiler

from benchmarks import timing
from benchmarks.cost_model.launching import checked, starter
from benchmarks.row import Normal, key
from jax_cutlass._base.dtypes import NIBBLES
from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels.problem import Problem, Tensor
from jax_cutlass._kernels.recipe import Recipe
from jax_cutlass._kernels.source import Source

_POOL_BYTES = 4 << 30
_DRAWN = 1 << 24
_LAUNCHES = 7

# Queues the kernels of one recipe.
Run = Callable[[], None]


@functools.cache
def pool(dtype: str, is_written: bool) -> jax.Array:
    values = Normal((_DRAWN,), dtype).draw(key())
    return jnp.tile(values, _POOL_BYTES // values.nbytes).block_until_ready()


def _addresses(problem: Problem, recipe: Recipe, turn: int) -> list[int]:
    """Each buffer's place in a pool. B's moves on with each turn, so that it is not in L2."""
    ends: dict[tuple[str, bool], int] = {}

    def place(dtype: str, size: float, is_written: bool, copies: int = 1) -> int:
        start, pitch = ends.get((dtype, is_written), 0), round_up(int(size), 1024)
        ends[dtype, is_written] = start + copies * pitch
        assert ends[dtype, is_written] <= _POOL_BYTES
        return pool(dtype, is_written).unsafe_buffer_pointer() + start + turn % copies * pitch

    found = {}
    of_b = [tensor for b in problem.b for tensor in b.tensors]
    turns = 2 + int(timing.ROTATED_BYTES // problem.b[0].bytes(problem.batch))
    for tensor in (*problem.a.tensors, *of_b, *problem.operands):
        dtype = "int8" if tensor.dtype in NIBBLES else tensor.dtype.name
        copies = turns if tensor in of_b else 1
        found[tensor.buffer] = place(dtype, tensor.bytes(problem.batch), False, copies)
    for result in problem.results:
        if isinstance(result, Tensor):
            size = result.bytes(problem.batch)
        else:
            size = result.dtype.itemsize * math.prod(recipe.partials_shapes[result.buffer])
        found[result.buffer] = place("bfloat16", size, True)
    workspaces = [place("bfloat16", size, True) for size in recipe.workspace_bytes]
    return [found[buffer] for buffer in range(recipe.first_workspace)] + workspaces


def runs(
    problem: Problem, recipe: Recipe, compile_source: Callable[[Source], bytes], turns: range
) -> list[Run]:
    def run(turn: int) -> Run:
        buffers = _addresses(problem, recipe, turn)
        starts = [starter(each, compile_source(each.source), buffers) for each in recipe.launches]

        def start_all() -> None:
            for start in starts:
                start()

        return start_all

    return list(map(run, turns))


def _finished(queue: Sequence[Run]) -> None:
    for run in queue:
        run()
    checked(driver.cuCtxSynchronize())


def _kernel_seconds(order: Sequence[tuple[int, Run]], kernels: Sequence[int]) -> list[float]:
    """Each recipe's median time. A run comes with its recipe's index, and has so many `kernels`."""
    everything = functools.partial(_finished, [run for _, run in order])
    measure = profiler.Cupti().measure(timing.Rotation(everything, [()]), aggregate=False)
    times: Iterator[float] = (milliseconds / 1000 for _, milliseconds in measure()[1])
    found: list[list[float]] = [[] for _ in kernels]
    for index, _ in order:
        found[index].append(sum(itertools.islice(times, kernels[index])))
    return list(map(statistics.median, found))


def seconds(
    problem: Problem, recipes: Sequence[Recipe], compile_source: Callable[[Source], bytes]
) -> list[float]:
    """Long kernels slow the card's clock, so they take turns, and each meets the same clocks."""
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    queues = []
    for index, recipe in enumerate(recipes):
        turns = range(index * _LAUNCHES, (index + 1) * _LAUNCHES)
        queues.append([(index, run) for run in runs(problem, recipe, compile_source, turns)])
    kernels = [len(recipe.launches) for recipe in recipes]
    is_short = _kernel_seconds(queues[0], kernels[:1])[0] < timing.SHORT_SECONDS
    order = queues if is_short else zip(*queues, strict=True)
    return _kernel_seconds(list(itertools.chain(*order)), kernels)
