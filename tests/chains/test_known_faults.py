"""Kinds of faults that other libraries' attention has had. Heads have the width 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.kernels.harness import run

pytestmark = pytest.mark.usefixtures("chains")

# As `jax.nn.dot_product_attention` masks.
MASKED = -0.7 * np.finfo(np.float32).max


def column(values, dtype="bfloat16"):
    return jnp.asarray(values, dtype)[..., None]


def attend(keys, values, weigh, queries=(1,), **options):
    """With a query of 1, the keys are the scores."""
    return cutlass_gemm(
        column(queries, keys.dtype),
        keys,
        transpose_b=True,
        epilogue=lambda z: weigh(z).astype(values.dtype) @ values,
        **options,
    )


def masked_softmax(mask):
    return lambda z: jax.nn.softmax(jnp.where(jnp.asarray(mask), z, MASKED))


def assert_close(actual, expected):
    np.testing.assert_allclose(np.float32(actual).squeeze(), expected, rtol=2**-8, atol=1e-6)


def test_the_mask_is_below_every_real_score():
    weigh = masked_softmax([True, True, False])
    assert_close(
        run(lambda k, v: attend(k, v, weigh), column([-60000, -60000, 0]), column([1, 3, 101])), 2
    )


@pytest.mark.parametrize("repeats", [1, 64])
def test_a_row_with_no_key_is_the_mean(repeats):
    weigh, config = masked_softmax([False] * 3 * repeats), GemmConfig(tile_n=16)
    keys, values = column([-60000, -60000, 0] * repeats), column(np.repeat([1, 3, 101], repeats))
    assert_close(run(lambda k, v: attend(k, v, weigh, config=config), keys, values), 35)


def test_a_causal_mask_starts_at_the_top_left():
    def function(k, v):
        return attend(k, v, masked_softmax(jnp.tri(2, 5, dtype=bool)), queries=(1, 1))

    assert_close(run(function, column([0] * 5), column([1, 2, 3, 4, 5])), [1, 1.5])


def test_a_float32_bias_gets_a_float32_gradient():
    def loss(bias, k, v):
        return attend(k, v, lambda z: jax.nn.softmax(z + bias)).sum().astype("float32")

    keys, values = column([[[0, 0]]] * 2), column([[[0, 4]], [[0, 8]]])
    gradient = run(jax.grad(loss), jnp.zeros((1, 1, 1, 2), "float32"), keys, values)
    assert (gradient.dtype, gradient.shape) == (np.float32, (1, 1, 1, 2))
    assert_close(gradient, [-3, 3])


def test_shared_heads_sum_their_gradients():
    def dv(k, v):
        queries = np.ones((2, 3, 65))
        result, pull_back = jax.vjp(lambda v: attend(k, v, jax.nn.softmax, queries), v)
        cotangent = jnp.arange(1, 7, dtype=v.dtype).reshape(2, 3, 1, 1)
        return pull_back(jnp.broadcast_to(cotangent, result.shape))[0]

    zeros = column(np.zeros((2, 1, 65)))
    assert_close(run(dv, zeros, zeros), np.repeat([[6], [15]], 65, 1))


def test_a_cap_comes_before_the_mask():
    def function(k, v):
        return attend(k, v, lambda z: masked_softmax([True, True, False])(jnp.tanh(z))).sum()

    arrays = column([1, 0, 5], "float16"), column([4, 0, 100], "float16")
    result, gradient = run(jax.value_and_grad(function), *arrays)
    assert_close(result, 2.72680)
    assert_close(gradient, [0.36451, -0.86794, 0])


def test_dropout_comes_after_the_softmax():
    def function(k, v):
        kept = jnp.array([True, False])
        return attend(k, v, lambda z: jnp.where(kept, jax.nn.softmax(z) / 0.5, 0)).sum()

    result, (scores, dv) = run(jax.value_and_grad(function, (0, 1)), column([0, 0]), column([2, 4]))
    assert_close(result, 2)
    assert_close(scores, [1, -1])
    assert_close(dv, [1, 0])
