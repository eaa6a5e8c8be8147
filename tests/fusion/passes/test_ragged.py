"""fuse on lax's ragged products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import explain, fuse, ragged_dot
from tests.fusion.checks import check_fused, halves, ours
from tests.oracle import arrays, assert_close, in_float64, loss

SIZES = np.int32([9, 0, 12, 7])


def experts(sizes, x, gate, up, down, routing):
    hidden = jax.nn.silu(lax.ragged_dot(x, gate, sizes)) * lax.ragged_dot(x, up, sizes)
    return lax.ragged_dot(hidden, down, sizes) * routing


def gradients(function):
    return jax.grad(lambda sizes, *values: loss(function(sizes, *values)), range(1, 6))


def shapes(tokens, width, hidden, groups):
    up = (groups, width, hidden)
    return (tokens, width), up, up, (groups, hidden, width), (tokens, 1)


def test_a_layer_of_experts_becomes_two_kernels():
    sizes = jax.ShapeDtypeStruct((8,), np.int32)
    first, second = explain(fuse(experts), sizes, *halves(*shapes(16384, 2048, 4096, 8)))
    assert (first.kernel, first.groups, len(first.operand_dtypes)) == ("hopper", 8, 3)
    assert (second.kernel, second.operations) == ("hopper", ("mul",))


@pytest.mark.parametrize("step", [fuse(gradients(experts)), gradients(fuse(experts))])
def test_every_product_of_a_training_step_is_ours(step):
    sizes = jax.ShapeDtypeStruct((8,), np.int32)
    report = explain(step, sizes, *halves(*shapes(16384, 2048, 4096, 8)))
    assert {(gemm.kernel, gemm.groups) for gemm in report} == {("hopper", 8)}


@pytest.mark.parametrize("step", [fuse(gradients(experts)), gradients(fuse(experts))])
def test_gradients_on_kernels(kernels, always, step):
    values = arrays(*shapes(32, 8, 16, 4))
    with jax.default_matmul_precision("highest"):
        assert len(ours(step, SIZES, *values)) >= 8
        assert_close(jax.jit(step)(SIZES, *values), in_float64(gradients(experts), SIZES, *values))


@pytest.mark.parametrize(
    ("numbers", "a", "b", "sizes"),
    [
        (((([2], [3]), ([0], [1])), [1], [0]), (2, 32, 8), (4, 2, 12, 8), (2, 4)),
        (((([2], [1]), ([], [])), [1], [2]), (2, 32, 8), (12, 8, 4), (2, 4)),
        (((([2], [1]), ([], [])), [0], [0]), (32, 2, 8), (4, 8, 12), (4,)),
        (((([2], [1]), ([0], [0])), [2], []), (2, 8, 32), (2, 32, 12), (2, 4)),
    ],
)
def test_general_dimension_numbers(kernels, always, numbers, a, b, sizes):
    def function(a, b, sizes):
        dimensions = lax.RaggedDotDimensionNumbers(*numbers)
        return jnp.tanh(lax.ragged_dot_general(a, b, sizes, dimensions, "highest"))

    group_sizes = np.stack([SIZES, SIZES[::-1]]) if len(sizes) == 2 else SIZES
    check_fused(function, *arrays(a, b), group_sizes, kernels=1)


def test_extends_our_own_ragged_call(always):
    def function(x, w, bias):
        return jax.nn.gelu(ragged_dot(x, w, SIZES, bias=bias))

    values = arrays((32, 8), (4, 8, 12), (4, 12))
    check_fused(function, *values, kernels=1)
    assert "tanh" in explain(fuse(function), *values)[0].operations


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("sizes", [[0, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1]])
def test_one_token_that_goes_to_one_expert(always, sizes):
    sizes, values = np.int32(sizes), arrays(*shapes(1, 16, 24, 4))
    with jax.default_matmul_precision("highest"):
        assert len(ours(fuse(experts), sizes, *values)) == 3
        assert_close(jax.jit(fuse(experts))(sizes, *values), in_float64(experts, sizes, *values))
        expected = in_float64(gradients(experts), sizes, *values)
        for step in (fuse(gradients(experts)), gradients(fuse(experts))):
            assert_close(jax.jit(step)(sizes, *values), expected)


def test_says_why_it_leaves_one():
    x, w = arrays((32, 8), (1, 8, 12))
    (gemm,) = explain(fuse(lax.ragged_dot), x, w, SIZES[:1])
    assert gemm.reason == "it has one row or one group"
