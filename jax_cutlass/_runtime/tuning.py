"""The winners that `autotune` stores, one file for each GPU and problem."""

import dataclasses
import json
import warnings
from hashlib import sha256
from pathlib import Path
from typing import Any

from jax_cutlass._kernels.config import GemmConfig, config_of
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.problem import Factor, Partials, Problem, Tensor
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._runtime.storage import cache_folder, publish

TUNING_VERSION = 1


def select(problem: Problem, config: GemmConfig, device: Device) -> Tiling:
    """The stored winner if there is one, and else the heuristic's choice."""
    path = _path(_key(problem, config, device))
    try:
        entry = json.loads(path.read_bytes())
        if entry["version"] != TUNING_VERSION:
            raise ValueError(f"its version is {entry['version']!r}, not {TUNING_VERSION}")
        return choose(problem, GemmConfig(**entry["winner"]), device)
    except OSError:
        pass
    except (ValueError, TypeError, KeyError) as error:
        warnings.warn(
            f"jax_cutlass ignores the tuning result {path} ({error}). Run autotune again, or "
            "delete the file.",
            stacklevel=2,
        )
    return choose(problem, config, device)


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
    return text
