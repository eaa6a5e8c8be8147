"""The JAX primitive behind every call of our kernels. Importing this registers its rules."""

from jax_cutlass._primitive.chains import rules as chain_rules
from jax_cutlass._primitive.lowering import dispatch
from jax_cutlass._primitive.rules import (
    batching,
    dead_code,
    interpreters,
    jvp,
    partial_evaluation,
    remat,
    transpose,
)

__all__ = [
    "batching",
    "chain_rules",
    "dead_code",
    "dispatch",
    "interpreters",
    "jvp",
    "partial_evaluation",
    "remat",
    "transpose",
]
