"""One line of the benchmark: two programs for the same mathematics, and their data."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from jax_cutlass import fuse
from jax_cutlass._fusion import pipeline
from jax_cutlass._runtime.xla_flags import uses_triton_gemms

Program = Callable[..., Any]

# XLA's flags. Without Triton's GEMMs it uses cuBLASLt, which has epilogues of its own.
DEFAULT = "default"
SETTINGS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "no Triton": {"xla_gpu_enable_triton_gemm": False},
}
_TRACING = threading.Lock()


@contextlib.contextmanager
def tracing_under(setting: str) -> Iterator[None]:
    """Tells `fuse` the setting, as XLA_FLAGS would.

    The environment itself must not change: XLA may be starting ptxas in another thread.
    """
    has_triton = SETTINGS[setting].get("xla_gpu_enable_triton_gemm", uses_triton_gemms())
    with _TRACING, mock.patch.object(pipeline, "uses_triton_gemms", lambda: has_triton):
        yield


def key() -> jax.Array:
    # This generator compiles far sooner than the default.
    return jax.random.key(0, impl="rbg")


@dataclass(frozen=True)
class Normal:
    """A random array. Integers are rounded from a normal that spans their range."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0

    def draw(self, key: jax.Array) -> jax.Array:
        values = jax.random.normal(key, self.shape, jnp.float32)
        if jnp.issubdtype(self.dtype, jnp.integer):
            largest = jnp.iinfo(self.dtype).max
            return jnp.round(values * largest / 4).clip(-largest, largest).astype(self.dtype)
        return (values * self.scale).astype(self.dtype)


def weights(k: int, n: int, dtype: str = "bfloat16", *, transposed: bool = False) -> Normal:
    return Normal((n, k) if transposed else (k, n), dtype, k**-0.5)


def drawing(*arrays: Normal) -> Callable[[jax.Array], list[jax.Array]]:
    return lambda key: list(map(Normal.draw, arrays, jax.random.split(key, len(arrays))))


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    # The speed-up that the project aims for.
    target: float
    # Makes the arguments from a key. The second is the weight matrix, if there is just one.
    arguments: Callable[[jax.Array], Sequence[Any]]
    ours: Program
    xla: Program
    # Run in true float32, it gives the right answer. By default it is `xla`.
    reference: Program | None = None
    x64: bool = False
    # Given XLA's flags and the arguments, makes the program to time in place of `xla`.
    peer: Callable[..., Program] | None = None
    # The least speed-up under any setting, and the most temporary memory as a share of XLA's.
    floor: float = 0.0
    memory_target: float | None = None
    # Given the result and the arguments, makes floats to check in place of a result that has none.
    checked: Program | None = None
    # For a row that trades accuracy: the greatest root-mean-square error of any result.
    most_error: float | None = None
    # The time that the project aims for: in µs, or as a multiple of that of a row with this name.
    most_microseconds: float | None = None
    most_times: tuple[float, str] | None = None

    def compile(self, program: Program, setting: str = DEFAULT) -> jax.stages.Compiled:
        return self.lower(program, setting).compile(SETTINGS[setting])

    def lower(self, program: Program, setting: str = DEFAULT) -> jax.stages.Lowered:
        with jax.enable_x64(self.x64):
            shapes = jax.eval_shape(self.arguments, key())
            with tracing_under(setting):
                traced = jax.jit(lambda *arguments: program(*arguments)).trace(*shapes)
            return traced.lower()

    def under_fuse(self) -> "Row":
        """XLA's own program with and without `fuse`, which may cost 2% of time or memory."""
        limits: dict[str, Any] = {"target": 0.98, "floor": 0.98, "memory_target": 1.02}
        return replace(self, ours=fuse(self.xla), peer=None, **limits)
