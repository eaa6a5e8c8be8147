"""Wherever plain JAX gives a number for a random loss or its gradient, `fuse` gives the same."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import explain, fuse
from tests.statistics.random_losses import ENTROPIES, draw

METHODS = ["recomputation", "stored exponentials", "stored product"]


def step(function):
    return jax.value_and_grad(function, (0, 1), has_aux=True)


def take_all(function):
    return fuse(function, take=lambda gemm: True)


ORDERS = {
    "fuse of grad": lambda function: take_all(step(function)),
    "grad of fuse": lambda function: step(take_all(function)),
}


@pytest.fixture(params=METHODS)
def gradient_method(request, monkeypatch, cost_model):
    is_stored = request.param != "recomputation"
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    cost_model.assume("softmax", least_work_to_store=0 if is_stored else math.inf)
    cost_model.assume("softmax", storing_seconds=-1 if is_stored else 1)
    return request.param


def assert_agrees(actual, expected, relative, floor, message):
    actual, expected = (np.asarray(array, np.float64) for array in (actual, expected))
    is_number = np.isfinite(expected)
    np.testing.assert_allclose(
        actual[is_number], expected[is_number], relative, floor, equal_nan=False, err_msg=message
    )


def check(loss, order):
    # XLA must round wherever the program does.
    options = {"xla_allow_excess_precision": False}
    with jax.default_device(jax.devices("cpu")[0]):
        actual, expected = (
            jax.jit(own, compiler_options=options)(loss.x, loss.w)
            for own in (ORDERS[order](loss.function), step(loss.function))
        )
    (_, (rows, positions)), gradients = actual
    (_, (plain_rows, plain_positions)), plain_gradients = expected
    np.testing.assert_array_equal(positions, plain_positions, loss.description)
    for own, plain in zip(rows, plain_rows, strict=True):
        assert_agrees(own, plain, 1e-4, 1e-3, loss.description)
    for own, plain in zip(gradients, plain_gradients, strict=True):
        largest = float(np.abs(np.float64(plain[np.isfinite(plain)])).max(initial=0))
        floor = 2**-6 * largest + 4 * float(jnp.finfo(plain.dtype).smallest_subnormal)
        assert_agrees(own, plain, 0, floor, loss.description)


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_a_random_loss(seed, order, gradient_method):
    check(draw(seed, both_axes=gradient_method == "stored product"), order)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_a_random_loss_with_an_entropy(seed, order, gradient_method):
    check(draw(seed, both_axes=gradient_method == "stored product", beside=ENTROPIES), order)


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.slow
def test_the_draws_reach_each_method(order, gradient_method):
    """Only recomputation takes four products, and only a stored product is read with K = 1."""

    def method_of(loss):
        gemms = explain(ORDERS[order](loss.function), loss.x, loss.w)
        if "exp_difference" in gemms[0].operations:
            return "stored exponentials"
        if "reduce_sum_exp" in gemms[0].operations:
            return "stored product" if any(gemm.k == 1 for gemm in gemms) else "recomputation"
        return None

    losses = (draw(seed, both_axes=gradient_method == "stored product") for seed in range(48))
    assert list(map(method_of, losses)).count(gradient_method) >= 5
