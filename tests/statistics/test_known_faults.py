"""Faults that other libraries' cross-entropies have had, through each way in to ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import cutlass_gemm, fuse, linear_cross_entropy
from tests.fusion.checks import error
from tests.oracle import arrays, in_float64
from tests.statistics import losses

pytestmark = pytest.mark.usefixtures("kernels")


def ignoring(z, labels):
    return jnp.where(labels == -100, 0, losses.taken(z.astype(jnp.float32), labels.clip(0)))


def pulled_back(token_losses):
    def both(x, w, bias, labels, cotangents):
        values, pull_back = jax.vjp(lambda *layer: token_losses(*layer, labels), x, w, bias)
        return values, *pull_back(cotangents)

    return both


def plain(x, w, bias, labels):
    return ignoring(jnp.dot(x, w, preferred_element_type=bias.dtype) + bias, labels)


WAYS = {
    "epilogue": pulled_back(
        lambda x, w, bias, labels: cutlass_gemm(x, w, epilogue=lambda z: ignoring(z + bias, labels))
    ),
    "fuse": fuse(pulled_back(plain), take=lambda gemm: True),
    "linear_cross_entropy": pulled_back(
        lambda x, w, bias, labels: linear_cross_entropy(x, w, labels, bias=bias, reduction="none")
    ),
}


@pytest.fixture(params=list(WAYS))
def run(request, method, cost_model):
    """Gives the tokens' losses, and the gradients of x, w and the bias."""
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)

    def run(x, w, labels, bias=None, cotangents=None):
        x, w = (np.asarray(array, np.float32).astype(jnp.bfloat16) for array in (x, w))
        bias = np.zeros(w.shape[1]) if bias is None else bias
        cotangents = np.ones(len(x)) if cotangents is None else cotangents
        rest = (np.float32(bias), np.int32(labels), np.float32(cotangents))
        results = jax.jit(lambda *own: WAYS[request.param](*own))(x, w, *rest)
        return [np.asarray(result, np.float64) for result in results]

    return run


def test_a_cotangent_for_each_token(run):
    _, _, dw, _ = run([[1], [2], [4], [8]], np.zeros((1, 4)), [0, 1, 2, -100], None, [0, 1, 2, 5])
    np.testing.assert_allclose(dw[0], [2.5, 0.5, -5.5, 2.5], rtol=2**-6)


def test_nothing_counts(run):
    for result in run(*arrays((4, 8), (8, 16)), [-100] * 4):
        assert not result.any()


@pytest.mark.parametrize(
    "options", [{"labels": np.full(4, -100)}, {"labels": np.arange(4), "weights": np.zeros(4)}]
)
def test_a_mean_of_nothing(options, method):
    step = jax.value_and_grad(lambda x, w: linear_cross_entropy(x, w, **options), (0, 1))
    for result in jax.tree.leaves(step(*arrays((4, 8), (8, 16)))):
        assert not np.asarray(result).any()


def test_masked_logits(run):
    bias = np.where(np.arange(50257) < 50255, -np.inf, 0)
    values, dx, dw, dbias = run(np.ones((2, 8)), np.ones((8, 50257)), [50255, 50256], bias, [1, 0])
    np.testing.assert_allclose(values, 0.693147, rtol=1e-6)
    np.testing.assert_allclose(dbias[-2:], [-0.5, 0.5], rtol=2**-7)
    assert np.isfinite(dx).all() and np.isfinite(dw).all()
    assert not dw[:, :-2].any() and not dbias[:-2].any()


def test_huge_logits(run):
    values, _, _, dbias = run([[2**12, 0]] * 2, [[2**12] * 4] * 2, [0, 1], None, [1, 0])
    np.testing.assert_allclose(values, 1.386294, rtol=1e-6)
    np.testing.assert_allclose(dbias, [-0.75, 0.25, 0.25, 0.25], rtol=2**-7)


@pytest.mark.parametrize("column", [1, 20])
def test_a_loss_of_1000(run, column):
    """A peak beyond the first few columns is one that no guess could have seen."""
    w = np.zeros((2, 24))
    w[0, column] = 1000
    values, _, dw, _ = run([[1, 1], [-1, 0]], w, [0, 0])
    np.testing.assert_allclose(values, [1000, np.log(23)], rtol=1e-6)
    np.testing.assert_allclose(dw[1], np.eye(24)[column] - np.eye(24)[0], atol=2**-7)


def test_a_confident_token_keeps_its_small_loss_and_gradient(run):
    w = np.zeros((2, 24))
    w[0, 20] = 12
    values, _, _, dbias = run([[1, 0]] * 2, w, [20, 20], None, [1, 0])
    rest = 23 * np.exp(-12)
    np.testing.assert_allclose(values, np.log1p(rest), rtol=2e-3)
    np.testing.assert_allclose(dbias[[0, 20]], [rest / 23, -rest], rtol=2**-6)


@pytest.mark.parametrize("spread", [0.5, 8])
def test_gradients_are_within_twice_the_error_of_one_rounding(run, spread):
    x, w = (a.astype(jnp.bfloat16) for a in arrays((72, 32), (32, 203)))
    x, labels = (spread * x).astype(x.dtype), losses.labels_for(72, 203)
    exact = in_float64(
        lambda x, w: jax.grad(lambda x, w: losses.taken(x @ w, labels).sum(), (0, 1))(x, w), x, w
    )
    for ours, truth in zip(run(x, w, labels)[1:3], exact, strict=True):
        assert error(ours, truth) < 2 * error(truth.astype(jnp.bfloat16), truth)
