"""How each output of a scalar program is stored."""

from dataclasses import dataclass
from typing import Literal

from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.reducers import Reducer

QuantizedPart = Literal["values", "scales"]
QUANTIZED_PARTS: tuple[QuantizedPart, ...] = ("values", "scales")


@dataclass(frozen=True)
class Result:
    """How one output of a program leaves the kernel."""

    labels: Labels
    # Reduces over the product's labels that `labels` lacks.
    reducer: Reducer | None = None
    # A reduction is stored in float32. If it is cast to 16 bits later, it may use fast functions.
    ends_narrow: bool = False
    # With a width k, the last two labels are N and M, and are stored as [N / k, M, k].
    interleave: int = 0
    # Whether it goes only into a `scan`'s stacked output, in which no operand can lie.
    is_stacked: bool = False
    # One part of a bfloat16 output in float8, with blocks along the last label. Only a program that
    # no transformation will see has these: see `_primitive/float8/program.py`.
    quantized: QuantizedPart | None = None
