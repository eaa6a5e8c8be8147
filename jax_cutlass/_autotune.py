"""`autotune`: times candidate kernels for each GEMM of a function, and stores the winners."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jax_cutlass._calls.tracing import trace
from jax_cutlass._kernels import heuristic
from jax_cutlass._kernels.config import GemmConfig, config_of
from jax_cutlass._kernels.device import TOO_OLD, Device
from jax_cutlass._kernels.planning import estimated_seconds
from jax_cutlass._primitive.lowering.local_problem import LocalProblem
from jax_cutlass._primitive.trial import Trial, agree
from jax_cutlass._report.products import problems_in
from jax_cutlass._runtime import tuning
from jax_cutlass._runtime.devices import attached_device, target_device

_CANDIDATES = 16
# A smaller gain is as likely to be noise.
_LEAST_GAIN = 1.01


@dataclass(frozen=True)
class Tuned:
    """One GEMM's winner."""

    # The batch axes, then M, N and K.
    shape: tuple[int, ...]
    config: GemmConfig
    seconds: float
    # Of the heuristic's choice.
    default_seconds: float


def autotune(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tuned]:
    """Times candidate configs for each GEMM in `f`, and remembers the winners on disk.

    `f` is only traced, and the kernels run on random data. From then on, every process that uses
    this cache folder and this kind of GPU takes the winners. JAX's in-memory caches are cleared, so
    that functions already compiled in this process take them too.

        autotune(fuse(jax.grad(loss)), parameters, batch)

    Returns:
        For each distinct GEMM: its `shape`, the winning `config`, its `seconds`, and the
        `default_seconds` of the heuristic's choice.
    """
    # Importing it takes as long as the rest of the package does.
    from tqdm.auto import tqdm

    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function. Write autotune(f, x).")
    device = target_device()
    if device is None or attached_device() is None:
        raise RuntimeError("autotune times kernels, so it needs an NVIDIA GPU, and JAX finds none.")
    if not device.has_kernels:
        raise RuntimeError(f"autotune has nothing to time on {device.name}: {TOO_OLD}.")
    try:
        with tuning.while_tuning():
            found = problems_in(trace(f, args, kwargs).jaxpr)
            shards = {
                (local.folded.problem, local.spec.config): local
                for local in found
                if not local.is_outpaced(device)
            }
            with jax.set_mesh(None):
                return [_tune(own, device) for own in tqdm(shards.values(), "Tuning", unit="GEMM")]
    finally:
        jax.clear_caches()


def _tune(local: LocalProblem, device: Device) -> Tuned:
    problem, config = local.folded.problem, local.spec.config
    tilings = heuristic.ranked(problem, config, device)[:_CANDIDATES]
    trial = Trial(local.spec, local.avals, estimated_seconds(problem, tilings[0], device))
    programs = {tiling: trial.compile(tiling) for tiling in tilings}

    default = tilings[0]
    expected = trial.results(programs[default])
    for tiling in tilings[1:]:
        if not all(map(agree, trial.results(programs[tiling]), expected)):
            del programs[tiling]
            warnings.warn(
                f"autotune drops {config_of(tiling)}, whose result differs from that of "
                f"{config_of(default)} for a {problem.m}x{problem.n}x{problem.k} product. This is "
                "a fault in jax_cutlass: please report it.",
                stacklevel=2,
            )
    seconds = dict(zip(programs, trial.seconds(list(programs.values())), strict=True))
    winner = min(seconds, key=lambda t: seconds[t] * (1 if t == default else _LEAST_GAIN))
    tuning.remember(problem, config, device, winner)
    shape = (*(size for size in problem.batch if size > 1), problem.m, problem.n, problem.k)
    return Tuned(shape, config_of(winner), seconds[winner], seconds[default])
