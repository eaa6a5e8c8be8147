"""Compiles a row, checks its result and times it."""

import statistics
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.row import Row, key


@dataclass(frozen=True)
class Compiled:
    row: Row
    arguments: jax.stages.Compiled
    ours: jax.stages.Compiled
    xla: jax.stages.Compiled
    errors: jax.stages.Compiled


@dataclass(frozen=True)
class Side:
    microseconds: float
    temporary_bytes: int
    # For each result: the root mean square of its error, over that of the right answer.
    errors: list[float]


@dataclass(frozen=True)
class Comparison:
    group: str
    name: str
    target: float
    method: str
    ours: Side
    # For a row with a peer, only the time is the peer's.
    xla: Side
    # XLA's time over ours: the median, least and greatest of the rounds.
    speedup: float
    least: float
    greatest: float


def _widened(array: jax.Array) -> jax.Array:
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_narrow else array


def _errors(row: Row, arguments: Any, *candidates: Any) -> list[jax.Array]:
    """For each candidate and result, the relative error as a root mean square and at its worst."""
    with jax.default_matmul_precision("highest"):
        right = jax.tree.leaves((row.reference or row.xla)(*jax.tree.map(_widened, arguments)))

    def errors(result: jax.Array, answer: jax.Array) -> list[jax.Array]:
        answer = _widened(answer)
        error, size = (abs(x.astype(jnp.float32)) for x in (_widened(result) - answer, answer))
        return [jnp.sqrt((error**2).sum() / (size**2).sum()), error.max() / size.max()]

    return [jnp.array(list(map(errors, jax.tree.leaves(each), right))) for each in candidates]


def compile_row(row: Row, xla: jax.stages.Compiled) -> Compiled:
    ours = row.compile(row.ours)
    with jax.enable_x64(row.x64):
        shapes = jax.eval_shape(row.arguments, key())
        errors = jax.jit(_errors, static_argnums=0).lower(row, shapes, ours.out_info, xla.out_info)
        untuned: dict[str, str | bool] = {"xla_gpu_autotune_level": 0}  # type: ignore[dict-item]
        draw = jax.jit(row.arguments).lower(key())
        return Compiled(row, draw.compile(untuned), ours, xla, errors.compile(untuned))


def _side(program: jax.stages.Compiled, seconds: list[float], errors: jax.Array) -> Side:
    memory: Any = program.memory_analysis()
    return Side(1e6 * statistics.median(seconds), memory.temp_size_in_bytes, errors[:, 0].tolist())


def compare(compiled: Compiled, rounds: int) -> Comparison:
    row = compiled.row
    with jax.enable_x64(row.x64):
        arguments = compiled.arguments(key())
        results = compiled.ours(*arguments), compiled.xla(*arguments)
        our_errors, xla_errors = jax.device_get(compiled.errors(arguments, *results))
        del results
        # Where XLA is its own reference, only the order of the sums separates the two.
        reordering = 1e-13 if row.x64 else 1e-5
        # If even XLA is far off, the reference is wrong and the comparison would mean nothing.
        if not (our_errors <= 2 * xla_errors + reordering).all() or xla_errors[:, 0].max() > 0.1:
            raise ArithmeticError(f"{row.name}: our errors are {our_errors}, XLA's {xla_errors}.")
        baseline = row.peer(*arguments) if row.peer else compiled.xla
        method, (xla, ours) = timing.alternate([baseline, compiled.ours], arguments, rounds)
    ratios = [theirs / own for theirs, own in zip(xla, ours, strict=True)]
    return Comparison(
        row.group,
        row.name,
        row.target,
        method,
        _side(compiled.ours, ours, our_errors),
        _side(compiled.xla, xla, xla_errors),
        statistics.median(ratios),
        min(ratios),
        max(ratios),
    )
