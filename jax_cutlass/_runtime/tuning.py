"""The winners that `autotune` stores, one file for each GPU and problem."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import warnings
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from jax_cutlass._kernels.config import GemmConfig, config_of
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.problem import Factor, Partials, Problem, Tensor
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._runtime.agreement import agreed, is_one_of_several, is_settled
from jax_cutlass._runtime.storage import cache_folder, publish

TUNING_VERSION = 1

# The text of each file, by its name.
Entries = Mapping[str, str]

_FACT = "tuning"
_is_tuning = contextvars.ContextVar("is_tuning", default=False)


def select(
    problem: Problem, config: GemmConfig, device: Device, entries: Entries | None = None
) -> Tiling:
    """The stored winner if there is one, and else the heuristic's choice."""
    path = _path(_key(problem, config, device))
    entries = _entries_of_the_run() if entries is None else entries
    text = _read(path) if entries is None else entries.get(path.name)
    if text is not None:
        try:
            entry = json.loads(text)
            if entry["version"] != TUNING_VERSION:
                raise ValueError(f"its version is {entry['version']!r}, not {TUNING_VERSION}")
            return choose(problem, GemmConfig(**entry["winner"]), device)
        except (ValueError, TypeError, KeyError) as error:
            warnings.warn(
                f"jax_cutlass ignores the tuning result {path} ({error}). Run autotune again, or "
                "delete the file.",
                stacklevel=2,
            )
    return choose(problem, config, device)


def current_entries() -> Entries:
    """Every result that `select` would now go by."""
    entries = _entries_of_the_run()
    return _own_entries() if entries is None else entries


@contextlib.contextmanager
def while_tuning() -> Iterator[None]:
    """Keeps trials from settling a run's results, so that their winners can still be among them."""
    if is_settled(_FACT):
        warnings.warn(
            "The processes of this run have already settled on their tuning results, so autotune's "
            "winners will count from the next run. Call it before any process chooses a kernel.",
            stacklevel=4,
        )
    token = _is_tuning.set(True)
    try:
        yield
    finally:
        _is_tuning.reset(token)


def _entries_of_the_run() -> Entries | None:
    """The files of the first process to choose a kernel. None if this process chooses alone."""
    if _is_tuning.get() or not is_one_of_several():
        return None
    return _parsed(agreed(_FACT, lambda: json.dumps(_own_entries()).encode()))


@functools.lru_cache(maxsize=1)
def _parsed(entries: bytes) -> Entries:
    return json.loads(entries)


def _own_entries() -> Entries:
    try:
        paths = sorted((cache_folder() / "tuning").glob("*.json"))
    except OSError:
        return {}
    return {path.name: text for path in paths if (text := _read(path)) is not None}


def _read(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return None


def remember(problem: Problem, config: GemmConfig, device: Device, winner: Tiling) -> None:
    key = _key(problem, config, device)
    entry = {"version": TUNING_VERSION, "key": key, "winner": _given(config_of(winner))}
    publish(_path(key), json.dumps(entry, indent=1).encode())


def _path(key: dict[str, Any]) -> Path:
    digest = sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "tuning" / f"{digest}.json"


def _given(config: GemmConfig) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(config).items() if value is not None}


def _key(problem: Problem, config: GemmConfig, device: Device) -> dict[str, Any]:
    """What identifies a problem in the cache. A change here loses every result that users have."""
    return {
        **({"groups_along": problem.grouped_axis} if problem.groups else {}),
        "gpu": device.name,
        "shape": [*problem.batch, problem.m, problem.n, problem.k],
        "inputs": list(map(_describe, (problem.a, *problem.b, *problem.operands))),
        "results": list(map(_describe, problem.results)),
        "operations": sorted({node.operation for node in problem.program.nodes if node.arguments}),
        "allows_tf32": problem.allows_tf32,
        "config": _given(config),
    }


def _describe(tensor: Tensor | Partials) -> str:
    if isinstance(tensor, Partials):
        return (
            f"{tensor.dtype} {tensor.reducer.name} of each {'row' if tensor.per_row else 'column'}"
        )
    strides = (*tensor.batch_strides, tensor.row_stride, tensor.column_stride)
    text = f"{tensor.dtype} strides {' '.join(map(str, strides))}"
    if isinstance(tensor, Factor) and (scales := tensor.scales):
        text += f" as {scales.dtype} in blocks of {scales.block} by "
        text += " and ".join(map(_describe, scales.tensors))
        text += f" as a {scales.extra}" * (scales.extra not in (None, "zero_point"))
    return text
