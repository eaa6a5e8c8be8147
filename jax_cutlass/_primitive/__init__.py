"""The JAX primitive, with a file for each of its rules."""

from jax_cutlass._primitive import (
    batching,
    dead_code,
    jvp,
    lowering,
    partial_evaluation,
    remat,
    transpose,
)

__all__ = ["batching", "dead_code", "jvp", "lowering", "partial_evaluation", "remat", "transpose"]
