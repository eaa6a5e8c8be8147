"""Around experts, `fuse` sums with gathers, and leaves any other indices their exact meaning."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import fuse

TOKENS, WIDTH, EXPERTS, TOP = 12, 16, 4, 3

GATHERS = {
    "order // k": lambda x, order: x[order // TOP],
    "repeated rows": lambda x, order: jnp.repeat(x, TOP, 0)[order],
    "repeated positions": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), TOP)[order]],
    "take": lambda x, order: jnp.take(x, lax.div(order, jnp.int32(TOP)), 0),
}
SUMS = {
    "inverse": lambda y, order: y[jnp.argsort(order)].reshape(-1, TOP, WIDTH).sum(1),
    "scatter": lambda y, order: jnp.ones((len(y) // TOP, WIDTH), y.dtype).at[order // TOP].add(y),
    "segment_sum": lambda y, order: jax.ops.segment_sum(y, order // TOP, len(y) // TOP),
}


def layer(gather=GATHERS["order // k"], total=SUMS["scatter"]):
    def function(x, w, shares, choices):
        order = jnp.argsort(choices.ravel())
        sizes = jnp.bincount(choices.ravel(), length=EXPERTS)
        y = jnp.tanh(lax.ragged_dot(gather(x, order), w, sizes)) * shares.ravel()[order, None]
        return total(y, order)

    return function


def arguments(choices=None):
    generator = np.random.default_rng(0)
    shapes = (TOKENS, WIDTH), (EXPERTS, WIDTH, WIDTH), (TOKENS, TOP)
    choices = generator.integers(0, EXPERTS, (TOKENS, TOP)) if choices is None else choices
    return *(generator.normal(size=x).astype("float32") / 2 for x in shapes), np.int32(choices)


def training(function):
    return jax.value_and_grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), (0, 1, 2))


def float_scatters(function, *arrays):
    text = jax.jit(function).lower(*arrays).as_text()
    ends = re.findall(r'"stablehlo.scatter".*?}\) : (.*?)\n', text, re.DOTALL)
    return sum(not end.endswith("xi32>") for end in ends)


def assert_same(function, plain, *arrays):
    actual, expected = (jax.jit(f)(*arrays) for f in (function, plain))
    for one, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5)


@pytest.fixture(autouse=True)
def in_true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("total", SUMS)
@pytest.mark.parametrize("gather", GATHERS)
def test_a_layer_trains_without_scatters(gather, total):
    function = layer(GATHERS[gather], SUMS[total])
    assert float_scatters(training(function), *arguments()) >= 2
    for step in (fuse(training(function)), training(fuse(function))):
        assert float_scatters(step, *arguments()) == 0
        assert_same(step, training(function), *arguments())


def test_copies_may_lie_a_whole_batch_apart():
    function = layer(
        lambda x, order: x[order % TOKENS],
        lambda y, order: jax.ops.segment_sum(y, order % TOKENS, TOKENS),
    )
    for step in (fuse(training(function)), training(fuse(function))):
        assert float_scatters(step, *arguments()) == 0
        assert_same(step, training(function), *arguments())


@pytest.mark.parametrize("choice", [2, EXPERTS], ids=["one expert", "all dropped"])
def test_every_token_may_make_the_same_choice(choice):
    step = training(layer())
    assert_same(fuse(step), step, *arguments(np.full((TOKENS, TOP), choice)))


@pytest.mark.parametrize(
    "owners",
    [
        lambda order: order // (TOP + 1),
        lambda order: order // TOP + 1,
        lambda order: TOKENS - 1 - order // TOP,
        lambda order: (order + jnp.arange(len(order))) % TOKENS,
        lambda order: (order + jnp.argsort(order)) % TOKENS,
        lambda order: jnp.sort(order // 5) // TOP,
        lambda order: order.at[0].set(0) // TOP,
        lambda order: order.astype(jnp.float32).astype(jnp.int8) * 4 // (4 * TOP),
    ],
)
def test_other_indices_keep_their_meaning(owners):
    function = layer(total=lambda y, order: jnp.zeros((TOKENS, WIDTH)).at[owners(order)].add(y))
    assert float_scatters(fuse(function), *arguments()) == 1
    assert_same(fuse(training(function)), training(function), *arguments())


def _into_no_rows(y, keys):
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    empty = lax.scatter_add(jnp.zeros((0, WIDTH)), keys[:, None], lax.stop_gradient(y), numbers)
    return jnp.concatenate([empty, y]) + empty.sum()


OTHER_INDEXING = {
    "one element added": lambda y, keys: y.sum(1).at[keys[0]].add(1),
    "one element taken": lambda y, keys: jnp.take(y.sum(1), keys[0]),
    "no rows": _into_no_rows,
    "sorted flags as indices": lambda y, keys: y.at[jnp.sort(keys > 1).astype(int)].add(y),
    "sorted flags as keys": lambda y, keys: y[jnp.argsort(jnp.sort(keys > 1))],
    "sorted complex keys": lambda y, keys: y[jnp.argsort(jnp.sort(keys * 1j))],
    "a scalar from arange": lambda y, keys: y[
        (jnp.arange(TOKENS) + jnp.arange(1).squeeze())[jnp.argsort(keys)]
    ],
}


@pytest.mark.parametrize("name", OTHER_INDEXING)
def test_any_other_indexing_still_works(name):
    def function(x, w, _, choices):
        return OTHER_INDEXING[name](x @ w[0], choices[:, 0])

    for step in (fuse(training(function)), training(fuse(function))):
        assert_same(step, training(function), *arguments())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: training(jax.jit(f)),
        lambda f: training(jax.checkpoint(f)),
        lambda f: lambda *arrays: jax.vmap(f)(*(jnp.stack([x, x[::-1]]) for x in arrays)),
        lambda f: lambda x, *rest: jax.jvp(lambda own: f(own, *rest), (x,), (jnp.cos(x),)),
        lambda f: lambda x, *rest: jax.grad(lambda own: training(f)(own, *rest)[1][0].sum())(x),
    ],
    ids=["grad of jit", "checkpoint", "vmap", "jvp", "second order"],
)
def test_transformations_of_a_fused_layer(transform):
    assert_same(transform(fuse(layer())), transform(layer()), *arguments())


def test_a_tokens_experts_are_summed_in_float32_and_a_dropped_token_gets_zero():
    def function(rows, w, choices):
        order = jnp.argsort(choices.ravel())
        y = lax.ragged_dot(rows[order // TOP], w, jnp.bincount(choices.ravel(), length=EXPERTS))
        return jnp.zeros_like(rows).at[order // TOP].add(y)

    w = np.float32([256, 1, -256, 7])[:, None, None] * np.eye(WIDTH)
    choices = np.int32([[0, 1, 2], [EXPERTS] * TOP])
    result = jax.jit(fuse(function))(
        jnp.ones((2, WIDTH), "bfloat16"), w.astype("bfloat16"), choices
    )
    np.testing.assert_array_equal(result, np.float32([[1], [0]]) * np.ones(WIDTH))


def test_a_function_applied_at_a_permutation_moves_no_row():
    function = layer(gather=lambda x, order: jnp.repeat(x, TOP, 0).at[order].apply(jnp.cos))
    assert_same(fuse(function), function, *arguments())


def test_a_permutation_of_whole_tokens_is_not_one_of_rows():
    def function(x, w, shares, choices):
        rows = jnp.repeat(x, TOP, 0) * shares.reshape(-1, 1)
        order, of_tokens = jnp.argsort(choices.ravel()), jnp.argsort(choices[:, 0])
        back = rows[:, None][jnp.argsort(order)].reshape(rows.shape)[order]
        y = lax.ragged_dot(back, w, jnp.bincount(choices.ravel(), length=EXPERTS))
        return (x[:, None] * y.reshape(TOKENS, TOP, WIDTH)[of_tokens]).sum(2)

    assert_same(fuse(function), function, *arguments())


def test_sizes_whose_dtype_cannot_count_all_rows():
    def gradient(dtype):
        def function(hidden, w, shares, x, tokens):
            def scaled(hidden, shares):
                sizes = np.array([100, 0, 60, 90], dtype)
                return lax.ragged_dot(hidden, w, sizes) * shares[:, None]

            return jax.vjp(scaled, hidden, shares)[1](x[tokens])

        return function

    x, w, *_ = arguments()
    tokens = np.arange(260) % TOKENS
    arrays = x[tokens], w, np.ones(260, "float32"), x, tokens
    assert_same(fuse(gradient("uint8")), gradient("int32"), *arrays)


def test_a_dropped_row_gives_zero_whatever_its_scale():
    def function(x, w, shares, tokens):
        return lax.ragged_dot(shares.reshape(-1, 1) * x[tokens.ravel()], w, np.int32([9, 0, 9, 9]))

    x, w, shares, tokens = arguments()
    shares[-2:] = [[np.nan], [np.inf]]
    assert_same(fuse(function), function, x, w, shares, tokens)


def test_a_broadcast_may_transpose_the_indices():
    def gather(x, order):
        tiled = (jnp.arange(len(order)) % TOKENS).reshape(TOP, TOKENS)
        return jnp.take(x, lax.broadcast_in_dim(tiled, (TOKENS, TOP), (1, 0)).ravel()[order], 0)

    assert_same(fuse(layer(gather)), layer(gather), *arguments())
