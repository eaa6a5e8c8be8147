"""Chooses what a forward kernel saves, from which the backward pass gets its slopes."""

import functools
from collections.abc import Sequence

import numpy as np

from jax_cutlass._base.dtypes import BOOL, DType
from jax_cutlass._epilogue.differentiate import Differentiator

_MASK: DType = np.dtype(np.uint8)
_MASK_BITS = 8


class Residuals:
    """The nodes to save, for some slopes that depend on the product.

    A slope such as GELU's is saved itself, in `dtype`. Those that depend on the product only
    through comparisons, as ReLU's and `clip`'s do, share one byte with a bit for each comparison.
    """

    def __init__(self, differentiator: Differentiator, slopes: Sequence[int], dtype: DType) -> None:
        self._differentiator = differentiator
        found = {slope: differentiator.conditions(slope) for slope in slopes}
        self._masked = [slope for slope, conditions in found.items() if conditions]
        self._conditions = sorted(set().union(*filter(None, found.values())))
        if len(self._conditions) > _MASK_BITS:
            self._masked, self._conditions = [], []
        self._whole = [slope for slope in slopes if slope not in self._masked]
        self.saved = [differentiator.builder.convert(slope, dtype) for slope in self._whole]
        self.saved += [self._mask()] if self._conditions else []

    def slopes_from(self, arrays: Sequence[int]) -> dict[int, int]:
        """A stand-in for each slope, given the nodes that read `saved` back."""
        stand_ins = dict(zip(self._whole, arrays, strict=False))
        if self._conditions:
            bits = dict(zip(self._conditions, self._bits(arrays[-1]), strict=True))
            stand_ins |= {s: self._differentiator.substituted(s, bits) for s in self._masked}
        return stand_ins

    def _mask(self) -> int:
        builder = self._differentiator.builder
        if len(self._conditions) == 1:
            return self._conditions[0]
        zero = builder.constant(0, _MASK)
        bits = [
            builder.apply("select_n", condition, zero, builder.constant(1 << place, _MASK))
            for place, condition in enumerate(self._conditions)
        ]
        return functools.reduce(functools.partial(builder.apply, "or"), bits)

    def _bits(self, mask: int) -> list[int]:
        builder = self._differentiator.builder
        if len(self._conditions) == 1:
            return [mask]
        return [
            builder.convert(builder.apply("and", mask, builder.constant(1 << place, _MASK)), BOOL)
            for place in range(len(self._conditions))
        ]
