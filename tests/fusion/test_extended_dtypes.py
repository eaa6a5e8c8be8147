"""PRNG keys and dtypes with rules of their own pass through `fuse`, wherever they stand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import explain, fuse
from tests.oracle import arrays, assert_close

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.every_jax]

X, STACK = arrays((16, 32), (3, 32, 32))


def with_flax_state(x, w, index):
    """The cotangents of this state are combined by their maximum."""
    fp8_ops = pytest.importorskip("flax.linen.fp8_ops")
    scale, history = (
        lax.convert_element_type(own, fp8_ops.fp32_max_grad) for own in (w[0, :1] ** 0, w[1] ** 2)
    )
    return jnp.tanh(fp8_ops.in_qdq(jnp.float32, jnp.float8_e4m3fn, x, scale, history) @ w)


def with_a_tangent_dtype(x, w, index):
    """The result of a product is cast to the extended dtype, moved, and cast back."""
    dtype = jax.experimental.primal_tangent_dtype(jnp.float32, jnp.bfloat16)
    z = lax.convert_element_type(x @ w, dtype)
    z = lax.transpose(lax.reshape(z, (4, 4, 32)), (1, 0, 2))
    return jnp.tanh(lax.convert_element_type(z, jnp.float32).reshape(x.shape) @ w)


def with_a_cast_of_a_product(x, w, index):
    fp8_ops = pytest.importorskip("flax.linen.fp8_ops")
    z = x @ w
    state = lax.convert_element_type(lax.stop_gradient(z), fp8_ops.fp32_max_grad)
    return jnp.tanh((z + lax.convert_element_type(state, jnp.float32)) @ w)


def with_keys(x, w, index):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(0), index), 4)
    keys = jnp.concatenate([keys[2:], keys[:2]]).reshape(2, 2).T
    key = jnp.where(index > 0, keys[0, 1], keys[1, 0])

    def dropout(x, key):
        return jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.5, x.shape)

    return jax.checkpoint(dropout)(x, key)


LAYERS = [with_flax_state, with_a_tangent_dtype, with_a_cast_of_a_product, with_keys]


def scanned(layer):
    def loss(x, stack):
        return lax.scan(lambda x, own: (layer(x, *own), None), x, (stack, jnp.arange(3)))[0].sum()

    return loss


def unrolled(layer):
    return lambda x, stack: layer(layer(x, stack[0], 0), stack[1], 1).sum()


@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("layer", LAYERS)
def test_gradients(layer, model):
    step = jax.value_and_grad(model(layer), (0, 1))
    assert any(gemm.kernel != "xla" for gemm in explain(fuse(step), X, STACK))
    expected = jax.jit(step)(X, STACK)
    assert_close(jax.jit(fuse(step))(X, STACK), expected)
    assert_close(jax.jit(jax.value_and_grad(fuse(model(layer)), (0, 1)))(X, STACK), expected)


@pytest.mark.parametrize("layer", LAYERS)
def test_float8_at_a_real_size(layer):
    def large(x, w, index):
        return jnp.tile(layer(x[:16, :32], w[:32, :32], index), (512, 128)) * (x @ w)

    shapes = (jax.ShapeDtypeStruct(own, jnp.float32) for own in [(8192, 4096), (3, 4096, 4096)])
    report = explain(fuse(jax.grad(scanned(large), (0, 1)), float8=True), *shapes)
    assert sum("float8_e4m3fn" in gemm.operand_dtypes for gemm in report if gemm.k > 32) == 3


def test_state_that_a_scan_closes_over_keeps_its_way_of_adding():
    fp8_ops = pytest.importorskip("flax.linen.fp8_ops")

    def loss(*state):
        scale, history = (lax.convert_element_type(x, fp8_ops.fp32_max_grad) for x in state)

        def layer(x, w, index):
            return jnp.tanh(fp8_ops.in_qdq(x.dtype, jnp.float8_e4m3fn, x, scale, history) @ w)

        return scanned(layer)(X, STACK)

    step, state = jax.grad(loss, (0, 1)), (jnp.ones(1), jnp.ones(8))
    assert_close(jax.jit(fuse(step))(*state), jax.jit(step)(*state))


def test_keys_are_arguments_and_results_outside_jit():
    def function(key, x):
        return jnp.tanh(x @ STACK[0]), key, key.reshape(1), key.reshape(1)

    key = jax.random.key(1)
    assert all((own == key).all() for own in fuse(function)(key, X)[1:])
