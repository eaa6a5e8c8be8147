"""Gradients stay accurate when keys and values have means, in both orders with `grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.chains.checks import normal, with_offsets
from tests.fusion.chains.checks import check, only_chains, with_gradients

pytestmark = pytest.mark.usefixtures("chaining")

ORDERS = pytest.mark.parametrize(
    "fused",
    [lambda f: only_chains(with_gradients(f)), lambda f: with_gradients(only_chains(f))],
    ids=["fuse outside", "fuse inside"],
)


def attention(q, k, v, *slopes, scale=0.2):
    z = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) * scale
    z += sum(slope * jnp.arange(k.shape[-2]) for slope in slopes)
    return jax.nn.softmax(z).astype(v.dtype) @ v


def check_gradients(fused, function, *arrays, **options):
    check(fused(function), with_gradients(function), *arrays, **options)


@ORDERS
@pytest.mark.parametrize(("keys", "values", "scale"), [(1, 1, 0.2), (4, 4, 0.2), (4, 4, 0.8)])
def test_offsets_in_the_kernels(chains, fused, keys, values, scale):
    function = functools.partial(attention, scale=scale)
    check_gradients(fused, function, *with_offsets(keys, values), kernels=3, on_kernels=True)


@ORDERS
def test_float32_scores_keep_their_accuracy_beside_a_large_bias_of_the_keys(chains, fused):
    function = functools.partial(attention, scale=0.1)
    check_gradients(fused, function, *with_offsets(30, 0), kernels=3, on_kernels=True)


@ORDERS
def test_offsets_where_xla_runs_the_chain(fused):
    check_gradients(fused, functools.partial(attention, scale=0.8), *with_offsets(4, 4), kernels=3)


@ORDERS
def test_offsets_under_a_checkpoint(fused):
    check_gradients(fused, jax.checkpoint(attention), *with_offsets(2, 2))


@ORDERS
def test_a_slope_of_absolute_positions(chains, fused):
    slopes = np.float32([[[0.1]], [[0.02]]])
    check_gradients(fused, attention, *with_offsets(2, 2), slopes, on_kernels=True)


@ORDERS
def test_float32_attention_whose_result_is_cast_to_bfloat16(fused):
    def function(q, k, v):
        return attention(q, k, v).astype(jnp.bfloat16)

    check(fused(function), with_gradients(function), *with_offsets(1, 8, "float32"), kernels=3)


@ORDERS
def test_a_saturated_softmax_has_no_gradient_under_a_checkpoint(fused):
    function = jax.checkpoint(lambda q, k, v: jnp.tanh(jax.nn.softmax(q @ k.mT) @ v))
    x, v = normal(*[(2, 32, 16)] * 2)
    x = 4 * jnp.sign(x)
    _, (of_queries, *_) = jax.jit(fused(function))(x, x, v)
    assert abs(of_queries).max() < 1e-4


@pytest.mark.parametrize(
    "fused",
    [*ORDERS.args[1], lambda f: with_gradients(jax.jit(only_chains(f)))],
    ids=["fuse outside", "fuse inside", "fuse inside a jit"],
)
def test_weights_that_wait_for_their_rows_statistics(fused):
    def function(q, k, v):
        z = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32)
        return jnp.nan_to_num(jax.nn.softmax(z / 6)).astype(v.dtype) @ v

    check_gradients(fused, function, *with_offsets(1, 1))
