"""Measures what it costs to use the library: importing, compiling, loading and fuse's tracing."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.epilogues import ROWS
from benchmarks.row import key
from examples import gpt2_model
from jax_cutlass import fuse
from jax_cutlass._kernels.device import H100
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.planning import recipe_for
from jax_cutlass._report.products import problems_in
from jax_cutlass._runtime.cache import cubin_for
from jax_cutlass._runtime.devices import ARCH_VARIABLE
from jax_cutlass._runtime.storage import CACHE_VARIABLE

_IMPORT = """
import time, jax
start = time.perf_counter()
import jax_cutlass
print(time.perf_counter() - start)
"""
_LOWER = "from benchmarks import costs; costs.print_lowering_seconds()"


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _kernel_seconds() -> tuple[float, float]:
    """The slowest of the epilogue rows' kernels: cold, and then from the disk."""
    sources = []
    for row in ROWS:
        (local,) = problems_in(jax.make_jaxpr(row.ours)(*jax.eval_shape(row.arguments, key())))
        problem = local.folded.problem
        recipe = recipe_for(problem, choose(problem, local.spec.config, H100), H100)
        sources.append(recipe.launches[-1].source)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[CACHE_VARIABLE] = folder
        cold, cached = (
            max(_seconds(cubin_for.__wrapped__, source, H100.architecture) for source in sources)
            for _ in range(2)
        )
    return cold, cached


def _gpt2_step(layers: int) -> tuple[Callable[..., Any], list[Any]]:
    config = gpt2_model.Config(layers=layers, attention="xla")
    parameters = jax.eval_shape(functools.partial(gpt2_model.random_parameters, config), key())
    tokens = jax.ShapeDtypeStruct((16, config.context), jnp.int32)
    step = jax.value_and_grad(functools.partial(gpt2_model.loss, config))
    return step, [parameters, tokens, tokens]


def _routers_step(layers: int) -> tuple[Callable[..., Any], list[Any]]:
    """Each layer has a router with a z-loss, so the program has as many softmaxes as layers."""

    def loss(weights: list[tuple[jax.Array, ...]], x: jax.Array) -> jax.Array:
        total = jnp.zeros((), jnp.float32)
        for router, up, down in weights:
            logits = (x @ router).astype(jnp.float32)
            total += (jax.nn.logsumexp(logits, -1) ** 2).mean()
            x += jax.nn.gelu(x @ up) @ down
        return total + x.astype(jnp.float32).mean()

    shapes = [(16384, 1024), (1024, 64), (1024, 4096), (4096, 1024)]
    x, *layer = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return jax.value_and_grad(loss), [[tuple(layer)] * layers, x]


_STEPS = {"GPT-2": _gpt2_step, "routers": _routers_step}


def print_tracing_seconds(name: str, layers: int) -> None:
    step, arguments = _STEPS[name](layers)
    _, plain, fused = (
        _seconds(jax.jit(functools.partial(f)).trace, *arguments) for f in (step, step, fuse(step))
    )
    print(fused - plain)


def _tracing_seconds(name: str, layers: int) -> float:
    """Each measurement has a new process, so that none finds the prices of an earlier one."""
    code = f"from benchmarks import costs; costs.print_tracing_seconds({name!r}, {layers})"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def print_lowering_seconds() -> None:
    step, arguments = _gpt2_step(12)
    print(
        _seconds(lambda: jax.jit(fuse(step)).trace(*arguments).lower(lowering_platforms=("cuda",)))
    )


def lowering_seconds() -> tuple[float, float]:
    """To trace and lower GPT-2's step in a new process: with an empty cache, and a full one."""
    command = [sys.executable, "-c", _LOWER]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {CACHE_VARIABLE: folder, ARCH_VARIABLE: "sm_90"}
        cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return cold, warm


def main() -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(3)]
    print(f"import jax_cutlass, after JAX: {sorted(imports)[1]:.2f} s")
    for name, layers in [("GPT-2", 12), ("GPT-2", 120), ("routers", 6), ("routers", 60)]:
        seconds = _tracing_seconds(name, layers)
        print(f"fuse adds to tracing {name} with {layers} layers: {seconds:.1f} s")
    cold, warm = lowering_seconds()
    print(f"Lowering GPT-2 on {os.cpu_count()} cores: {cold:.1f} s cold, {warm:.1f} s warm.")
    cold, cached = _kernel_seconds()
    print(f"A cold kernel: {cold:.2f} s. A cached one: {1e3 * cached:.1f} ms.")


if __name__ == "__main__":
    main()
