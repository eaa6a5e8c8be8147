"""The ways in which an epilogue can end in a reduction, each as one object.

A warp combines the elements that it holds, starting from the identity, and writes the partial
result. XLA then combines the warps' partial results in the same way, and finishes them.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.dtypes import BOOL, DType, is_float


class Reducer(ABC):
    # As `explain` and tuning files spell it.
    name: ClassVar[str]
    # The JAX primitives that it stands for.
    primitives: ClassVar[tuple[str, ...]]
    # Its template in epilogue/reductions.h, which has the same identity and combination.
    cpp_name: ClassVar[str]
    # Whether the tangent of the result is the same reduction of the elements' tangents.
    is_linear: ClassVar[bool] = False
    # Whether the result is one of the elements, which other code may look for by equality.
    selects: ClassVar[bool] = False

    @abstractmethod
    def identity(self, dtype: DType) -> Any: ...

    @abstractmethod
    def combine(self, first: jax.Array, second: jax.Array, /) -> jax.Array: ...

    def finish(self, combined: jax.Array) -> jax.Array:
        """From the combination of all partial results to the result."""
        return combined

    @abstractmethod
    def reduce(self, array: jax.Array, axes: tuple[int, ...], /) -> jax.Array:
        """Its definition in JAX, which can be differentiated."""

    @abstractmethod
    def across_devices(self, array: jax.Array, mesh_axes: tuple[str, ...], /) -> jax.Array:
        """Reduces the finished results of a mesh's devices."""

    def fold(self, partials: jax.Array, axis: int) -> jax.Array:
        """Combines the partial results that a kernel wrote along one axis, and finishes them."""
        start = np.asarray(self.identity(partials.dtype), partials.dtype)
        return self.finish(lax.reduce(partials, start, self.combine, [axis % partials.ndim]))

    def __repr__(self) -> str:
        return self.name


def _limits(dtype: DType) -> tuple[Any, Any]:
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


class _Sum(Reducer):
    name = "sum"
    primitives = ("reduce_sum",)
    cpp_name = "Sum"
    is_linear = True

    combine = staticmethod(lax.add)
    across_devices = staticmethod(lax.psum)

    def identity(self, dtype: DType) -> Any:
        return 0

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return array.sum(axes).astype(array.dtype)


class _Maximum(Reducer):
    name = "max"
    primitives = ("reduce_max", "reduce_or")
    cpp_name = "Maximum"
    selects = True

    combine = staticmethod(lax.max)
    reduce = staticmethod(jnp.max)
    across_devices = staticmethod(lax.pmax)

    def identity(self, dtype: DType) -> Any:
        return _limits(dtype)[0]


class _Minimum(Reducer):
    name = "min"
    primitives = ("reduce_min", "reduce_and")
    cpp_name = "Minimum"
    selects = True

    combine = staticmethod(lax.min)
    reduce = staticmethod(jnp.min)
    across_devices = staticmethod(lax.pmin)

    def identity(self, dtype: DType) -> Any:
        return _limits(dtype)[1]


REDUCERS: tuple[Reducer, ...] = (_Sum(), _Maximum(), _Minimum())

_BY_PRIMITIVE = {name: reducer for reducer in REDUCERS for name in reducer.primitives}


def reducer_for(eqn: JaxprEqn) -> Reducer | None:
    return _BY_PRIMITIVE.get(eqn.primitive.name)
