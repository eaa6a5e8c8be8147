"""fuse may skip roundings to 16 bits, but nothing that a program means may depend on that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import fuse
from jax_cutlass._calls.tracing import trace
from jax_cutlass._report.products import problems_in
from tests.fusion.checks import check_fused, error, gelu_mlp, ours, swiglu_mlp, with_pullback
from tests.oracle import arrays, assert_close, in_float64

# Their products are exact in float32, and most are not in bfloat16.
A, B = (
    jnp.asarray(np.random.default_rng(seed).integers(-15, 16, shape), jnp.bfloat16)
    for seed, shape in enumerate([(32, 64), (64, 32)])
)
EXACT = np.asarray(A, np.float32) @ np.asarray(B, np.float32)
ROUNDED = EXACT.astype(jnp.bfloat16)


def run(function, *arguments):
    assert ours(fuse(function), *arguments)
    return jax.jit(fuse(function))(*map(np.asarray, arguments))


def test_the_products_own_rounding_is_skipped(always):
    assert np.any(ROUNDED != EXACT)
    np.testing.assert_array_equal(run(lambda a, b: (a @ b).astype(jnp.float32), A, B), EXACT)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda z: (z / 8).astype(jnp.float8_e5m2),
        lambda z: z.astype(jnp.int16),
        lambda z: jnp.floor(z / 4),
        lambda z: lax.reduce_precision(z, 8, 3),
        lambda z: lax.reduce_precision(z, 8, 7),
        lambda z: lax.bitcast_convert_type(z, jnp.uint16),
        lambda z: z == 512,
        lambda z: (z.astype(jnp.float32) * 2).astype(jnp.bfloat16),
    ],
)
def test_quantization_keeps_its_meaning(quantize, always):
    actual = run(lambda a, b: quantize(a @ b).astype(jnp.float32), A, B)
    np.testing.assert_array_equal(actual, np.asarray(quantize(jnp.asarray(ROUNDED)), np.float32))


def test_a_product_that_is_asked_for_in_float8_is_rounded_to_it(always):
    a, b = (x.astype(jnp.float8_e5m2) for x in (A, B))
    actual = run(lambda a, b: lax.dot(a, b).astype(jnp.float32) + 1, a, b)
    exact = np.asarray(a, np.float32) @ np.asarray(b, np.float32)
    np.testing.assert_array_equal(actual, exact.astype(jnp.float8_e5m2).astype(np.float32) + 1)


def test_an_int8_product_wraps_around(always):
    a, b = (x.astype(jnp.int8) for x in (A, B))
    actual = run(lambda a, b: (a @ b).astype(jnp.int32) * 3, a, b)
    np.testing.assert_array_equal(actual, EXACT.astype(np.int32).astype(np.int8) * np.int32(3))


def test_quantized_weights_are_read_as_they_are(always, cost_model):
    cost_model.price(lost=lambda candidate: candidate.inputs[1].dtype.itemsize / 4)

    def function(a, w):
        return (a @ w.astype(jnp.bfloat16)).astype(jnp.float32)

    w = B.astype(jnp.int8)
    assert ours(fuse(function), A, w)[0].operand_dtypes == ("bfloat16", "int8")
    np.testing.assert_array_equal(run(function, A, w), EXACT)


def test_what_follows_a_stored_value_sees_it_rounded(always):
    def function(a, b):
        z = a @ b
        return z, z.astype(jnp.float32).sum(-1), z.astype(jnp.float32) + 1

    z, sums, more = run(function, A, B)
    np.testing.assert_array_equal(sums, np.asarray(z, np.float32).sum(-1))
    np.testing.assert_array_equal(more, np.asarray(z, np.float32) + 1)


def test_softmax_of_huge_logits_is_finite(always):
    def function(a, b):
        return jax.nn.softmax(((a @ b) * 1001 + 7).astype(jnp.float32) * 3)

    np.testing.assert_allclose(run(function, A, B).sum(-1), 1, rtol=1e-6)


@pytest.mark.parametrize("order", ["fuse(grad)", "grad(fuse)"])
def test_the_gradient_of_a_maximum_finds_its_element(order, always):
    def function(shift, a, b):
        largest = ((a @ b) * 1.3 + shift).max(-1, keepdims=True)
        return ((a @ b.at[0].add(1)) * 0 + largest).astype(jnp.float32).mean(-1).sum()

    gradient = fuse(jax.grad(function)) if order == "fuse(grad)" else jax.grad(fuse(function))
    found = jax.jit(gradient)(jnp.full((32, 32), 0.7, jnp.bfloat16), A, B)
    np.testing.assert_allclose(np.asarray(found, np.float32).sum(-1), 1, atol=2**-7)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_each_dot_keeps_its_precision(precision, always):
    def function(a, b):
        return jnp.tanh(jnp.matmul(a, b, precision=precision)), jnp.sin(b @ a)

    with jax.default_matmul_precision("highest"):
        jaxpr = trace(fuse(function), arrays((8, 16), (16, 8)), {}).jaxpr
    assert [shard.spec.allows_tf32 for shard in problems_in(jaxpr)] == [
        precision == "default",
        False,
    ]


def test_mixed_dtypes(always):
    a, b = arrays((8, 16), (16, 8))
    check_fused(lambda a, b: jnp.tanh(a @ b), a.astype(jnp.bfloat16), b, kernels=1)


@pytest.mark.parametrize("order", ["fuse(grad)", "grad(fuse)", "both"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(gelu_mlp, [(32, 64), (64,), (64, 32), (32,)]), (swiglu_mlp, [(32, 64), (32, 64), (64, 32)])],
    ids=["gelu", "swiglu"],
)
def test_gradients_are_as_close_to_exact_as_xlas(function, shapes, order):
    cotangent, x, *weights = arrays((64, 32), (64, 32), *shapes, dtype=jnp.bfloat16)
    arguments = (cotangent, x, *(w / 2 for w in weights))
    step = with_pullback(function if order == "fuse(grad)" else fuse(function))
    actual = jax.jit(step if order == "grad(fuse)" else fuse(step))(*arguments)
    exact = in_float64(with_pullback(function), *arguments)
    assert error(actual, exact) <= error(jax.jit(with_pullback(function))(*arguments), exact)
    assert_close(actual, exact)
