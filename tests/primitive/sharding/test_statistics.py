"""Statistics of rows whose tokens, vocabulary or width are sharded."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import cutlass_gemm, explain, fuse, linear_cross_entropy
from tests.oracle import arrays, assert_close, in_float64, loss, plain_gemm
from tests.primitive.meshes import compile_on, make_mesh, place
from tests.statistics import losses
from tests.statistics.conftest import method, small_chunks  # noqa: F401

pytestmark = pytest.mark.usefixtures("emulator")

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 12, 8, 160
LAYER = arrays((BATCH, LENGTH, WIDTH), (WIDTH, VOCABULARY), (VOCABULARY,))
LABELS = losses.labels_for((BATCH, LENGTH), VOCABULARY)
SPECS = {
    "tokens": [P("data"), P(), P(), P("data")],
    "both token axes": [P("data", "model"), P(), P(), P("data", "model")],
    "vocabulary": [P(), P(None, "model"), P("model"), P()],
    "both": [P("data"), P(None, "model"), P("model"), P("data")],
    "fully sharded": [P("data"), P("data", "model"), P(), P("data")],
}
# Of the rounding of emulated float32 products.
TF32 = 4e-3


def step(function, x, w, bias, labels):
    return jax.value_and_grad(lambda own: loss(function(*own, labels)))((x, w, bias))


def assert_no_logits_cross(compiled):
    """Only logits have both a token axis and the vocabulary, and so none of the width."""
    pattern = r"= (.*) (?:all-\w+|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    for types in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"\[([\d,]+)\]", types):
            *others, last = map(int, shape.split(","))
            assert last not in (40, 160) or np.prod(others) in (1, 2, 4, WIDTH), shape


@pytest.mark.parametrize("split", list(SPECS))
@pytest.mark.sweep
def test_an_epilogue(mesh, split, method):  # noqa: F811
    def head(gemm, x, w, bias, labels):
        def statistics(z):
            return losses.times_one_hot(z, labels), jax.nn.logsumexp(z, -1)

        return gemm(x, w, bias=bias, epilogue=statistics)

    ours = functools.partial(step, functools.partial(head, cutlass_gemm))
    compiled, results = compile_on(mesh, ours, [*LAYER, LABELS], SPECS[split])
    assert_close(
        results,
        in_float64(functools.partial(step, functools.partial(head, plain_gemm)), *LAYER, LABELS),
        TF32,
    )
    assert_no_logits_cross(compiled)


@pytest.mark.parametrize(
    "specs", [(P("data"), P(None, "model")), (P(None, "model"), P("model"))], ids=["space", "k"]
)
def test_positions(mesh, specs):
    values = np.zeros((8, 160), np.float32)
    values[1, [70, 130]] = 3
    values[2, [5, 90, 150]] = 9, np.nan, np.nan
    values[3] = -np.inf
    values[4, :-1] = -np.inf

    def function(x, w):
        return cutlass_gemm(
            x, w, epilogue=lambda z: ((z + values).argmax(1), (z - values).argmin(0))
        )

    _, results = compile_on(mesh, function, [np.zeros((8, 8), "f"), np.zeros((8, 160), "f")], specs)
    assert_close(results, (values.argmax(1), (-values).argmin(0)))


@pytest.mark.parametrize("specs", [(P("data"), P()), (P("data"), P("model"))], ids=["rows", "both"])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_stored_product(mesh, specs, is_outside, cost_model):
    cost_model.assume("softmax", least_work_to_store=0)
    towers = [(tower / 2).astype("bfloat16") for tower in arrays((32, 16), (32, 16))]

    def scalar(images, texts):
        z = (images @ texts.T).astype("float32")
        return jax.nn.logsumexp(z, 0).mean() + jax.nn.logsumexp(z, 1).mean()

    take_all = functools.partial(fuse, take=lambda gemm: True)
    gradient = functools.partial(jax.grad, argnums=(0, 1))
    ours = gradient(take_all(scalar)) if is_outside else take_all(gradient(scalar))
    assert [gemm.kernel != "xla" for gemm in explain(ours, *towers)] == [True] * 4
    _, results = compile_on(mesh, ours, towers, specs)
    assert_close(results, in_float64(gradient(scalar), *towers), 2**-6)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("split", list(SPECS))
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.sweep
def test_linear_cross_entropy(mesh, split, reduction, method):  # noqa: F811
    """One device's tokens are all ignored."""
    labels = np.where(np.arange(BATCH)[:, None] < 2, -100, LABELS)

    def head(function, x, w, bias, labels):
        return function(x, w, labels, bias=bias, label_smoothing=0.1, reduction=reduction)

    ours = functools.partial(step, functools.partial(head, linear_cross_entropy))
    plain = functools.partial(step, functools.partial(head, losses.plain_linear_cross_entropy))
    compiled, results = compile_on(mesh, ours, [*LAYER, labels], SPECS[split])
    assert_close(results, in_float64(plain, *LAYER, labels), TF32)
    assert_no_logits_cross(compiled)


def test_smoothing_counts_the_whole_vocabulary(mesh):
    function = functools.partial(linear_cross_entropy, label_smoothing=0.1)
    values = [np.ones((1, 1), "f"), np.float32([[0] * 7 + [8]]), np.zeros(1, "i")]
    _, result = compile_on(mesh, function, values, [P(), P(None, "model"), P()])
    np.testing.assert_allclose(result, 7.902345, rtol=1e-6)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("way", ["epilogue", "fuse", "linear_cross_entropy"])
@pytest.mark.sweep
def test_in_shard_map(way, method):  # noqa: F811
    def plain(x, w, bias, labels):
        return losses.taken(x @ w + bias, labels)

    local = {
        "epilogue": lambda x, w, bias, labels: cutlass_gemm(
            x, w, bias=bias, epilogue=lambda z: losses.taken(z, labels)
        ),
        "fuse": fuse(plain, take=lambda gemm: True),
        "linear_cross_entropy": lambda x, w, bias, labels: linear_cross_entropy(
            x, w, labels, bias=bias, reduction="none"
        ),
    }[way]
    mapped = jax.shard_map(local, in_specs=tuple(SPECS["tokens"]), out_specs=P("data"))
    mesh = make_mesh(AxisType.Explicit)
    _, results = compile_on(
        mesh, functools.partial(step, mapped), [*LAYER, LABELS], SPECS["tokens"]
    )
    assert_close(results, in_float64(functools.partial(step, plain), *LAYER, LABELS), TF32)


@pytest.mark.parametrize("split", ["tokens", "both"])
@pytest.mark.sweep
def test_fuse(mesh, split, method, cost_model):  # noqa: F811
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    is_explicit = mesh.explicit_axes != ()

    def head(x, w, bias, labels):
        logits = (x @ w + bias)[:, :-1].reshape(-1, VOCABULARY)
        return losses.with_one_hot_labels(logits, labels[:, 1:].reshape(-1))

    def explicit_head(x, w, bias, labels):
        return losses.with_one_hot_labels((x @ w + bias)[:, :-1], labels[:, 1:])

    plain = functools.partial(step, explicit_head if is_explicit and split == "both" else head)
    fused = fuse(plain, take=lambda gemm: True)
    _, results = compile_on(mesh, fused, [*LAYER, LABELS], SPECS[split])
    assert_close(results, in_float64(plain, *LAYER, LABELS), TF32)
    with jax.set_mesh(mesh):
        operations = explain(fused, *place(mesh, [*LAYER, LABELS], SPECS[split]))[0].operations
    assert {"reduce_sum_exp", "exp_difference"} & set(operations)
