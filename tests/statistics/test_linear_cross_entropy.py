"""linear_cross_entropy against its definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import explain, linear_cross_entropy
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import error, halves
from tests.oracle import arrays, assert_close, in_float64, loss
from tests.statistics.losses import labels_for, plain_linear_cross_entropy

pytestmark = pytest.mark.usefixtures("small_chunks")

WIDTH, VOCABULARY = 16, 21
LABELS = np.where(np.arange(19) % 5 == 2, -100, labels_for(19, VOCABULARY))
X, W, BIAS, WEIGHTS = arrays((19, WIDTH), (WIDTH, VOCABULARY), (VOCABULARY,), (19,))
LAYER = {"x": X, "w": W, "bias": BIAS, "weights": abs(WEIGHTS)}


def check(function, *arguments, tolerance=2e-3):
    """float32 gradients pass through TF32's precision."""
    actual = jax.jit(functools.partial(function, linear_cross_entropy))(*arguments)
    exact = in_float64(functools.partial(function, plain_linear_cross_entropy), *arguments)
    assert_close(actual, exact, tolerance)


def step(function, layer, labels=LABELS, **options):
    def scalar(layer):
        value = function(**layer, labels=labels, **options)
        return loss(value), value

    return jax.grad(scalar, has_aux=True)(layer)


OPTIONS = [
    {},
    {"soft_cap": 1.5},
    {"label_smoothing": 0.2},
    {"label_smoothing": 1},
    {"z_loss": 0.1},
    {"ignore_index": 3, "labels": labels_for(19, 5)},
    {"soft_cap": 1.5, "label_smoothing": 0.2, "z_loss": 0.1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.sweep
def test_options(options, reduction, method):
    check(functools.partial(step, reduction=reduction, **options), LAYER)


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 3), (3, 11), (0, 4)], ids=str)
@pytest.mark.sweep
def test_token_shapes_and_a_tied_embedding(shape):
    x, w = arrays((*shape, WIDTH), (VOCABULARY, WIDTH))
    options = {"labels": labels_for(shape, VOCABULARY), "transpose_w": True, "reduction": "none"}
    check(functools.partial(step, **options), {"x": x, "w": w})


@pytest.mark.parametrize("name", list(LAYER))
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.every_jax
@pytest.mark.sweep
def test_one_gradient_alone(name, reduction, method):
    def partial_step(function, array):
        frozen = functools.partial(function, **{k: v for k, v in LAYER.items() if k != name})
        return step(frozen, {name: array}, reduction=reduction)

    check(partial_step, LAYER[name])


def products(**options):
    layer = {"x": X, "w": np.tile(W, 8)}
    return len(explain(functools.partial(step, linear_cross_entropy, **options), layer))


@pytest.mark.every_jax
def test_how_many_products_it_takes(method):
    least = 3 if method == "stored" else 4
    assert products() == products(soft_cap=2.0) == products(label_smoothing=0.1) == least
    assert products(reduction="none") == least + 1


def second_derivative(function, layer):
    direction = jax.tree.map(jnp.cos, layer)
    return jax.jvp(function, (layer,), (direction,))


TRANSFORMATIONS = {
    "jvp": second_derivative,
    "jvp of grad": lambda f, layer: second_derivative(jax.grad(f), layer),
    "grad of grad": lambda f, layer: jax.grad(lambda own: loss(jax.grad(f)(own)))(layer),
    "checkpoint": lambda f, layer: jax.grad(jax.checkpoint(f))(layer),
    "vmap of grad": lambda f, layer: jax.vmap(jax.grad(f))(stacked(layer)),
    "grad of vmap": lambda f, layer: jax.grad(lambda own: loss(jax.vmap(f)(own)))(stacked(layer)),
    "scan": lambda f, layer: jax.grad(lambda own: loss(jax.lax.map(f, own)))(stacked(layer)),
}


def stacked(layer):
    return jax.tree.map(lambda array: jnp.stack([array, 0.5 * array]), layer)


@pytest.mark.parametrize("name", list(TRANSFORMATIONS))
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.sweep
def test_transformations(name, reduction, method):
    def transformed(function, layer):
        def scalar(layer):
            return loss(function(**layer, labels=LABELS, reduction=reduction))

        return TRANSFORMATIONS[name](scalar, layer)

    check(transformed, LAYER)


def test_export_with_any_number_of_tokens():
    tokens = jax.export.symbolic_shape("tokens")
    types = jax.ShapeDtypeStruct((*tokens, WIDTH), X.dtype), jax.ShapeDtypeStruct(tokens, "int32")
    function = jax.jit(jax.value_and_grad(lambda x, labels: linear_cross_entropy(x, W, labels)))
    exported = jax.export.export(function, platforms=["cpu"])(*types)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(X, LABELS), function(X, LABELS))


@pytest.mark.parametrize("label", [-1, VOCABULARY, VOCABULARY + 2, 2**31 - 1])
def test_a_label_outside_the_vocabulary_gives_nan(label):
    labels = np.array([0, label, -100])
    assert list(np.isnan(linear_cross_entropy(X[:3], W, labels, reduction="none"))) == [0, 1, 0]
    assert np.isnan(linear_cross_entropy(X[:3], W, labels))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "uint32", "int64"])
def test_label_dtypes(dtype):
    """Each token's loss. XLA may add them up in another order if no label can be ignored."""
    labels = labels_for(19, VOCABULARY)
    losses = functools.partial(linear_cross_entropy, X, W, reduction="none")
    np.testing.assert_array_equal(losses(labels.astype(dtype)), losses(labels))


def test_an_ignored_token_may_hold_anything():
    x = np.where((LABELS == -100)[:, None], np.nan, X).astype(X.dtype)
    expected = step(linear_cross_entropy, LAYER)
    assert_close(step(linear_cross_entropy, LAYER | {"x": x}), expected, 1e-7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_are_as_accurate_as_xlas(dtype, method):
    """64 chunks add to the weights' gradient, and float16 has a loss scale."""
    x, w = arrays((512, 32), (32, 200), dtype=jnp.dtype(dtype))
    labels = labels_for(512, 200)

    def gradients(function, x, w):
        return jax.grad(lambda x, w: 1024 * function(x, w, labels), (0, 1))(x, w)

    def in_float32(x, w, labels):
        return plain_linear_cross_entropy(x.astype("float32"), w.astype("float32"), labels)

    exact = in_float64(functools.partial(gradients, plain_linear_cross_entropy), x, w)
    with jax.default_matmul_precision("highest"):
        rounded_once = gradients(in_float32, x, w)
    for ours, best, truth in zip(
        gradients(linear_cross_entropy, x, w), rounded_once, exact, strict=True
    ):
        assert ours.dtype == dtype
        assert error(ours, truth) < 2 * error(best, truth)


BAD = [
    (ValueError, r"\(19, 16\) and \(21, 16\).*transpose_w=True", {"w": W.T}),
    (ValueError, r"w have the shapes", {"w": W[None]}),
    (ValueError, r"labels has shape \(19, 1\)", {"labels": LABELS[:, None]}),
    (TypeError, r"labels is float32", {"labels": LABELS.astype("float32")}),
    (TypeError, r"labels is bool", {"labels": LABELS > 0}),
    (TypeError, r"x is int8", {"x": X.astype("int8")}),
    (ValueError, r"vocabulary is empty", {"w": W[:, :0], "bias": None}),
    (ValueError, r"bias has shape \(20,\)", {"bias": BIAS[1:]}),
    (ValueError, r"weights has shape \(18,\)", {"weights": WEIGHTS[1:]}),
    (ValueError, r"reduction is 'average'", {"reduction": "average"}),
    (ValueError, r"label_smoothing is 1.5", {"label_smoothing": 1.5}),
    (ValueError, r"soft_cap is 0", {"soft_cap": 0}),
    (ValueError, r"soft_cap is -1", {"soft_cap": -1}),
    (ValueError, r"z_loss is nan", {"z_loss": float("nan")}),
    (TypeError, r"z_loss is '1'", {"z_loss": "1"}),
    (TypeError, r"ignore_index is 0.5", {"ignore_index": 0.5}),
]


@pytest.mark.parametrize(("kind", "message", "change"), BAD, ids=[case[1] for case in BAD])
def test_bad_arguments(kind, message, change):
    with pytest.raises(kind, match=message):
        jax.eval_shape(lambda: linear_cross_entropy(**LAYER | {"labels": LABELS} | change))


def test_numpy_scalars_as_options():
    options = {
        "soft_cap": np.float32(2),
        "z_loss": jnp.asarray(0.5),
        "ignore_index": np.int64(-100),
    }
    expected = linear_cross_entropy(X, W, LABELS, soft_cap=2, z_loss=0.5)
    assert linear_cross_entropy(X, W, LABELS, **options) == expected


@needs_xla_for_gpus
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="measured from JAX 0.11 on")
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.sweep
def test_memory_does_not_grow_with_the_logits(reduction, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")

    def scalar(x, w, labels):
        return linear_cross_entropy(x, w, labels, reduction=reduction).sum()

    for tokens in (16384, 65536):
        arguments = *halves((tokens, 768), (768, 50304)), jax.ShapeDtypeStruct((tokens,), "int32")
        compiled = compile_for_h100(jax.value_and_grad(scalar, (0, 1)), *arguments)
        chunk, gradients = 2 * 4096 * 50304, 4 * 768 * (50304 + 2 * tokens)
        assert compiled.temporary_bytes < 1.1 * chunk + gradients
