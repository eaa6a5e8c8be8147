"""Follows an array through broadcasts, reshapes, transposes and casts, by its strides.

`jnp.repeat(scale, 128, 0)` of a `[4, 256]` has the runs `(4, 256), (128, 0)` along its first axis.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.blocks import WHOLE, block_counts
from jax_cutlass._base.dtypes import DType
from jax_cutlass._base.jaxprs import Atom, aval_of


class Run(NamedTuple):
    length: int
    # In elements of the array. 0 repeats them.
    stride: int


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    merged: list[Run] = []
    for run in (run for run in runs if run.length > 1):
        if merged and merged[-1].stride == run.length * run.stride:
            run = Run(merged.pop().length * run.length, run.stride)
        merged.append(run)
    return tuple(merged)


@dataclass(frozen=True)
class View:
    """A value, each of whose elements is one of `array`'s."""

    array: Atom
    shape: tuple[int, ...]
    # For each axis, from the outermost run. They reach beyond its size once it has been cut short.
    runs: tuple[tuple[Run, ...], ...]
    casts: tuple[DType, ...] = ()

    @classmethod
    def of(cls, array: Atom) -> "View":
        shape = aval_of(array).shape
        runs = (Run(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(array, shape, tuple(_merged([run]) for run in runs))

    def after(self, eqn: JaxprEqn) -> "View | None":
        """The output of an equation that reads this value, if that is a view too."""
        name, params, aval = eqn.primitive.name, eqn.params, aval_of(eqn.outvars[0])
        if name == "convert_element_type":
            return replace(self, casts=(*self.casts, aval.dtype))
        if name == "broadcast_in_dim":
            return self.broadcast(aval.shape, params["broadcast_dimensions"])
        if name == "transpose":
            runs = tuple(self.runs[axis] for axis in params["permutation"])
            return replace(self, shape=aval.shape, runs=runs)
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return self._reshaped(aval.shape)
        is_start = name == "slice" and not any(params["start_indices"])
        if is_start and set(params["strides"] or ()) <= {1}:
            return replace(self, shape=aval.shape)
        return None

    def broadcast(self, shape: tuple[int, ...], axes: Sequence[int]) -> "View":
        runs = [_merged([Run(size, 0)]) for size in shape]
        for axis, size, own in zip(axes, self.shape, self.runs, strict=True):
            runs[axis] = own if size == shape[axis] else runs[axis]
        return replace(self, shape=shape, runs=tuple(runs))

    def _reshaped(self, shape: tuple[int, ...]) -> "View | None":
        left = list(_merged(run for own in self.runs for run in own))
        if math.prod(run.length for run in left) != math.prod(shape):
            return None
        runs = []
        for size in shape:
            own, wanted = [], size
            while wanted > 1:
                length, stride = left.pop(0)
                if max(length, wanted) % min(length, wanted):
                    return None
                if length > wanted:
                    left.insert(0, Run(length // wanted, stride))
                    length, stride = wanted, stride * length // wanted
                own.append(Run(length, stride))
                wanted //= length
            runs.append(tuple(own))
        return replace(self, shape=shape, runs=tuple(runs))

    @property
    def block(self) -> tuple[int, ...] | None:
        """How often each element is repeated along each axis. None if it is not that simple."""
        lengths = []
        for own in self.runs:
            steps = [run.stride > 0 for run in own]
            if steps not in ([], [False], [True], [True, False]):
                return None
            lengths.append(WHOLE if True not in steps else 1 if all(steps) else own[1].length)
        is_whole = math.prod(run.length for run in self._outer_runs) == aval_of(self.array).size
        return tuple(lengths) if is_whole else None

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self._outer_runs[axis].stride)

    @property
    def _outer_runs(self) -> list[Run]:
        return [own[0] if own and own[0].stride else Run(1, 0) for own in self.runs]

    def blocks_of(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """From the array's value, one element for each block, with the axes in this order."""
        assert self.block is not None
        own, counts = self.order, block_counts(self.shape, self.block)
        array = jnp.reshape(array, [self._outer_runs[axis].length for axis in own])
        array = lax.transpose(array, [own.index(axis) for axis in order])
        wanted = tuple(counts[axis] for axis in order)
        return array if array.shape == wanted else lax.slice(array, [0] * len(order), wanted)
