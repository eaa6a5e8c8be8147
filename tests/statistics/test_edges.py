"""Rare inputs and spellings, in an epilogue and under fuse, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import EpilogueError, cutlass_gemm, explain, fuse, linear_cross_entropy
from tests.oracle import arrays, assert_close
from tests.primitive.meshes import compile_on, make_mesh
from tests.statistics import losses

LAYER = arrays((3, 6, 8), (8, 16))
LABELS = losses.labels_for((3, 6), 16)
COUNTS = np.arange(6) != 2
MASK = COUNTS[:, None] & ((np.arange(16) % 3 > 0) | (np.arange(16) == LABELS[..., None]))
LOWEST = np.finfo(np.float32).min


def take_all(function):
    return fuse(function, take=lambda gemm: True)


def step(scalar):
    return jax.value_and_grad(scalar, (0, 1))


WAYS = {
    "epilogue": lambda f: step(lambda x, w: cutlass_gemm(x, w, epilogue=f)),
    "fuse of grad": lambda f: take_all(step(lambda x, w: f(x @ w))),
    "grad of fuse": lambda f: step(take_all(lambda x, w: f(x @ w))),
}


def shared_labels(z):
    targets = jax.nn.one_hot(LABELS[0], 16)
    return -(targets * jax.nn.log_softmax(z)).sum() / targets.sum()


def class_weights(z):
    targets = jax.nn.one_hot(LABELS, 16) * jnp.arange(16)
    return -(targets * jax.nn.log_softmax(z)).sum() / targets.sum()


def filled(z, value):
    return jnp.where(COUNTS[:, None], z, value)


LOSSES = {
    "labels that a batch shares": shared_labels,
    "class weights": class_weights,
    "an empty row of where": lambda z: jnp.where(
        COUNTS, jax.nn.logsumexp(z, -1, where=MASK), 0
    ).sum(),
    "a row of -inf": lambda z: jnp.where(
        COUNTS, losses.with_integer_labels(jnp.where(MASK, z, -jnp.inf), LABELS), 0
    ).sum(),
    "a smoothed row of -1e9": lambda z: losses.smoothed(filled(z, -1e9), LABELS).sum(),
    "a row of the lowest float": lambda z: (
        COUNTS * jax.nn.log_softmax(filled(z, LOWEST)).mean(-1)
    ).sum(),
    "an index beyond the edge": lambda z: jax.nn.log_softmax(z)[
        np.arange(3)[:, None], np.arange(6), 2 * LABELS
    ].sum(),
    "a loss without a gradient": lambda z: (
        jax.lax.stop_gradient(losses.smoothed(z, LABELS)).sum() * losses.taken(z, LABELS).sum()
    ),
}


@pytest.mark.parametrize("name", list(LOSSES))
@pytest.mark.parametrize("way", list(WAYS))
@pytest.mark.sweep
def test_losses(name, way, method, cost_model):
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    ours = WAYS[way](LOSSES[name])
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(step(lambda x, w: LOSSES[name](x @ w)))(*LAYER)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    assert_close(jax.jit(ours)(*LAYER), expected, 2e-3)
    assert {"reduce_sum_exp", "exp_difference"} & set(explain(ours, *LAYER)[0].operations)


def test_apply_is_no_plain_update():
    def loss(z):
        return losses.taken(z.at[jnp.arange(6), LABELS[0]].apply(jnp.cos), LABELS[0])

    x, w = jnp.asarray(LAYER[0][0]), LAYER[1]
    assert_close(take_all(lambda x, w: loss(x @ w))(x, w), loss(x @ w), 2e-3)
    with pytest.raises(EpilogueError, match="scatter"):
        cutlass_gemm(x, w, epilogue=loss)


def test_no_nan_is_made_for_labels_that_are_inside():
    with jax.debug_nans():
        value, _ = WAYS["epilogue"](lambda z: losses.with_integer_labels(z, LABELS).sum())(*LAYER)
    assert np.isfinite(value)


@pytest.mark.parametrize("shape", [(0, 16), (6, 1)], ids=str)
def test_no_tokens_or_one_word(shape):
    x, w = arrays((shape[0], 8), (8, shape[1]))
    labels = np.zeros(shape[0], np.int32)
    actual = cutlass_gemm(x, w, epilogue=lambda z: losses.with_integer_labels(z, labels))
    np.testing.assert_array_equal(actual, np.zeros(shape[0]))


def test_export_with_any_sizes():
    def loss(x, w, labels):
        return cutlass_gemm(x, w, epilogue=lambda z: losses.with_integer_labels(z, labels)).sum()

    arguments = LAYER[0][0], LAYER[1], LABELS[0]
    types = jax.export.symbolic_args_specs(arguments, ("t, _", "_, v", "t"))
    exported = jax.export.export(jax.jit(step(loss)), platforms=["cpu"])(*types)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(*arguments), step(loss)(*arguments))


def test_smoothing_over_the_lowest_floats_and_boolean_weights():
    bias = np.where(np.arange(16) < 14, 0, LOWEST).astype(np.float32)
    options = {"bias": bias, "label_smoothing": 0.1, "weights": LABELS > 2}
    with jax.numpy_dtype_promotion("strict"):
        actual = linear_cross_entropy(*LAYER, LABELS % 14, **options)
    np.testing.assert_allclose(actual, -0.1 * 2 / 16 * np.float64(LOWEST), rtol=1e-5)


@pytest.mark.every_jax
@pytest.mark.parametrize("inside", [lambda f: f, jax.grad], ids=["loss", "gradient"])
def test_fuse_around_a_shard_map(inside, method):
    def local(x, w, labels):
        own = inside(lambda x: losses.with_integer_labels(x @ w, labels).sum())(x)
        return jax.lax.psum(own, "data")

    specs = (P(None, "data"), P(), P(None, "data"))
    mapped, mesh = jax.shard_map(local, in_specs=specs, out_specs=P()), make_mesh(AxisType.Explicit)
    plain, fused = (
        compile_on(mesh, f, [*LAYER, LABELS], specs)[1] for f in (mapped, take_all(mapped))
    )
    assert_close(fused, plain, 2e-3)


@pytest.mark.every_jax
def test_checkify_finds_nothing(method):
    labels = np.where(COUNTS, LABELS, -100)
    function = step(lambda x, w: linear_cross_entropy(x, w, labels))
    error, results = checkify.checkify(function, checkify.index_checks)(*LAYER)
    assert error.get() is None
    assert_close(results, function(*LAYER))


def test_the_position_along_an_axis_of_one_element():
    a, b = np.ones((3, 5, 16), np.float32), np.ones((16, 1), np.float32)
    positions = cutlass_gemm(a, b, epilogue=lambda z: z.argmax(-1))
    np.testing.assert_array_equal(positions, np.zeros((3, 5), np.int32), strict=True)
