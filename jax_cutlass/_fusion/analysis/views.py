"""Follows an array through broadcasts, reshapes, transposes and casts, to find its blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.blocks import WHOLE, block_counts
from jax_cutlass._base.dtypes import DType
from jax_cutlass._base.index import Digit, Index
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.traits import traits_of


@dataclass(frozen=True)
class View:
    """A value whose elements are those of `array`, after some casts."""

    array: Atom
    index: Index
    casts: tuple[DType, ...] = ()

    @classmethod
    def of(cls, array: Atom) -> "View":
        return cls(array, Index.of(aval_of(array).shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    def after(self, eqn: JaxprEqn) -> "View | None":
        """The output of an equation that reads this value, if that is a view from its start."""
        name = eqn.primitive.name
        if name == "convert_element_type":
            return replace(self, casts=(*self.casts, aval_of(eqn.outvars[0]).dtype))
        if name == "slice":
            # The digits stay, so that the last block may be partial.
            is_start = (
                not any(eqn.params["start_indices"]) and max(eqn.params["strides"] or [1]) < 2
            )
            index: object = (
                replace(self.index, shape=aval_of(eqn.outvars[0]).shape) if is_start else None
            )
        else:
            index = (
                self.index.through(eqn) if traits_of(eqn).moves_axes or name == "pvary" else None
            )
        return replace(self, index=index) if isinstance(index, Index) else None

    @property
    def block(self) -> tuple[int, ...] | None:
        """How often each element is repeated along each axis. None if it is not that simple."""
        lengths = []
        for own in self.index.digits:
            steps = [digit.stride > 0 for digit in own]
            if steps not in ([], [False], [True], [True, False]):
                return None
            lengths.append(WHOLE if True not in steps else 1 if all(steps) else own[1].size)
        is_whole = math.prod(digit.size for digit in self._outer) == aval_of(self.array).size
        return tuple(lengths) if is_whole else None

    @property
    def order(self) -> list[int]:
        """Its axes as they lie in memory, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -self._outer[axis].stride)

    @property
    def _outer(self) -> list[Digit]:
        return [own[0] if own and own[0].stride else Digit(1, 0) for own in self.index.digits]

    def blocks_of(self, array: jax.Array, order: Sequence[int]) -> jax.Array:
        """From the array's value, one element for each block, with the axes in this order."""
        assert self.block is not None
        own, counts = self.order, block_counts(self.shape, self.block)
        array = jnp.reshape(array, [self._outer[axis].size for axis in own])
        array = lax.transpose(array, [own.index(axis) for axis in order])
        wanted = tuple(counts[axis] for axis in order)
        return array if array.shape == wanted else lax.slice(array, [0] * len(order), wanted)
