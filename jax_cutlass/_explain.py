"""`explain`: which kernel runs each matrix product of a function."""

from collections.abc import Callable
from typing import Any

from jax_cutlass._calls.tracing import trace
from jax_cutlass._report.table import Report, report_on


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports each GEMM's shape, dtypes, kernel, tile and fused operations, or why XLA runs it.

    It only traces `f`, so it needs no GPU, and a `jax.ShapeDtypeStruct` can stand for an array.

        print(explain(fuse(jax.grad(loss)), parameters, batch))

    Returns:
        A sequence with one record for each GEMM, which prints as a table.
    """
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}, but must be a function. Write explain(f, x).")
    return report_on(trace(f, args, kwargs).jaxpr)
