"""Compares a function with its fused form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import check_jaxpr

from jax_cutlass import explain, fuse
from tests.oracle import assert_close


def halves(*shapes):
    """Stand-ins for bfloat16 arrays."""
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def ours(function, *arguments):
    """The GEMMs of a function that our kernels run."""
    return [gemm for gemm in explain(function, *arguments) if gemm.kernel != "xla"]


def fused_work(function, *arguments):
    """For each kernel that `fuse` makes, its factors' dtypes and its epilogue's operations."""
    records = ours(fuse(function), *arguments)
    return sorted((gemm.operand_dtypes, sorted(gemm.operations)) for gemm in records)


def check_fused(function, *arguments, kernels=None, tolerance=None):
    """Checks the rewritten jaxpr, its types and its values, and how many kernels it has."""
    plain, fused = (jax.jit(f).trace(*arguments) for f in (function, fuse(function)))
    check_jaxpr(fused.jaxpr.jaxpr)
    assert fused.jaxpr.out_avals == plain.jaxpr.out_avals
    if kernels is not None:
        assert len(ours(fuse(function), *arguments)) == kernels
    actual, expected = (traced.lower().compile()(*arguments) for traced in (fused, plain))
    assert_close(actual, expected, tolerance)
    return actual


def error(actual, exact):
    """The distance between two pytrees, relative to the second's length."""

    def flat(tree):
        return np.concatenate([np.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)])

    return np.linalg.norm(flat(actual) - flat(exact)) / np.linalg.norm(flat(exact))


def with_pullback(function):
    """From a cotangent and the arguments to the result and every argument's gradient."""

    def both(cotangent, *arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(cotangent)

    return both


def gelu_mlp(x, w1, b1, w2, b2):
    return x + (jax.nn.gelu(x @ w1 + b1) @ w2 + b2)


def swiglu_mlp(x, gate, up, down):
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down
