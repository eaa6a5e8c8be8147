"""Products that make a choice, pick rows or belong to an optimizer stay out of float8."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, explain, fuse
from tests.fusion.checks import error, halves
from tests.oracle import arrays

TOKENS, WIDTH, EXPERTS = 8192, 4096, 3072
X, W, ROUTER = halves((TOKENS, WIDTH), (WIDTH, WIDTH), (WIDTH, EXPERTS))
INDICES = jax.ShapeDtypeStruct((TOKENS, 2), jnp.int32)


def is_float8(gemm):
    return set(gemm.operand_dtypes) == {"float8_e4m3fn"}


def check(function, *arguments, reason, left):
    """The products with an axis of `EXPERTS` stay for this reason, and all the others do not."""
    report = explain(fuse(function, float8=True), *arguments)
    large = [gemm for gemm in report if min(gemm.m, gemm.n, gemm.k) > 2]
    staying = [gemm for gemm in large if EXPERTS in (gemm.m, gemm.n, gemm.k)]
    assert [bool(re.search(reason, str(gemm.float8_reason))) for gemm in staying] == [True] * left
    assert sum(map(is_float8, large)) == len(large) - left > 0


def picked(z, indices):
    return jnp.take_along_axis(z, indices[:, None], 1)


CHOICES = {
    "top_k": lambda z: lax.top_k(jax.nn.sigmoid(z.astype(jnp.float32)), 8)[0],
    "top_k of logits": lambda z: lax.top_k(z, 8)[0],
    "approx_max_k": lambda z: lax.approx_max_k(z, 8)[0],
    "sort": lambda z: jnp.sort(z, -1)[:, -8:],
    "argsort": lambda z: picked(z, jnp.argsort(z, -1)[:, 0]),
    "argmax": lambda z: picked(z, z.argmax(-1)),
    "argmin": lambda z: picked(z, (1 - 2 * z).argmin(-1)),
    "groups": lambda z: lax.top_k(z.reshape(TOKENS, 8, -1).sum(-1), 2)[0],
    "sample": lambda z: picked(z, jax.random.categorical(jax.random.key(0), z)),
    "equal to the maximum": lambda z: jnp.where(z == z.max(-1, keepdims=True), z, 0),
    "distances": lambda z: picked(z, ((z[..., None] - jnp.arange(4)) ** 2).sum(1).argmin(-1)),
}


def model(route):
    def loss(x, w, router):
        hidden = x + jnp.tanh(x @ w)
        return ((hidden @ w) * route(hidden, router).sum(-1, keepdims=True)).sum()

    return loss


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.sweep
def test_a_router_and_its_gradients_stay(name):
    loss = model(lambda x, router: CHOICES[name](x @ router))
    check(jax.value_and_grad(loss, (0, 1, 2)), X, W, ROUTER, reason="top_k", left=3)


def route(x, router):
    return CHOICES["top_k"](x @ router)


def with_a_custom_rule(x, router):
    @jax.custom_vjp
    def scores(x, router):
        return x @ router

    scores.defvjp(lambda *own: (scores(*own), own), lambda own, g: (g @ own[1].T, own[0].T @ g))
    return CHOICES["top_k of logits"](scores(x, router))


def in_the_next_turn(x, router):
    def turn(scores, _):
        return x @ router, lax.top_k(scores, 8)[0]

    return lax.scan(turn, jnp.zeros((TOKENS, EXPERTS), x.dtype), length=2)[1][1]


def by_cosine(x, router):
    return lax.top_k(x @ router / jnp.linalg.norm(x, axis=-1, keepdims=True), 8)[0]


AROUND = {
    "jit": (jax.jit(route), 3),
    "scan": (lambda x, router: lax.map(lambda r: route(x, r), jnp.stack([router] * 2))[0], 3),
    "custom_vjp": (with_a_custom_rule, 3),
    "carry": (in_the_next_turn, 3),
    "cosine": (by_cosine, 3),
    "twice": (
        lambda x, router: (
            jnp.tanh(x @ router).sum(1, keepdims=True) + route(*lax.stop_gradient((x, router)))
        ),
        4,
    ),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_router_is_found_through_calls_and_loops(name):
    function, left = AROUND[name]
    check(jax.value_and_grad(model(function), (0, 1, 2)), X, W, ROUTER, reason="top_k", left=left)


def test_a_router_inside_a_checkpoint():
    step = jax.value_and_grad(jax.checkpoint(model(route)), (0, 1, 2))
    check(step, X, W, ROUTER, reason="top_k|ranks its values again", left=4)


def test_under_grad_and_in_an_epilogue():
    loss = fuse(model(route), float8=True)
    report = explain(jax.value_and_grad(loss, (0, 1, 2)), X, W, ROUTER)
    assert all(is_float8(gemm) == (EXPERTS not in (gemm.m, gemm.n, gemm.k)) for gemm in report)

    def nearest(x, w, router):
        return cutlass_gemm(x @ w, router, epilogue=lambda z: z.argmax(-1))

    check(nearest, X, W, ROUTER, reason="argmax", left=1)


def test_an_accuracy_leaves_the_layers_in_float8():
    def loss(x, w, head, labels):
        logits = (x + jnp.tanh(x @ w) @ w) @ head
        return (logits**2).sum(), (logits.argmax(-1) == labels[:, 0]).mean()

    step = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)
    check(step, X, W, ROUTER, INDICES, reason="argmax", left=3)


def test_what_a_sort_only_carries_along_is_not_ranked():
    def function(x, w, keys):
        return lax.sort_key_val(keys, x @ w)[1]

    assert is_float8(explain(fuse(function, float8=True), X, W, X)[0])


def test_tokens_go_to_the_same_experts():
    def experts(x, router):
        return lax.top_k(jax.nn.sigmoid(x @ router), 8)[1]

    x, router = arrays((256, 256), (256, 128))
    (gemm,) = explain(fuse(experts, float8=lambda _: None), x, router)
    assert "top_k" in gemm.float8_reason
    expected = experts(x, router / 16)
    np.testing.assert_array_equal(jax.jit(fuse(experts, float8=True))(x, router / 16), expected)
    assert (jax.jit(fuse(experts, float8=lambda _: True))(x, router / 16) != expected).any()


def one_hot(indices):
    return jax.nn.one_hot(indices, EXPERTS, dtype=jnp.bfloat16)


def scattered(indices, weights):
    zeros = jnp.zeros((TOKENS, EXPERTS), jnp.bfloat16)
    return zeros.at[jnp.arange(TOKENS)[:, None], indices].set(weights)


# Each with the number of products, which is three where the weights get a gradient.
ONE_HOTS = {
    "one_hot": (lambda i, _: one_hot(i[:, 0]), 2),
    "by hand": (lambda i, _: jnp.where(i[:, :1] == np.arange(EXPERTS), 1.0, 0.0), 2),
    "eye": (lambda i, _: jnp.eye(EXPERTS, dtype=jnp.bfloat16)[i[:, 0]], 2),
    "several": (lambda i, _: one_hot(i).sum(1), 2),
    "mask": (lambda i, _: (i[:, :1] < jnp.arange(EXPERTS)).astype(jnp.bfloat16), 2),
    "weighted": (lambda i, weights: (one_hot(i) * weights[..., None]).sum(1), 3),
    "einsum": (lambda i, weights: jnp.einsum("tk,tke->te", weights, one_hot(i)), 3),
    "scattered": (scattered, 3),
    "expert and slot": (
        lambda i, weights: (
            weights[:, :1, None] * jax.nn.one_hot(i[:, :1], 24).mT * jax.nn.one_hot(i[:, 1:], 128)
        ).reshape(TOKENS, EXPERTS),
        3,
    ),
}


@pytest.mark.parametrize("name", ONE_HOTS)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_one_hot_product_and_its_gradients_stay(name):
    make, left = ONE_HOTS[name]

    def loss(table, w, weights, indices):
        return jnp.tanh((make(indices, weights).astype(table.dtype) @ table) @ w).sum()

    table, weights = halves((EXPERTS, WIDTH), (TOKENS, 2))
    step = jax.value_and_grad(loss, (0, 1, 2))
    check(step, table, W, weights, INDICES, reason="one-hot", left=left)


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, i: x * (i[:, :1] == 0),
        lambda x, i: jnp.where(i[:, :1] == i[:, 1:], x, 0),
        lambda x, i: x * jax.nn.one_hot(i[:, 0], 2, dtype=x.dtype).T[..., None],
        lambda x, i: x * (x > 0),
        lambda x, i: x + jax.nn.one_hot(i[:, 0], WIDTH, dtype=x.dtype),
    ],
    ids=["padding", "where", "dispatched", "relu", "added"],
)
def test_masked_activations_are_not_one_hot(masked):
    function = fuse(lambda x, w, indices: masked(x, indices) @ w, float8=True)
    assert is_float8(explain(function, X, W, INDICES)[0])


def squares(w, x):
    return jnp.square(x @ w).sum()


def with_muon(w, x, state):
    optax = pytest.importorskip("optax")
    optimizer = optax.contrib.muon(0.02, weight_decay=0.1)
    updates, _ = optimizer.update(jax.grad(squares)(w, x), optimizer.init(w), w)
    return optax.apply_updates(w, updates)


def preconditioned(w, x, state):
    gradient = jax.grad(squares)(w, x) + 0.1 * w
    return w - state @ gradient, state + gradient @ gradient.T


def decayed(w, x, state):
    return w - state @ (jax.grad(squares)(w, x) + w)


def accumulated(w, x, state):
    def turn(total, x):
        return total + jax.grad(squares)(w, x), None

    return w - state @ lax.scan(turn, jnp.zeros_like(w), jnp.stack([x, x]))[0]


def made_orthogonal(w, x, state):
    w = w - jax.grad(squares)(w, x)
    return 1.5 * w - 0.5 * (w @ w.T) @ w


def several_steps(w, x, state):
    return lax.scan(lambda own, _: (preconditioned(own[0], x, own[1]), None), (w, state), length=2)


def then_evaluated(w, x, state):
    w, _ = preconditioned(w, x, state)
    return jnp.tanh(x @ w) @ w


@pytest.mark.parametrize(
    "step",
    [
        with_muon,
        preconditioned,
        decayed,
        accumulated,
        made_orthogonal,
        several_steps,
        then_evaluated,
    ],
)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_an_optimizers_products_stay_and_the_models_do_not(step):
    report = explain(fuse(step, float8=True), W, X, W)
    assert {TOKENS in (gemm.m, gemm.n, gemm.k) for gemm in report} == {True, False}
    for gemm in report:
        is_models = TOKENS in (gemm.m, gemm.n, gemm.k)
        assert is_float8(gemm) if is_models else "optimizer" in gemm.float8_reason


def test_a_maximum_that_is_only_logged_is_no_choice():
    def loss(w, x):
        z = x @ w
        return jnp.square(z).sum(), abs(z).max()

    report = explain(fuse(jax.grad(loss, has_aux=True), float8=True), W, X)
    assert list(map(is_float8, report)) == [True, True]


def test_muons_update_is_that_of_plain_jax():
    def float8(gemm):
        """Leaves the model alone, so that both optimizers get one gradient."""
        return False if 512 in (gemm.m, gemm.k) else None

    w, x = arrays((128, 256), (512, 128))
    report = explain(fuse(with_muon, float8=float8), w, x, None)
    assert sum("optimizer" in gemm.float8_reason for gemm in report) == 3
    actual, expected = (
        jax.jit(f)(w, x, None) - w for f in (fuse(with_muon, float8=float8), with_muon)
    )
    assert error(actual, expected) < 1e-3


def test_logits_are_followed_through_a_reshard():
    mesh = jax.sharding.AbstractMesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))

    def loss(x, w, output):
        logits = jax.sharding.reshard(x @ w @ output, jax.P(None, "d"))
        return jax.nn.logsumexp(logits.astype(jnp.float32), -1).sum()

    whole = jax.NamedSharding(mesh, jax.P())
    arguments = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole) for x in (X, W, ROUTER)]
    with jax.sharding.use_abstract_mesh(mesh):
        check(jax.grad(loss, (0, 1, 2)), *arguments, reason="softmax", left=3)
