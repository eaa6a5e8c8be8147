"""Checks programs whose kernels work on pieces of arrays, on small integers and so exactly."""

import jax
import numpy as np
from jax.extend.core import check_jaxpr

from jax_cutlass import explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.kernels.harness import assert_matches, integers, recording

_COPIES = {"concatenate", "pad", "slice", "split", "stack", "unstack"}


def fused(function):
    return fuse(function, take=lambda gemm: True)


def data(*shapes, dtype="bfloat16"):
    """Sparse, so that bfloat16 holds every sum."""
    return [
        integers(shape, dtype, seed, 1) * (integers(shape, "int8", 50 + seed, 4) == 0).astype(dtype)
        for seed, shape in enumerate(shapes)
    ]


def copied(function, *arguments):
    """The sizes of the arrays that are cut out or put together outside our kernels."""
    equations = equations_in(jax.make_jaxpr(function)(*arguments))
    return [v.aval.size for e in equations if e.primitive.name in _COPIES for v in e.outvars]


def sizes(function, *arguments):
    return sorted((gemm.m, gemm.n, gemm.k) for gemm in explain(function, *arguments))


def check_exactly(function, *arguments, around=lambda f: f):
    """Against XLA in float32. It returns the launches."""
    traced = jax.jit(around(fused(function))).trace(*arguments)
    check_jaxpr(traced.jaxpr.jaxpr)
    assert traced.jaxpr.out_avals == jax.make_jaxpr(around(function))(*arguments).out_avals
    with recording() as launches:
        actual = jax.device_get(traced.lower().compile()(*arguments))
    wide = [x if x.dtype.kind in "iu" else x.astype(np.float32) for x in arguments]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(around(function))(*wide))
    assert any(np.any(leaf) for leaf in jax.tree.leaves(expected))
    assert_matches(actual, expected)
    return launches
