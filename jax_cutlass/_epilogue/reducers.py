"""The ways in which an epilogue can end in a reduction, each as one object.

A warp combines the elements that it holds, and writes a partial result. XLA then merges the warps'
partial results, and in the same way those of a mesh's devices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.dtypes import BOOL, INT32, DType, is_float
from jax_cutlass._epilogue.program import Builder, Program, keep

# Reduces an array of partial results, so that the result still broadcasts against it.
Over = Callable[["ValueReducer", jax.Array], jax.Array]

# What a part reports as its position if none of its elements beats the identity.
_NOWHERE = np.int32(np.iinfo(np.int32).max)
# The exponential of this, and of anything lower, is 0 even in float64.
LEAST_EXPONENT = -1000


class Reducer(ABC):
    # As `explain` and tuning files spell it.
    name: str
    # The JAX primitives that it stands for.
    primitives: tuple[str, ...] = ()
    # Its template in epilogue/reducers.h.
    cpp_name: str
    # Whether the tangent of the result is the same reduction of the elements' tangents.
    is_linear: ClassVar[bool] = False
    # Whether the result is one of the elements, which other code may look for by equality.
    selects: ClassVar[bool] = False
    # Whether the result is a position along the one label that it reduces.
    locates: ClassVar[bool] = False
    # Partial results can be merged only with those of these other reductions. Each is of the same
    # elements or, given a position, of that argument of a `weighted` node.
    companions: "tuple[tuple[Reducer, int | None], ...]" = ()
    # Whether it measures its elements from `shift_for` their maximum, which is its first companion.
    shifts: ClassVar[bool] = False
    # For each element, in units of what a sum costs.
    cost: ClassVar[float] = 1

    def result_dtype(self, elements: DType) -> DType:
        return INT32 if self.locates else elements

    @abstractmethod
    def identity(self, dtype: DType) -> Any:
        """An element that leaves the result as it is."""

    @abstractmethod
    def reduce(self, array: jax.Array, axes: tuple[int, ...], /) -> jax.Array:
        """Its definition in JAX, which can be differentiated."""

    @abstractmethod
    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        """The result, from partial results and those of its companions."""

    def __repr__(self) -> str:
        return self.name


class ValueReducer(Reducer):
    """Its partial results are like its elements."""

    @abstractmethod
    def across_devices(self, array: jax.Array, mesh_axes: tuple[str, ...], /) -> jax.Array: ...

    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        return over(self, parts)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


class _Sum(ValueReducer):
    name = "sum"
    primitives = ("reduce_sum",)
    cpp_name = "Sum"
    is_linear = True

    across_devices = staticmethod(lax.psum)

    def identity(self, dtype: DType) -> Any:
        return 0

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return array.sum(axes).astype(array.dtype)


class _Maximum(ValueReducer):
    name = "max"
    primitives = ("reduce_max", "reduce_or")
    cpp_name = "Maximum"
    selects = True

    reduce = staticmethod(jnp.max)
    across_devices = staticmethod(lax.pmax)

    def identity(self, dtype: DType) -> Any:
        return _limits(dtype)[0]


class _Minimum(ValueReducer):
    name = "min"
    primitives = ("reduce_min", "reduce_and")
    cpp_name = "Minimum"
    selects = True

    reduce = staticmethod(jnp.min)
    across_devices = staticmethod(lax.pmin)

    def identity(self, dtype: DType) -> Any:
        return _limits(dtype)[1]


SUM, MAXIMUM, MINIMUM = _Sum(), _Maximum(), _Minimum()


def shift_for(maximum: jax.Array) -> jax.Array:
    """What a reducer that `shifts` subtracts from elements that have this maximum."""
    return lax.stop_gradient(jnp.where(jnp.isfinite(maximum), maximum, 0))


class _SumOfExponentials(Reducer):
    """The sum of `exp(x - shift_for(max(x)))`.

    It is logsumexp without the last step, as adding the logarithm to a huge maximum would lose it.
    """

    name = "sum_exp"
    cpp_name = "SumOfExponentials"
    companions = ((MAXIMUM, None),)
    shifts = True
    cost = 4

    def identity(self, dtype: DType) -> Any:
        return -np.inf

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        maximum = lax.stop_gradient(array).max(axes, keepdims=True)
        return jnp.exp(array - shift_for(maximum)).sum(axes)

    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        (maxima,) = companions
        return over(SUM, parts * jnp.exp(maxima - shift_for(over(MAXIMUM, maxima))))


SUM_EXP = _SumOfExponentials()


class _SumOfMoments(Reducer):
    """The sum of `exp(d) * d`, where `d = x - shift_for(max(x))`, as an entropy needs.

    An x of minus infinity adds 0. No term is positive, so merging parts cancels nothing.
    """

    name = "sum_moment"
    cpp_name = "SumOfMoments"
    companions = ((MAXIMUM, None), (SUM_EXP, None))
    shifts = True
    # It shares the exponentials of its companion.
    cost = 2

    def identity(self, dtype: DType) -> Any:
        return -np.inf

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        maximum = lax.stop_gradient(array).max(axes, keepdims=True)
        differences = jnp.maximum(array - shift_for(maximum), LEAST_EXPONENT)
        return (jnp.exp(differences) * differences).sum(axes)

    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        maxima, sums = companions
        distances = jnp.maximum(maxima - shift_for(over(MAXIMUM, maxima)), LEAST_EXPONENT)
        return over(SUM, (parts + sums * distances) * jnp.exp(distances))


class _SumOfDifferences(Reducer):
    """The sum of `weight * (x - shift_for(max(x)))`, where a weight of 0 leaves its x out.

    Its elements are `weighted` nodes, which in JAX are complex numbers: x, and its weight.
    """

    name = "sum_difference"
    cpp_name = "SumOfDifferences"
    companions = ((MAXIMUM, 0), (SUM, 1))
    shifts = True
    cost = 3

    def identity(self, dtype: DType) -> Any:
        """For x, whose weight must be 0."""
        return -np.inf

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        values, weights = lax.real(array), lax.imag(array)
        differences = values - shift_for(lax.stop_gradient(values).max(axes, keepdims=True))
        is_left_out = (weights == 0) & ~jnp.isfinite(differences)
        return (weights * jnp.where(is_left_out, 0, differences)).sum(axes)

    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        maxima, weights = companions
        return over(SUM, parts + weights * (shift_for(maxima) - shift_for(over(MAXIMUM, maxima))))


class _Position(Reducer):
    """The first position of the extreme element, or of a NaN."""

    locates = True
    cost = 2

    def __init__(self, extreme: ValueReducer) -> None:
        self.name = f"arg{extreme.name}"
        self.primitives = (self.name,)
        self.cpp_name = f"Arg{extreme.cpp_name}"
        self.companions = ((extreme, None),)
        self._extreme = extreme

    def identity(self, dtype: DType) -> Any:
        return self._extreme.identity(dtype)

    def reduce(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        # An axis of size 1 has no label, and so is not among them.
        array, (axis,) = (array, axes) if axes else (array[None], (0,))
        return getattr(lax, self.name)(array, axis, INT32)

    def merge(self, parts: jax.Array, companions: Sequence[jax.Array], over: Over) -> jax.Array:
        (extremes,) = companions
        # A maximum over devices may lose a NaN, so they get a search of their own.
        first_nan = over(MINIMUM, jnp.where(jnp.isnan(extremes), parts, _NOWHERE))
        is_extreme = extremes == over(self._extreme, extremes)
        first = over(MINIMUM, jnp.where(is_extreme, parts, _NOWHERE))
        return jnp.where(first_nan != _NOWHERE, first_nan, jnp.where(first != _NOWHERE, first, 0))


SUM_MOMENT, SUM_DIFFERENCE = _SumOfMoments(), _SumOfDifferences()
REDUCERS: tuple[Reducer, ...] = (
    SUM,
    MAXIMUM,
    MINIMUM,
    SUM_EXP,
    SUM_MOMENT,
    SUM_DIFFERENCE,
    _Position(MAXIMUM),
    _Position(MINIMUM),
)

_BY_PRIMITIVE = {name: reducer for reducer in REDUCERS for name in reducer.primitives}


def reducer_for(eqn: JaxprEqn) -> Reducer | None:
    return _BY_PRIMITIVE.get(eqn.primitive.name)


def lone_differences(program: Program, stored: Collection[int]) -> Program:
    """For outputs that a kernel stores whole: each `weighted` element becomes a part of its own."""
    if all(program.nodes[program.outputs[place]].operation != "weighted" for place in stored):
        return program
    builder = Builder()
    outputs = builder.inline(program, keep)
    for place in stored:
        if (node := builder.nodes[outputs[place]]).operation == "weighted":
            value, weight = node.arguments
            # A finite value is its own shift.
            is_infinite = builder.apply("not", builder.add("is_finite", (value,), BOOL))
            counts = builder.add("ne", (weight, builder.constant(0, node.dtype)), BOOL)
            mask = builder.apply("and", is_infinite, counts)
            outputs[place] = builder.masked(builder.apply("mul", weight, value), mask)
    return builder.finish(outputs)
