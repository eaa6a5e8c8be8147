"""Any elementwise function, scale or statistic may stand between the two products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.chains.checks import attention, causal, check, normal, with_gradients, with_tangent

pytestmark = pytest.mark.usefixtures("chains")

M, N = 70, 150
QKV = normal((2, 2, M, 16), (2, 2, N, 16), (2, 2, N, 8))


def by_hand(z):
    exponentials = jnp.exp(z - z.max(-1, keepdims=True))
    return exponentials * (1 / exponentials.sum(-1, keepdims=True))


def with_sink(z):
    shift = jax.lax.stop_gradient(jnp.maximum(z.max(-1, keepdims=True), 1.5))
    exponentials = jnp.exp(z - shift)
    return exponentials / (exponentials.sum(-1, keepdims=True) + jnp.exp(1.5 - shift))


def standardised(z):
    centred = z - z.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True))


def linear(z):
    weights = jax.nn.elu(z) + 1
    return weights / weights.sum(-1, keepdims=True)


# Each with the kernels of its forward pass.
WEIGHINGS = {
    "softmax": (jax.nn.softmax, 1),
    "in 16 bits": (lambda z: jax.nn.softmax(z.astype(jnp.bfloat16)), 1),
    "by hand": (by_hand, 1),
    "where": (lambda z: jax.nn.softmax(z, where=causal(z) & (jnp.arange(M) % 9 > 0)[:, None]), 1),
    "less logsumexp": (lambda z: jnp.exp(z - jax.nn.logsumexp(z, -1, keepdims=True)), 1),
    "sink": (with_sink, 1),
    "not normalised": (lambda z: jnp.exp(z - z.max(-1, keepdims=True)), 1),
    "scaled afterwards": (lambda z: -jax.nn.softmax(z) * jnp.cos(z) / 3, 1),
    "sigmoid": (jax.nn.sigmoid, 1),
    "nothing": (lambda z: z, 1),
    "infinite beyond the edge": (lambda z: 1 / (z * z + jnp.ones(N) * jnp.arange(1, N + 1) / N), 1),
    "linear": (linear, 2),
    "softmax squared": (lambda z: jax.nn.softmax(z) ** 2, 2),
    "above the least": (lambda z: z - z.min(-1, keepdims=True), 2),
    "standardised": (standardised, 3),
}


@pytest.mark.parametrize("name", WEIGHINGS)
def test_weights(name):
    weigh, kernels = WEIGHINGS[name]
    check(attention(weigh=weigh), *QKV, kernels=kernels)


@pytest.mark.sweep
@pytest.mark.parametrize("name", WEIGHINGS)
@pytest.mark.parametrize("derivative", [with_gradients, with_tangent])
def test_derivatives_of_weights(name, derivative):
    check(derivative(attention(weigh=WEIGHINGS[name][0])), *QKV)


def alibi(z, slopes):
    return z - slopes[:, None, None] ** 2 * abs(jnp.arange(M)[:, None] - jnp.arange(N)) / 64


OPERANDS = {
    "temperature": (lambda z, t: z * t, ()),
    "negative temperature": (lambda z, t: z * -abs(t), ()),
    "divisor": (lambda z, t: z / (1 + t * t), (2, 1, 1)),
    "slopes": (alibi, (2,)),
    "by row": (lambda z, x: z * x, (M, 1)),
    "by key": (lambda z, x: z + x, (2, 1, 1, N)),
    "shared bias": (lambda z, x: z + x, (2, M, N)),
    "whole bias": (lambda z, x: z + x, (2, 2, M, N)),
    "transposed bias": (lambda z, x: z + x.T, (N, M)),
    "capped": (lambda z, x: 2 * jnp.tanh((z + x) / 2), (N,)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("derivative", [with_gradients, with_tangent])
def test_every_operand_has_its_derivative(name, derivative):
    score, shape = OPERANDS[name]
    check(derivative(attention(score)), *QKV, *normal(shape, dtype="float32", seed=3))


@pytest.mark.parametrize("derivative", [with_gradients, with_tangent])
def test_statistics_share_the_kernel_and_the_epilogue_goes_on(derivative):
    def function(gemm, q, k, v):
        def epilogue(z):
            z = z.astype(jnp.promote_types(z.dtype, jnp.float32)) / 4
            weights = jax.nn.softmax(z)
            out = jnp.einsum("bhqk,bhkd->bqhd", weights.astype(v.dtype), v)
            return jnp.tanh(out), jax.nn.logsumexp(z, -1), (weights * z).sum(-1), z.max()

        return gemm(q, k, transpose_b=True, epilogue=epilogue)

    check(function, *QKV, kernels=1)
    check(derivative(function), *QKV)


def test_what_a_chain_cannot_reduce_or_store_gets_an_ordinary_kernel():
    def function(gemm, q, k, v):
        def epilogue(z):
            weights = jax.nn.softmax(z)
            return weights @ v, weights, z.argmax(-1), z.sum(-2), (z > 0).sum(-1)

        return gemm(q, k, transpose_b=True, epilogue=epilogue)

    q, k, v = QKV
    check(function, np.round(q), np.round(k), v, kernels=1)


@pytest.mark.parametrize(
    "second",
    [
        lambda p, v: p @ v[0, 0, :, 0],
        lambda p, v: jnp.einsum("bhkd,bhqk->bdhq", v, p),
        lambda p, v: jnp.einsum("bhqk,bhkd->bqd", p, v),
        lambda p, v: jnp.einsum("bhqk,xykd->bhqxyd", p, v),
        lambda p, v: (p @ v, p @ (v * v)[..., :3]),
        lambda p, v: jnp.matmul(p.astype(v.dtype), v, preferred_element_type=jnp.float32),
        lambda p, v: v.mT @ p.mT,
    ],
    ids=["vector", "swapped", "over heads", "free axes", "two", "float32", "transposed"],
)
def test_spellings_of_the_second_product(second):
    def function(gemm, q, k, v):
        return gemm(q, k, transpose_b=True, epilogue=lambda z: second(jax.nn.softmax(z / 4), v))

    check(function, *QKV, kernels=1)
    check(with_gradients(function), *QKV)


def test_the_other_terms_and_a_vector_of_queries():
    def function(gemm, q, k, v, bias):
        return gemm(q, k, alpha=0.25, bias=bias, activation="relu", epilogue=lambda z: z @ v)

    check(with_gradients(function), *normal((16,), (16, N), (N, 8), (N,)))


def test_second_derivatives():
    function = with_gradients(attention(lambda z: jnp.where(causal(z), z, -jnp.inf)))
    arrays = normal((40, 8), (40, 8), (40, 8), dtype="float16")
    check(with_tangent(function), *arrays)
    check(with_gradients(function), *arrays)
