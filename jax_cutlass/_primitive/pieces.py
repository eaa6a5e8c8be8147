"""Calls whose inputs and results are pieces of other arrays, and whose K has several terms.

    gemm(x, w[:, :n], w[:, n:])    concatenate(gemm(dy, v, g, u))    gemm(x @ w + thin @ b)
    gemm(x[tokens], w, sizes, bias[experts])

A second primitive holds them, so that the kernels can work in place. `fuse` binds it last of all.
Every transformation gets it spelled out, as slices, gathers, plain calls and concatenations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._base.compat.interpreters import StagedPrimitive
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec

T = TypeVar("T")
U = TypeVar("U")
Shape = tuple[int, ...]


class MisplacedError(Exception):
    """No kernel can use some piece as it lies."""


@dataclass(frozen=True)
class Window(Generic[T]):
    """An array, a range along one of its axes, or some of its rows, reshaped to `shape`."""

    array: T
    shape: Shape
    # None for the whole array.
    axis: int | None = None
    start: int = 0
    # Whether some product reads the whole array, so that a mesh gathers all of it anyway.
    is_read_whole: bool = False
    # Integers that pick rows of the whole array. Those out of bounds pick the nearest row.
    indices: T | None = None

    @property
    def is_whole(self) -> bool:
        return self.axis is None and self.indices is None

    @property
    def arrays(self) -> tuple[T, ...]:
        return (self.array,) if self.indices is None else (self.array, self.indices)

    def picks_from(self, whole: Shape) -> bool:
        """Whether it takes single rows or single elements of its array, and not whole runs."""
        return self.indices is not None or (self.axis is not None and self.lines(whole)[1] == 1)

    def lines(self, whole: Shape) -> tuple[int, int, int]:
        """In elements: the start of its first contiguous run, each run's length, their pitch."""
        axis = self.axis or 0
        line = math.prod(self.shape) // math.prod(whole[:axis])
        return self.start * math.prod(whole[axis + 1 :]), line, math.prod(whole[axis:])

    def range_shape(self, whole: Shape) -> Shape:
        """Its shape before it is reshaped."""
        if self.axis is None:
            return whole
        before, after = whole[: self.axis], whole[self.axis + 1 :]
        return (*before, math.prod(self.shape) // math.prod((*before, *after)), *after)

    def of(self: "Window[int]", arrays: Sequence[jax.Array]) -> jax.Array:
        array = arrays[self.array]
        if self.indices is not None:
            rows = jnp.asarray(array).at[self.indices_in_bounds(arrays)]
            array = rows.get(mode="clip", wrap_negative_indices=False)
        if self.axis is not None:
            end = self.start + self.range_shape(array.shape)[self.axis]
            array = lax.slice_in_dim(array, self.start, end, axis=self.axis)
        return lax.reshape(array, self.shape)

    def indices_in_bounds(self: "Window[int]", arrays: Sequence[jax.Array]) -> jax.Array:
        array, indices = (jnp.asarray(arrays[number]) for number in self.arrays)
        if len(array) == 1:
            # As when one token is decoded. A constant takes no kernel.
            return jnp.asarray(np.zeros(indices.shape, np.int32))
        return indices.clip(0, min(len(array) - 1, jnp.iinfo(indices.dtype).max)).astype(np.int32)

    @staticmethod
    def on_each(arrays: Sequence[Any], first: int = 0) -> "tuple[Window[int], ...]":
        """Returns a window on the whole of each array, which are numbered from `first`."""
        return tuple(Window(first + i, array.shape) for i, array in enumerate(arrays))

    def renamed(self, name: Callable[[T], U]) -> "Window[U]":
        indices = None if self.indices is None else name(self.indices)
        place = self.axis, self.start, self.is_read_whole
        return Window(name(self.array), self.shape, *place, indices)


@dataclass(frozen=True)
class Call(Generic[T]):
    """In the primitive's parameter, a window's array is the number of an input or a result."""

    spec: GemmSpec
    inputs: tuple[Window[T], ...]
    # A and the Bs of each later term, whose products are added to the first's.
    later_terms: tuple[tuple[Window[T], ...], ...] = ()
    results: tuple[Window[T], ...] = ()
    # On a mesh, so many of the primitive's last inputs are `Passengers`, and are its last results.
    passengers: int = 0

    @property
    def read(self) -> tuple[Window[T], ...]:
        return sum(self.later_terms, self.inputs)

    def renamed(self, read: Callable[[T], U], written: Callable[[T], U]) -> "Call[U]":
        def windows(own: Sequence[Window[T]], name: Callable[[T], U]) -> tuple[Window[U], ...]:
            return tuple(window.renamed(name) for window in own)

        later_terms = tuple(windows(term, read) for term in self.later_terms)
        inputs, results = windows(self.inputs, read), windows(self.results, written)
        return Call(self.spec, inputs, later_terms, results, self.passengers)


class Passengers:
    """Arrays that pass through a call. Its kernel runs after them, and before their readers.

    Those also wait for a reduce-scatter, which frees memory, but not for an all-reduce. A barrier
    on the call's results would keep XLA from moving that out of a loop that accumulates gradients.
    """

    def __init__(self, call: Call[int], arrays: Sequence[Any]) -> None:
        self.arrays = list(arrays[len(arrays) - call.passengers :])

    def precede(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the kernel's inputs, of which the largest now waits for the passengers."""
        inputs = list(inputs)
        if self.arrays:
            place = max(range(len(inputs)), key=lambda place: inputs[place].size)
            inputs[place], self.arrays = lax.optimization_barrier((inputs[place], self.arrays))
        return inputs

    def wait_for(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        if self.arrays:
            results, self.arrays = lax.optimization_barrier((results, self.arrays))
        return list(results)


def spelled_out(
    *arrays: jax.Array, calls: Sequence[Call[int]], types: Sequence[Any]
) -> list[jax.Array]:
    pieces: list[dict[int, jax.Array]] = [{} for _ in types[calls[0].passengers :]]
    axes = [0] * len(pieces)
    for call in calls:
        terms = [[w.of(arrays) for w in own] for own in (call.inputs, *call.later_terms)]
        results = term_by_term(call.spec, terms, [gemm] * len(terms))
        for window, result in zip(call.results, results, strict=True):
            shape = window.range_shape(types[window.array].shape)
            pieces[window.array][window.start] = lax.reshape(result, shape)
            axes[window.array] = window.axis or 0
    return [
        lax.concatenate([own[start] for start in sorted(own)], axis) if len(own) > 1 else own[0]
        for own, axis in zip(pieces, axes, strict=True)
    ] + Passengers(calls[0], arrays).arrays


def spec_of_later_term(spec: GemmSpec, factors: Sequence[Any]) -> GemmSpec:
    dtypes = factors[0].dtype, factors[1].dtype
    return spec.bare(dtypes, [spec.rounded_dtype(dtypes)] * spec.products)


def term_by_term(
    spec: GemmSpec,
    terms: Sequence[Sequence[jax.Array]],
    runs: Sequence[Callable[..., Sequence[jax.Array]]],
) -> Sequence[jax.Array]:
    """Runs each later term as a call of its own, whose rounded results the next call adds.

    The first term has all of the spec's inputs, and runs last. `runs` has each term's `gemm`.
    """
    sums: Sequence[jax.Array] = ()
    for number in (*range(1, len(terms)), 0):
        own = spec_of_later_term(spec, terms[number]) if number else spec
        if sums:
            operands = (*own.operands, *[spec.product_labels] * len(sums))
            program = own.program.with_addends(len(own.operands), sums[0].dtype)
            own = replace(own, program=program, operands=operands)
        grouping = spec.named(terms[0]).group_sizes if number else ()
        sums = runs[number](own, *terms[number], *grouping, *sums)
    return sums


pieces_p = StagedPrimitive("cutlass_gemm_pieces")
pieces_p.spelled_out = spelled_out
pieces_p.def_abstract_eval(lambda *avals, calls, types: types)
