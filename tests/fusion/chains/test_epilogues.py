"""Elementwise work after a second product runs in the chain's kernel, and means the same."""

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import explain
from tests.chains.checks import normal
from tests.fusion.chains.checks import check, only_chains, with_gradients, with_tangent

pytestmark = pytest.mark.usefixtures("chaining")

ARRAYS = normal((2, 150, 24), (2, 70, 24), (2, 70, 24), (24,), (2, 150, 1))
ENDINGS = {
    "residual": lambda y, x, column, row: x + y,
    "layer scale": lambda y, x, column, row: x + column * (y + column[::-1]),
    "gate": lambda y, x, column, row: jax.nn.silu(y) * row + column[0],
    "wider": lambda y, x, column, row: jax.nn.relu(y.astype("float32") - x),
}


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 4) @ v


def ending_in(name):
    return lambda q, k, v, *others: ENDINGS[name](attention(q, k, v), q, *others)


def epilogues(function, *arguments):
    """The operations after each second product that has any."""
    gemms = [gemm for gemm in explain(function, *arguments) if gemm.kernel == "chain"]
    return [
        gemm.operations for gemm in gemms if gemm.operations and "softmax" not in gemm.operations
    ]


@pytest.mark.parametrize("name", ENDINGS)
def test_the_kernel_runs_it(chains, name):
    function = ending_in(name)
    assert len(epilogues(only_chains(function), *ARRAYS)) == 1
    check(only_chains(function), function, *ARRAYS, kernels=1, on_kernels=True)


def test_it_follows_the_merging_of_split_keys(chains):
    def function(q, k, v):
        return q * attention(q, k, v) + 1

    arrays = normal((40, 8), (4000, 8), (4000, 8))
    _, second = explain(only_chains(function), *arrays)
    assert second.operations == ("mul", "add")
    assert second.config.split_k > 1
    check(only_chains(function), function, *arrays, on_kernels=True)


@pytest.mark.every_jax
@pytest.mark.parametrize("transform", [with_gradients, with_tangent, jax.vmap, jax.checkpoint])
def test_a_later_transformation_gets_the_plain_operations(transform):
    function = ending_in("wider")
    arrays = [x[None].repeat(2, 0) for x in ARRAYS] if transform is jax.vmap else ARRAYS
    fused = jax.jit(only_chains(function))
    assert epilogues(fused, *ARRAYS)
    check(transform(fused), transform(function), *arrays)


@pytest.mark.parametrize(
    "ending",
    [
        lambda y, x: (y, x + y),
        lambda y, x: (x + y).sum(-1),
        lambda y, x: y / y.max(-1, keepdims=True),
        lambda y, x: (x + y, x * y),
        lambda y, x: y + jnp.sin(x),
        lambda y, x: y > x,
    ],
    ids=["also stored", "reduced", "own maximum", "two results", "computed operand", "boolean"],
)
def test_work_that_needs_a_pass_anyway_stays_with_xla(ending):
    function = only_chains(lambda q, k, v: ending(attention(q, k, v), q))
    assert epilogues(function, *ARRAYS[:3]) == []


def test_two_chains_that_read_each_others_results(chains):
    def function(q, k, v):
        first, second = attention(q, k, v), attention(2 * q, v, k)
        return first * second + q

    assert len(epilogues(only_chains(function), *ARRAYS[:3])) == 1
    check(only_chains(function), function, *ARRAYS[:3], kernels=2, on_kernels=True)
