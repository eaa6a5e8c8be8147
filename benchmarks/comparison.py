"""Compiles a row, checks its result and times it."""

import operator
import statistics
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from benchmarks import timing
from benchmarks.row import DEFAULT, SETTINGS, Program, Row, key, tracing_under
from jax_cutlass import explain
from jax_cutlass._base.dtypes import bits
from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime.devices import attached_device

# For each result, its relative error as a root mean square and at its worst.
Errors = NDArray[np.floating]
# The sets of data over which a scalar's error is judged, if the first fails it.
_DRAWS = 8


@dataclass(frozen=True)
class Compiled:
    row: Row
    arguments: jax.stages.Compiled
    # For each of XLA's settings. Where a setting changes nothing, it has the default's program.
    ours: dict[str, jax.stages.Compiled]
    xla: dict[str, jax.stages.Compiled]
    errors: jax.stages.Compiled


@dataclass(frozen=True)
class Side:
    microseconds: float
    temporary_bytes: int
    # For each result: the root mean square of its error, over that of the right answer.
    errors: list[float]


@dataclass(frozen=True)
class Outcome:
    """Under one of XLA's settings."""

    ours: Side
    # For a row with a peer, only the time is the peer's.
    xla: Side
    # XLA's time over ours: the median, least and greatest of the rounds.
    speedup: float
    least: float
    greatest: float

    @property
    def memory(self) -> float:
        """Our temporary memory over XLA's. Less than 1 MiB counts as that much."""
        ours, xla = (max(side.temporary_bytes, 1 << 20) for side in (self.ours, self.xla))
        return ours / xla


@dataclass(frozen=True)
class Comparison:
    group: str
    name: str
    # For the default setting.
    target: float
    method: str
    outcomes: dict[str, Outcome]
    # As in Row.
    floor: float
    memory_target: float | None
    most_microseconds: float | None
    most_times: tuple[float, str] | None
    # The bytes of all the arguments over our time, as a share of the card's bandwidth.
    bandwidth_share: float


def _widened(array: jax.Array) -> jax.Array:
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_narrow else array


def _errors(row: Row, arguments: Any, *candidates: Any) -> list[jax.Array]:
    """For each candidate and result, the relative error as a root mean square and at its worst."""
    with jax.default_matmul_precision("highest"):
        exact = jax.tree.map(_widened, arguments)
        results = [(row.reference or row.xla)(*exact), *candidates]
        if row.checked:
            results = [row.checked(result, *exact) for result in results]
    right, *found = map(jax.tree.leaves, results)

    def errors(result: jax.Array, answer: jax.Array) -> list[jax.Array]:
        answer = _widened(answer)
        error, size = (abs(x.astype(jnp.float32)) for x in (_widened(result) - answer, answer))
        return [jnp.sqrt((error**2).sum() / (size**2).sum()), error.max() / size.max()]

    return [jnp.array(list(map(errors, each, right))) for each in found]


def compile_under_each_setting(row: Row, program: Program) -> dict[str, jax.stages.Compiled]:
    """The settings matter only to a program that leaves XLA a product."""

    def leaves_a_product(setting: str) -> bool:
        with jax.enable_x64(row.x64):
            shapes = jax.eval_shape(row.arguments, key())
            with tracing_under(setting):
                gemms = explain(lambda *arguments: program(*arguments), *shapes)
        return any(gemm.kernel == "xla" for gemm in gemms)

    if row.peer is None and any(map(leaves_a_product, SETTINGS)):
        return {setting: row.compile(program, setting) for setting in SETTINGS}
    return dict.fromkeys(SETTINGS, row.compile(program))


def compile_row(row: Row, xla: dict[str, jax.stages.Compiled]) -> Compiled:
    ours = compile_under_each_setting(row, row.ours)
    with jax.enable_x64(row.x64):
        shapes = jax.eval_shape(row.arguments, key())
        results = [program.out_info for program in (*ours.values(), *xla.values())]
        errors = jax.jit(_errors, static_argnums=0).lower(row, shapes, *results)
        untuned: dict[str, str | bool] = {"xla_gpu_autotune_level": 0}  # type: ignore[dict-item]
        draw = jax.jit(row.arguments).lower(key())
        return Compiled(row, draw.compile(untuned), ours, xla, errors.compile(untuned))


def _side(program: jax.stages.Compiled, seconds: list[float], errors: Errors) -> Side:
    memory: Any = program.memory_analysis()
    return Side(1e6 * statistics.median(seconds), memory.temp_size_in_bytes, errors[:, 0].tolist())


def _errors_on(compiled: Compiled, arguments: Any) -> dict[Program, Errors]:
    programs = [*compiled.ours.values(), *compiled.xla.values()]
    results = {program: program(*arguments) for program in dict.fromkeys(programs)}
    found = jax.device_get(compiled.errors(arguments, *map(results.get, programs)))
    return dict(zip(programs, found, strict=True))


def _too_large(compiled: Compiled, errors: dict[Program, Errors]) -> list[tuple[Any, str]]:
    """The types of our results that err over twice as much as XLA's default, or pass a row's own
    bound, each with a line for the user.
    """
    row, xla = compiled.row, compiled.xla[DEFAULT]
    # Where XLA is its own reference, only the order of the sums separates the two.
    reordering = 1e-13 if row.x64 else 1e-5
    theirs, paths, found = errors[xla], jax.tree.leaves_with_path(xla.out_info), []
    for ours in map(errors.__getitem__, dict.fromkeys(compiled.ours.values())):
        is_good = (ours <= 2 * theirs + reordering).all(1)
        if row.most_error is not None:
            is_good = ours[:, 0] <= row.most_error
        # If even XLA is far off, the reference is wrong and the comparison would mean nothing.
        is_good &= theirs[:, 0] <= 0.1
        found += [
            (result, f"result{jax.tree_util.keystr(path)}: ours {own}, XLA's {other}")
            for (path, result), own, other, passes in zip(
                paths, ours, theirs, is_good, strict=False
            )
            if not passes
        ]
    return found


def _checked_errors(compiled: Compiled, arguments: Any) -> dict[Program, Errors]:
    errors = _errors_on(compiled, arguments)
    failures = _too_large(compiled, errors)
    if failures and all(result.size == 1 for result, _ in failures):
        # A loss is one sample of the rounding noise, and XLA's may be near zero by chance.
        keys = jax.random.split(key(), _DRAWS - 1)
        draws = [errors, *(_errors_on(compiled, compiled.arguments(own)) for own in keys)]
        errors = {p: np.sqrt(np.mean([own[p] ** 2 for own in draws], 0)) for p in errors}
        failures = _too_large(compiled, errors)
    if failures:
        heading = f"{compiled.row.name}: root-mean-square and greatest errors that are too large:"
        raise ArithmeticError("\n".join([heading, *(line for _, line in failures)]))
    return errors


def compare(compiled: Compiled, rounds: int) -> Comparison:
    row = compiled.row
    with jax.enable_x64(row.x64):
        arguments = compiled.arguments(key())
        errors = _checked_errors(compiled, arguments)
        baselines: dict[str, Program] = dict(compiled.xla)
        if row.peer:
            baselines = {setting: row.peer(SETTINGS[setting], *arguments) for setting in SETTINGS}
        pairs = [(baselines[setting], compiled.ours[setting]) for setting in SETTINGS]
        programs = list(dict.fromkeys(program for pair in pairs for program in pair))
        method, times = timing.alternate(programs, arguments, rounds)

    def outcome(setting: str) -> Outcome:
        ours, xla = compiled.ours[setting], compiled.xla[setting]
        own, theirs = (times[programs.index(program)] for program in (ours, baselines[setting]))
        ratios = list(map(operator.truediv, theirs, own))
        sides = _side(ours, own, errors[ours]), _side(xla, theirs, errors[xla])
        return Outcome(*sides, statistics.median(ratios), min(ratios), max(ratios))

    outcomes = {setting: outcome(setting) for setting in SETTINGS}
    size = sum(leaf.size * bits(leaf.dtype) / 8 for leaf in jax.tree.leaves(arguments))
    least_microseconds = 1e6 * size / (attached_device() or H100).memory_bytes_per_second
    share = least_microseconds / outcomes[DEFAULT].ours.microseconds
    limits = row.floor, row.memory_target, row.most_microseconds, row.most_times
    return Comparison(row.group, row.name, row.target, method, outcomes, *limits, share)
