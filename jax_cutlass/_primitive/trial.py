"""Runs one call of the primitive with each of several tilings, to check and to time them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._base.dtypes import E8M0, FLOAT64, is_float
from jax_cutlass._kernels.config import config_of
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec

# A short kernel runs on several sets of inputs in one program, which hides the cost of a call from
# Python and keeps the inputs out of L2.
_PROGRAM_SECONDS = 300e-6
_MOST_SETS = 32
_ROUND_SECONDS = 0.01
_ROUNDS = 5


class Trial:
    """Random inputs for one call, on which programs with different tilings take turns."""

    def __init__(self, spec: GemmSpec, avals: Sequence[Any], expected_seconds: float) -> None:
        self._spec = spec.without_rules()
        count = min(_MOST_SETS, 1 + int(_PROGRAM_SECONDS / expected_seconds))
        self._calls = 1 + int(_ROUND_SECONDS / (count * expected_seconds))
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(avals))
        inputs = [_normal(key, aval) for key, aval in zip(keys, avals, strict=True)]
        if spec.ragged:
            sizes = spec.sizes([aval.shape for aval in avals])
            even = sizes[spec.ragged.rows] // sizes[spec.ragged.groups]
            (place,) = spec.places.group_sizes
            inputs[place] = jnp.full_like(inputs[place], max(1, even))
        self._sets = [list(map(jnp.copy, inputs)) for _ in range(count)]
        # Sums of -1, 0 and 1 are exact in any order, so every kernel's epilogue sees one product.
        exact = list(inputs)
        for place in (*spec.places.values, *spec.places.scales):
            exact[place] = jnp.sign(inputs[place].astype(jnp.float32)).astype(inputs[place].dtype)
        self._exact = [exact] * count

    def compile(self, tiling: Tiling) -> Callable[..., Any]:
        spec = replace(self._spec, config=config_of(tiling))
        once = jax.jit(lambda inputs: gemm(spec, *inputs))
        return jax.jit(lambda sets: list(map(once, sets))).lower(self._sets).compile()

    def results(self, program: Callable[..., Any]) -> list[jax.Array]:
        return list(program(self._exact)[0])

    def seconds(self, programs: Sequence[Callable[..., Any]]) -> list[float]:
        """Each one's median, from rounds in which they take turns."""
        rounds = [list(map(self._time, programs)) for _ in range(1 + _ROUNDS)]
        return list(map(statistics.median, zip(*rounds[1:], strict=True)))

    def _time(self, program: Callable[..., Any]) -> float:
        start = time.perf_counter()
        for _ in range(self._calls - 1):
            program(self._sets)
        jax.block_until_ready(program(self._sets))
        return (time.perf_counter() - start) / self._calls / len(self._sets)


def _normal(key: jax.Array, aval: Any) -> jax.Array:
    values = jax.random.normal(key, aval.shape, jnp.float32)
    # This format has no sign, and would make NaN of half of them.
    values = abs(values) if aval.dtype == E8M0 else values
    return (values if is_float(aval.dtype) else jnp.round(2 * values)).astype(aval.dtype)


@jax.jit
def agree(result: jax.Array, expected: jax.Array) -> jax.Array:
    """Whether only a rounding, or the order of a reduction, tells them apart."""
    if not is_float(expected.dtype):
        return (result == expected).all()
    wide = np.dtype(FLOAT64 if expected.dtype == FLOAT64 else np.float32)
    rounding = float(jnp.finfo(expected.dtype).eps)
    result, expected = result.astype(wide), expected.astype(wide)
    largest = jnp.where(jnp.isfinite(expected), abs(expected), 0).max()
    reordering = 256 * jnp.finfo(wide).eps * largest
    return jnp.allclose(result, expected, rtol=rounding, atol=reordering, equal_nan=True)
