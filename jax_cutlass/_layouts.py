"""The layouts that `out_layout` takes."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax

from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._epilogue.results import Result


@dataclass(frozen=True)
class ColumnMajor:
    """Stores a `[..., M, N]` result as `[..., N, M]`."""

    __module__ = "jax_cutlass"


@dataclass(frozen=True)
class ColumnMajorInterleaved:
    """Stores a `[..., M, N]` result as `[..., N / k, M, k]`: row-major panels of k columns."""

    __module__ = "jax_cutlass"

    k: int

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, numbers.Integral):
            raise TypeError(f"ColumnMajorInterleaved's k is {self.k!r}, but must be an integer.")
        if self.k < 1:
            raise ValueError(f"ColumnMajorInterleaved's k is {self.k}, but must be positive.")
        object.__setattr__(self, "k", int(self.k))


Layout = ColumnMajor | ColumnMajorInterleaved


def stored_shape(shape: tuple[Any, ...], layout: Layout | None, least_rank: int) -> tuple[Any, ...]:
    """Checks `out_layout`. `least_rank` is the smaller of the operands' ranks."""
    if layout is None:
        return shape
    if not isinstance(layout, Layout):
        raise TypeError(
            f"out_layout is {layout!r}, but must be None, ColumnMajor() or "
            "ColumnMajorInterleaved(k)."
        )
    if least_rank < 2:
        raise ValueError("out_layout needs a matrix result, so a and b must each have two axes.")
    *batch, m, n = shape
    if isinstance(layout, ColumnMajor):
        return (*batch, n, m)
    if n % layout.k:
        raise ValueError(f"out_layout is {layout}, but k must divide N, which is {n}.")
    return (*batch, n // layout.k, m, layout.k)


def stored_result(axes: Axes, shape: tuple[Any, ...], layout: Layout) -> Result:
    """What a kernel writes, but for axes of size 1. M and N are above 1."""
    width = 1 if isinstance(layout, ColumnMajor) else layout.k
    if width == shape[-1]:
        return Result(labels_of(axes))
    *batch, m, n = labels_of(axes)
    return Result((*batch, n, m), interleave=0 if width == 1 else width)


def rearrange(matrix: jax.Array, layout: Layout) -> jax.Array:
    """The layouts' definition. It moves nothing where M or N is 1."""
    if isinstance(layout, ColumnMajor):
        return matrix.swapaxes(-1, -2)
    *batch, m, n = matrix.shape
    return matrix.reshape(*batch, m, n // layout.k, layout.k).swapaxes(-2, -3)
