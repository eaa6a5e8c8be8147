"""Padded copies of odd-sized factors, and the peak memory of the program around them."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from jax_cutlass import explain, fuse
from jax_cutlass._fusion.pricing import choice
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import halves, ours

X, W = halves((8192, 768), (768, 30001))


def gradient(loss):
    return jax.grad(lambda x, w: loss(x @ w).astype(jnp.float32).sum(), (0, 1))


LOG_PARTITION = gradient(lambda z: jax.nn.logsumexp(z, -1))


@jax.custom_jvp
def opaque_softmax(z):
    """From JAX 0.12 on, the derivative of `logsumexp` calls such a function."""
    return jax.nn.softmax(z)


@opaque_softmax.defjvp
def _(primals, tangents):
    return jax.jvp(jax.nn.softmax, primals, tangents)


def through_an_opaque_softmax(dtype):
    def step(x, w):
        z, pull_back = jax.vjp(jnp.matmul, x, w)
        return pull_back(opaque_softmax(z.astype(dtype)).astype(z.dtype))

    return step


STEPS = {
    "logsumexp": LOG_PARTITION,
    "tanh": gradient(lambda z: jnp.tanh(z) ** 2),
    "wide call": through_an_opaque_softmax(jnp.float32),
    "narrow call": through_an_opaque_softmax(jnp.bfloat16),
}


@needs_xla_for_gpus
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_largest_array_is_not_doubled(step):
    plain, fused = (compile_for_h100(f, X, W).temporary_bytes for f in (step, fuse(step)))
    assert fused <= 1.02 * plain


def test_the_reason_names_memory_and_take_overrides_it():
    assert {gemm.reason for gemm in explain(fuse(LOG_PARTITION), X, W)} == {choice.MORE_MEMORY}
    assert len(ours(fuse(LOG_PARTITION, take=lambda _: True), X, W)) == 3


def test_a_cross_entropy_keeps_its_kernels():
    def loss(z):
        labels = jnp.arange(len(z))
        return optax.softmax_cross_entropy_with_integer_labels(z.astype(jnp.float32), labels)

    assert [gemm.kernel for gemm in explain(fuse(gradient(loss)), X, W)] == ["hopper"] * 3


def test_a_small_array_between_large_ones_is_padded():
    def layers(x, first, second):
        return jnp.tanh(x @ first) @ second, lax.create_token()

    assert len(ours(fuse(layers), *halves((10007, 3001), (3001, 1001), (1001, 3001)))) == 2
