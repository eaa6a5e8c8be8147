"""Holds a function under `fuse` to twice the error of plain JAX, against float64."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import check_jaxpr

from jax_cutlass import explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.chains import checks
from tests.kernels.harness import run
from tests.oracle import in_float64


def only_chains(function):
    return fuse(function, take=lambda gemm: None if gemm.kernel == "chain" else False)


def _transformed(transform, function):
    return functools.partial(transform(lambda _, *arguments: function(*arguments)), None)


with_gradients = functools.partial(_transformed, checks.with_gradients)
with_tangent = functools.partial(_transformed, checks.with_tangent)


def count_kernels(function, *arguments):
    return len({gemm.chain for gemm in explain(function, *arguments)} - {None})


def reasons(function, *arguments):
    return {gemm.chain_reason for gemm in explain(function, *arguments)} - {None}


def largest_value(function, *arguments):
    """The number of elements of the largest array that a traced function makes."""
    made = (eqn.outvars for eqn in equations_in(jax.make_jaxpr(function)(*arguments)))
    return max(getattr(var.aval, "size", 0) for results in made for var in results)


def check(fused, plain, *arguments, kernels=None, on_kernels=False, exact=None):
    """`kernels` is how many chain kernels `fused` has. Returns its results."""
    traced, original = (jax.jit(f).trace(*arguments) for f in (fused, plain))
    check_jaxpr(traced.jaxpr.jaxpr)
    assert traced.jaxpr.out_avals == original.jaxpr.out_avals
    if kernels is not None:
        assert count_kernels(fused, *arguments) == kernels, explain(fused, *arguments)
    actual = run(fused, *arguments) if on_kernels else traced.lower().compile()(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.device_get(jax.jit(plain)(*arguments))
    exact = in_float64(plain, *arguments) if exact is None else exact
    dtype = next(x.dtype for x in arguments if jnp.issubdtype(x.dtype, jnp.floating))
    checks.assert_as_accurate(jax.device_get(actual), theirs, exact, checks.ROUNDING[dtype.name])
    return actual


def check_training(function, *arguments, kernels=3, **options):
    """Checks the result and every gradient, with `fuse` outside `grad` and inside it.

    `kernels` may be a pair, with a count for each order.
    """
    plain = with_gradients(function)
    options = {"exact": in_float64(plain, *arguments)} | options
    outside, inside = kernels if isinstance(kernels, tuple) else (kernels, kernels)
    check(only_chains(plain), plain, *arguments, kernels=outside, **options)
    check(with_gradients(only_chains(function)), plain, *arguments, kernels=inside, **options)
