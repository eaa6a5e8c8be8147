"""Grouped products read gathered rows, and several terms, where those lie. Compared exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, QuantizedArray, fuse, ragged_dot
from tests.kernels.groups import SIZES, K, M, N, data, exact, exact_gradients
from tests.kernels.harness import assert_matches, integers, recording, run, widen

TOKENS = 41
CONFIGS = {
    "default": None,
    "cooperative": GemmConfig(schedule="cooperative", tile_m=128, tile_n=64, stages=2),
    "pingpong": GemmConfig(schedule="pingpong", tile_m=192, tile_n=48),
}


def indices(count=M, rows=TOKENS):
    return np.random.default_rng(0).integers(0, rows, count, np.int32)


def run_for_each(function, all_sizes, *arrays, uses):
    """One program serves every set of sizes."""

    def mapped(all_sizes, *arrays):
        return jax.lax.map(lambda sizes: function(sizes, *arrays), all_sizes)

    with recording() as launches:
        results = run(fuse(mapped), all_sizes, *arrays)
    for word, count in uses.items():
        assert sum(word in launch.source.text for launch in launches) == count, word
    return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(all_sizes))]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("gathered", ["input", "cotangent"])
def test_rows_are_gathered_along_m_and_along_k(name, gathered):
    x, w, _, cotangent = data()
    is_input = gathered == "input"
    arrays = [x[:TOKENS], cotangent] if is_input else [x, cotangent[:TOKENS]]

    def picked(x, cotangent, tokens):
        return (x[tokens], cotangent) if is_input else (x, cotangent[tokens])

    def function(sizes, w, *arrays):
        rows, cotangent = picked(*arrays)
        result, pull_back = jax.vjp(lambda *x: ragged_dot(*x, sizes, config=CONFIGS[name]), rows, w)
        return result, pull_back(cotangent)

    results = run_for_each(function, SIZES, w, *arrays, indices(), uses={"Gathered<": 2})
    x, cotangent = picked(*arrays, indices())
    for sizes, actual in zip(SIZES, results, strict=True):
        assert_matches(actual, (exact(x, w, sizes), exact_gradients(x, w, sizes, cotangent)[:2]))


@pytest.mark.parametrize(("m", "cluster"), [(5, (1, 1)), (40, (1, 1)), (M, (2, 1))])
def test_a_pair_with_few_rows_or_in_a_cluster(m, cluster):
    x, gate, _, _ = data(TOKENS, dtype="float16")
    up, sizes = integers(gate.shape, gate.dtype, 7), np.int32([[0, m // 2, 1, 0, m // 3]])

    def function(sizes, x, gate, up, tokens):
        config = GemmConfig(cluster=cluster)
        return ragged_dot(x[tokens], (gate, up), sizes, epilogue=lambda g, u: g - u, config=config)

    (actual,) = run_for_each(function, sizes, x, gate, up, indices(m), uses={"Gathered<": 1})
    assert_matches(actual, exact(x[indices(m)], widen(gate) - widen(up), sizes[0]))


@pytest.mark.parametrize(("k", "transposed"), [(1, False), (K, True)])
def test_rows_are_copied_if_the_other_factor_is_contiguous_along_the_groups(k, transposed):
    x, w, _, cotangent = data(304, k=k)
    axis, tokens = int(transposed), indices(304)
    numbers = jax.lax.RaggedDotDimensionNumbers((([axis], [0]), ([], [])), [axis], [])

    def function(x, cotangent, tokens, sizes):
        return jax.lax.ragged_dot_general(x, cotangent[tokens], sizes, numbers)

    arrays = x.T.copy() if transposed else x, cotangent, tokens, SIZES[1]
    actual = run(fuse(function, take=lambda gemm: True), *arrays)
    assert_matches(actual, exact_gradients(x, w, SIZES[1], cotangent[tokens])[1])


@pytest.mark.parametrize("config", [GemmConfig(kernel="warp"), GemmConfig(cluster=(1, 2))])
def test_rows_are_copied_for_a_config_that_cannot_gather(config):
    x, w, _, _ = data(TOKENS)

    def function(sizes, x, w, tokens):
        return ragged_dot(x[tokens], w, sizes, config=config)

    (actual,) = run_for_each(function, SIZES[1:2], x, w, indices(), uses={"Gathered<": 0})
    assert_matches(actual, exact(x[indices()], w, SIZES[1]))


@pytest.mark.parametrize("mode", ["clip", "fill", "wrap"])
def test_indices_out_of_bounds_keep_their_meaning(mode):
    x, w, _, _ = data(TOKENS)
    tokens = indices(rows=4 * TOKENS) - 2 * TOKENS

    def function(x, w, tokens):
        return ragged_dot(jnp.take(x, tokens, 0, mode=mode), w, SIZES[0])

    rows = np.asarray(jnp.take(x, tokens, 0, mode=mode))
    assert_matches(run(fuse(function), x, w, tokens), exact(rows, w, SIZES[0]))


def test_nan_in_a_token_reaches_only_the_groups_that_pick_it():
    x, w, _, cotangent = data()
    x, tokens, sizes = (
        x[:TOKENS].copy(),
        indices(rows=TOKENS - 1) + 1,
        np.int32([[37, 50, 0, 9, 70]]),
    )
    x[0], tokens[40], tokens[200:] = np.nan, 0, 0

    def function(sizes, x, w, cotangent, tokens):
        result, pull_back = jax.vjp(lambda w: ragged_dot(x[tokens], w, sizes), w)
        return result, *pull_back(cotangent)

    (actual,) = run_for_each(function, sizes, x, w, cotangent, tokens, uses={"Gathered<": 2})
    gradients = exact_gradients(x[tokens], w, sizes[0], cotangent)
    assert_matches(actual, (exact(x[tokens], w, sizes[0]), gradients[1]))


@pytest.mark.parametrize(("n", "dtype"), [(N, "bfloat16"), (N + 1, "bfloat16"), (N, "float32")])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_epilogue_gathers_a_bias_for_each_row(cost_model, n, dtype, is_quantized):
    cost_model.price(saved=lambda epilogue: 1.0)
    x, w, _, _ = data(n=n)
    table, weights = integers((TOKENS, n), dtype), w
    if is_quantized:
        weights = QuantizedArray(w.astype("int8"), np.ones((5, 1, n), "float32"), (K, 1))

    def function(sizes, x, w, table, picks):
        return ragged_dot(x, w, sizes, preferred_element_type=dtype) + table[picks]

    uses = {"GatheredOperand": 1}
    (actual,) = run_for_each(function, SIZES[1:2], x, weights, table, indices(), uses=uses)
    assert_matches(actual, exact(x, w, SIZES[1]) + widen(table)[indices()])


def test_an_epilogue_gathers_no_columns(cost_model):
    cost_model.price(saved=lambda epilogue: 1.0)
    x, w, _, cotangent = data()
    numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])

    def function(sizes, x, cotangent, picks):
        return jax.lax.ragged_dot_general(x, cotangent, sizes, numbers) + x[picks].T

    (actual,) = run_for_each(function, SIZES[1:2], x, cotangent, indices(N), uses={})
    assert_matches(actual, exact_gradients(x, w, SIZES[1], cotangent)[1] + widen(x)[indices(N)].T)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_sum_of_grouped_products_is_one_kernel(transposed):
    (x, w, _, _), (y, v, _, _) = data(k=128), data(k=104)

    def function(sizes, x, w, y, v):
        def product(rows, weights):
            return jax.lax.ragged_dot(rows, weights.mT if transposed else weights, sizes)

        return product(x, w) + product(y, v)

    stored = [own.mT.copy() if transposed else own for own in (w, v)]
    uses = {"WithFurtherTerms": 1, "HopperKernel": 1}
    results = run_for_each(function, SIZES, x, stored[0], y, stored[1], uses=uses)
    for sizes, actual in zip(SIZES, results, strict=True):
        assert_matches(actual, exact(x, w, sizes) + exact(y, v, sizes))


@pytest.mark.parametrize(("groups", "launches"), [(3, 1), (300, 1), (700, 2)])
def test_a_persistent_kernel_builds_its_own_table_of_groups(groups, launches):
    x, w, _, _ = data(90, 16, 16, groups)
    sizes = np.random.default_rng(0).multinomial(80, np.full(groups, 1 / groups)).astype(np.int32)
    config = GemmConfig(kernel="hopper", stages=4)
    with recording() as recorded:
        actual = run(lambda *arrays: ragged_dot(*arrays, config=config), x, w, sizes)
    assert len(recorded) == launches
    assert_matches(actual, exact(x, w, sizes))


@pytest.mark.parametrize("is_grouped", [False, True], ids=["dense", "grouped"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("n", [16, 208])
def test_the_alternating_halves_of_a_gate_are_read_in_place(cost_model, is_grouped, first, n):
    cost_model.price(saved=lambda epilogue: 1.0)
    x, w, _, _ = data(n=n)

    def gate(z):
        return z[:, first::2] * 2 - abs(z[:, 1 - first :: 2])

    def function(sizes, x, w):
        return gate(jax.lax.ragged_dot(x, w, sizes) if is_grouped else x @ w[0])

    (actual,) = run_for_each(function, SIZES[1:2], x, w, uses={"Alternating<": 1})
    assert_matches(actual, gate(exact(x, w, SIZES[1]) if is_grouped else widen(x) @ widen(w[0])))
