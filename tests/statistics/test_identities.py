"""Losses on which an identity of real numbers would give another result than plain JAX does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jax_cutlass import EpilogueError, cutlass_gemm, explain, fuse, linear_cross_entropy
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import error
from tests.kernels.harness import integers
from tests.oracle import assert_close, in_float64
from tests.statistics import losses
from tests.statistics.random_losses import entropy, rounding_its_cotangent

ROWS, WORDS = 40, 200
X, W = integers((ROWS, 32), jnp.bfloat16), integers((32, WORDS), jnp.bfloat16, 1)
LABELS = losses.labels_for(ROWS, WORDS)
ALLOWED = np.random.default_rng(0).random((ROWS, WORDS)) < 0.5
ALLOWED[3] = False


def logits(x, w):
    return jnp.dot(x, w, preferred_element_type=np.float32 if x.itemsize < 4 else None)


def take_all(function):
    return fuse(function, take=lambda gemm: True)


def step(scalar):
    return jax.value_and_grad(scalar, (0, 1), has_aux=True)


WAYS = {
    "epilogue": lambda f: step(
        lambda x, w: cutlass_gemm(x, w, epilogue=lambda z: f(np.float32(1) * z))
    ),
    "fuse of grad": lambda f: take_all(step(lambda x, w: f(logits(x, w)))),
    "grad of fuse": lambda f: step(take_all(lambda x, w: f(logits(x, w)))),
}


@pytest.fixture(params=list(WAYS))
def way(request, method, cost_model):
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    return WAYS[request.param]


def operations(function, *arguments):
    return set(explain(function, *arguments)[0].operations)


@pytest.mark.sweep
def test_a_row_that_is_all_masked(way, kernels):
    def loss(z):
        targets = optax.smooth_labels(jax.nn.one_hot(LABELS, WORDS), 0.1)
        rows = optax.softmax_cross_entropy(z / 8, targets, where=ALLOWED)
        return rows.mean(), rows

    exact = in_float64(step(lambda x, w: loss(x @ w)), X, W)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(exact))
    assert_close(jax.jit(way(loss))(X, W), exact)
    assert "reduce_sum_difference" in operations(way(loss), X, W)


@pytest.mark.sweep
@pytest.mark.parametrize("is_metric", [False, True])
def test_an_entropy_beside_a_cross_entropy(is_metric, way, method, kernels):
    """The offset would cancel all the digits of `logsumexp(z) - (softmax(z) * z).sum(-1)`."""

    def loss(z):
        z = jnp.where(ALLOWED | (np.arange(WORDS) == LABELS[:, None]), z / 8 + 2**20, -1e9)
        rows = lax.stop_gradient(entropy(z)) if is_metric else entropy(z)
        return (losses.taken(z, LABELS) - rows / 2).mean(), rows

    actual, exact = jax.jit(way(loss))(X, W), in_float64(step(lambda x, w: loss(x @ w)), X, W)
    assert_close(actual[0], exact[0], 2e-6)
    assert_close(actual[1], exact[1])
    gemms = explain(way(loss), X, W)
    assert "reduce_sum_moment" in gemms[0].operations
    assert len(gemms) == (3 if is_metric and method == "stored" else 4)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sentinel_with_no_weight_takes_no_digits(sign, kernels):
    def spread(x, w):
        distances = jnp.where(ALLOWED, logits(x, w), sign * 1e9)
        nearest = (jnp.min if sign > 0 else jnp.max)(distances, -1, keepdims=True)
        return (ALLOWED * (distances - nearest)).sum(-1), distances.argmin(-1)

    assert_close(jax.jit(take_all(spread))(X, W), in_float64(spread, X, W), 1e-6)
    assert "reduce_sum_difference" in operations(take_all(spread), X, W)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda z: (ALLOWED * (z - z.mean(-1, where=ALLOWED, keepdims=True))).sum(-1),
        lambda z: (ALLOWED * z - ALLOWED * z.max(-1, keepdims=True)).sum(-1),
        lambda z: jnp.exp((z - z.max(-1, keepdims=True)) / 3).sum(-1),
        lambda z: jnp.exp(z - z.max(-1, keepdims=True)).astype("float8_e5m2").astype("f").sum(-1),
        lambda z: (z[:, :] - z.max(0)[:ROWS, None]).sum(-1),
    ],
)
def test_an_epilogue_refuses_a_sum_that_could_cancel_or_lose_a_cast(statistic):
    with pytest.raises(EpilogueError, match="combines the product with its own"):
        cutlass_gemm(X, W, epilogue=statistic)


@pytest.mark.parametrize("stopped", ["probabilities", "logarithms"])
@pytest.mark.parametrize("order", ["fuse of grad", "grad of fuse"])
def test_an_entropy_keeps_a_stop_gradient_on_one_of_its_factors(stopped, order):
    def loss(z):
        first, second = (lax.stop_gradient(z / 8), z / 8)[:: 1 if stopped == "logarithms" else -1]
        return -(jax.nn.softmax(second) * jax.nn.log_softmax(first)).sum() + (z * z).mean(), ()

    expected = in_float64(step(lambda x, w: loss(x @ w)), X, W)
    assert_close(jax.jit(WAYS[order](loss))(X, W), expected, 2**-6)


@pytest.mark.sweep
def test_no_probability_is_above_one(way, kernels):
    """Most rows are one-hot in float32, at any distance from the shift that was guessed."""

    def loss(z):
        z = z * np.float32(3.1)
        likeliest = 1 / jnp.exp(z - lax.stop_gradient(z.max(-1, keepdims=True))).sum(-1)
        return losses.with_integer_labels(z, LABELS).mean(), likeliest

    (_, likeliest), _ = actual = jax.jit(way(loss))(X, W)
    assert likeliest.max() <= 1
    assert_close(actual, in_float64(step(lambda x, w: loss(x @ w)), X, W), 2**-6)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "rounding",
    [
        rounding_its_cotangent(jnp.float8_e5m2),
        lambda z: z.astype(jnp.float8_e5m2).astype(z.dtype),
    ],
    ids=["in a rule", "in both passes"],
)
def test_a_cast_of_the_cotangent_rounds(rounding, way):
    """The mean is so small that float8 makes zeros of most of the cotangent."""

    def loss(z):
        return losses.with_integer_labels(rounding(z / 16), LABELS).mean() / 64, ()

    # On a GPU, XLA otherwise removes a cast that the next one undoes.
    as_written = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    expected = as_written(step(lambda x, w: loss(logits(x, w))))(X, W)
    assert error(as_written(way(loss))(X, W)[1], expected[1]) < 2**-7


def mean_loss(z):
    return losses.with_integer_labels(z / 8, LABELS).mean()


PULLED_BACK = {
    "epilogue": lambda x, w: cutlass_gemm(x, w, epilogue=lambda z: mean_loss(np.float32(1) * z)),
    "fuse": take_all(lambda x, w: mean_loss(logits(x, w))),
    "linear_cross_entropy": lambda x, w: linear_cross_entropy(x / 8, w, LABELS),
    "each token": lambda x, w: linear_cross_entropy(x / 8, w, LABELS, reduction="none").mean(),
}


@pytest.mark.parametrize("name", [*PULLED_BACK, "fused pull-back"])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["bare", "jit"])
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_pull_back_can_be_transposed(name, around, method, cost_model):
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)

    def plain(x, w):
        return mean_loss(logits(x, w))

    def pull_back(cotangent):
        return jax.vjp(plain, X, W)[1](cotangent)

    linear = jax.vjp(PULLED_BACK[name], X, W)[1] if name in PULLED_BACK else take_all(pull_back)
    (actual,) = jax.linear_transpose(around(linear), np.float32(1))((X, W))
    expected = in_float64(lambda *layer: jax.jvp(plain, layer, layer)[1], X, W)
    assert_close(actual, expected, 2**-6)


@pytest.mark.parametrize("name", [*PULLED_BACK, "fused gradient"])
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_gradient_under_strict_promotion(name, method, cost_model):
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    plain = jax.grad(lambda x, w: mean_loss(logits(x, w)), (0, 1))
    gradient = jax.grad(PULLED_BACK[name], (0, 1)) if name in PULLED_BACK else take_all(plain)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.jit(gradient)(X, W)
    assert_close(actual, in_float64(plain, X, W))


@needs_xla_for_gpus
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_holds_only_its_own_exponentials(kind):
    def loss(x, w, labels):
        return losses.with_integer_labels((x @ w).astype(np.float32), labels).mean()

    tokens, words = 8 * 4096, 32768
    shapes = [((tokens, 768), jnp.bfloat16), ((768, words), jnp.bfloat16), ((tokens,), np.int32)]
    compiled = compile_for_h100(
        fuse(jax.value_and_grad(loss, (0, 1))),
        *(jax.ShapeDtypeStruct(*own) for own in shapes),
        mesh=({"data": 8}, getattr(jax.sharding.AxisType, kind)),
        specs=(jax.P("data"), jax.P(), jax.P("data")),
    )
    assert compiled.calls == 4
    assert compiled.temporary_bytes < 1.5 * 2 * (tokens // 8) * words


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_an_entropy_of_words_on_several_devices(kind, emulator):
    def entropies(x, w):
        return cutlass_gemm(x, w, epilogue=lambda z: entropy(z * np.float32(0.5) + 2**20))

    types = (getattr(jax.sharding.AxisType, kind),)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), types, devices=jax.devices("cpu")[:2])):
        actual = jax.jit(entropies)(X, jax.device_put(W, jax.P(None, "model")))
    assert_close(actual, in_float64(lambda x, w: entropy(x @ w / 2), X, W), 2e-6)
