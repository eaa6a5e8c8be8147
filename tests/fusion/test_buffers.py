"""Outside `jit`, a fused function gives and takes buffers as the original does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import fuse
from tests.oracle import arrays, assert_close

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.every_jax]

X, W = arrays((8, 8), (8, 8))


def update(w, x):
    return w + jnp.tanh(x @ w)


def buffers(tree):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)]


def sharing(tree):
    """For each array, the first one that has its buffer."""
    return list(map(buffers(tree).index, buffers(tree)))


RESULTS = {
    "zeros": lambda x: (x @ W, jnp.zeros(8), jnp.zeros(8)),
    "scalars": lambda x: (x @ W, jnp.zeros(()), jnp.zeros(()), jnp.asarray(1.0), jnp.asarray(W)),
    "products": lambda x: (jnp.tanh(x @ W), jnp.tanh(x @ W), x @ W, x @ W),
    "one array twice": lambda x: (y := jnp.tanh(x @ W), y, x, jnp.copy(x)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_share_buffers_only_where_they_did(name):
    x = jnp.asarray(X)
    actual, expected = fuse(RESULTS[name])(x), RESULTS[name](x)
    assert sharing((x, actual)) == sharing((x, expected))
    assert list(map(jax.typeof, actual)) == list(map(jax.typeof, expected))
    assert_close(actual, expected)


def test_a_numpy_result_stays_one():
    table = np.arange(3.0)
    assert fuse(lambda x: (x @ W, table))(X)[1] is table


@pytest.mark.parametrize(
    "around",
    [lambda f: f, functools.partial, lambda f: lambda w, x: 2 * f(w, x + 1)],
    ids=["itself", "partial", "among other work"],
)
def test_a_jitted_step_still_donates_and_is_fused(around):
    asked = []
    step = around(jax.jit(update, donate_argnums=0))
    w = jnp.array(W)
    result = fuse(step, take=asked.append)(w, X)
    assert w.is_deleted()
    assert any("tanh" in gemm.operations for gemm in asked)
    assert_close(result, step(jnp.array(W), X))


def test_donating_one_of_two_equal_arrays_spares_the_other():
    step = jax.jit(lambda first, second, x: (update(first, x), second + 1), donate_argnums=(0, 1))

    def function(x):
        first, second, third = (jnp.ones((8, 8)) for _ in range(3))
        return step(first, second, x), third

    assert_close(fuse(function)(X), function(X))


def test_a_jitted_step_keeps_its_options_and_is_dispatched_from_the_cache():
    @functools.partial(jax.jit, static_argnums=0, donate_argnames="w")
    def step(turns, w, x):
        return functools.reduce(update, [x] * turns, w)

    x = jnp.asarray(X)
    w = fuse(step)(2, jnp.array(W), x)
    w = fuse(step)(2, w, x)
    with jax.no_tracing():
        result = fuse(step)(2, w, x)
    assert w.is_deleted()
    assert_close(result, step(6, jnp.array(W), x))


@pytest.mark.parametrize("float8", [False, lambda _: True], ids=["plain", "float8"])
def test_a_lone_jitted_call_runs_as_one_program_that_compiles_once(float8, caplog):
    function = fuse(functools.partial(jax.jit(lambda x, w: jnp.cos(update(w, x)))), float8=float8)
    x, w = jnp.asarray(X), jnp.asarray(W)
    with jax.log_compiles():
        function(x, w), function(x, w)
    assert sum("Compiling" in message for message in caplog.messages) == 1


def test_a_donation_inside_another_jit_is_ignored_as_in_jax():
    outer = jax.jit(lambda w, x: 2 * jax.jit(update, donate_argnums=0)(w, x))
    w = jnp.array(W)
    assert_close(fuse(lambda w, x: outer(w, x) + 1)(w, X), 2 * update(W, X) + 1)
    assert not w.is_deleted()


def test_clearing_a_jitted_functions_cache_clears_the_fused_ones():
    scales = [1.0]
    step = jax.jit(lambda w, x: scales[-1] * update(w, x))
    before = [fuse(step, float8=float8)(W, X) for float8 in (False, True)]
    scales.append(2.0)
    step.clear_cache()
    for float8, own in zip((False, True), before, strict=True):
        assert_close(fuse(step, float8=float8)(W, X), 2 * own)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eagerly", "jit"])
def test_a_token_among_the_results(around):
    def function(w, x):
        return update(w, x), jax.lax.create_token()

    actual, expected = around(fuse(function))(W, X), around(function)(W, X)
    assert_close(actual[0], expected[0])
    assert type(actual[1]) is type(expected[1])
