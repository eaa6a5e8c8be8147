"""A cross-entropy is still a head when an adapter adds a thin product to its logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import explain, fuse
from tests.fusion.checks import error, halves
from tests.oracle import arrays, in_float64
from tests.statistics import losses


def frozen(array):
    return lax.stop_gradient(jnp.sin(array))


LOGITS = {
    "a scale between the thin products": lambda x, w, a, b, s: x @ w + 2 * (x @ a) @ b,
    "a large scale": lambda x, w, a, b, s: x @ w + 2 * (x @ a @ b),
    "a small scale": lambda x, w, a, b, s: x @ w + (x @ a @ b) * 0.3,
    "a divisor": lambda x, w, a, b, s: x @ w + (x @ a @ b) / 4,
    "two scales, subtracted": lambda x, w, a, b, s: x @ w - (x @ a @ b) * s * 0.5,
    "a traced scale": lambda x, w, a, b, s: s * (x @ a @ b) + x @ w,
    "weights that lie transposed": lambda x, w, a, b, s: x @ jnp.sin(w.T).T + x @ a @ b,
    "two adapters": lambda x, w, a, b, s: x @ w + x @ a @ b + x @ frozen(a) @ frozen(b),
    "a bias": lambda x, w, a, b, s: x @ w + b[0] + x @ a @ b,
}
WANTED = {"the adapter and x": (0, 2, 3), "everything": (0, 1, 2, 3), "the adapter": (2, 3)}


@pytest.fixture(autouse=True)
def for_an_h100(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")


def loss_for(name):
    def loss(x, w, a, b, scale, labels):
        logits = LOGITS[name](x, w, a, b, scale)
        wide = logits.astype(jnp.promote_types(logits.dtype, np.float32))
        return losses.with_integer_labels(wide, labels).mean()

    return loss


def stand_ins(tokens, width=1024, words=50304):
    layer = halves((4, tokens // 4, width), (width, words), (width, 16), (16, words), ())
    return [*layer, jax.ShapeDtypeStruct((4, tokens // 4), np.int32)]


def softmax_kernels(function, *arguments):
    names = {"exp_difference", "reduce_sum_exp"}
    return [gemm for gemm in explain(function, *arguments) if names & set(gemm.operations)]


@pytest.mark.parametrize("name", list(LOGITS))
@pytest.mark.parametrize("wanted", list(WANTED))
@pytest.mark.sweep
def test_one_kernel_computes_both_terms_and_the_softmax(name, wanted):
    step = fuse(jax.value_and_grad(loss_for(name), WANTED[wanted]))
    (head,) = softmax_kernels(step, *stand_ins(16384))
    assert head.k > 1024
    assert head.gain > 0


@pytest.mark.parametrize("name", list(LOGITS))
@pytest.mark.parametrize("wanted", list(WANTED))
@pytest.mark.parametrize("order", ["fuse of grad", "grad of fuse"])
@pytest.mark.sweep
def test_the_values_are_those_of_plain_jax(name, wanted, order, method, cost_model):
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    x, w, a, b = arrays((4, 40, 128), (128, 203), (128, 8), (8, 203))
    layer = [jnp.asarray(array, jnp.bfloat16) for array in (x, w / 16, a / 16, b / 4, -0.75)]
    arguments = *layer, losses.labels_for((4, 40), 203)
    plain = jax.value_and_grad(loss_for(name), WANTED[wanted])
    if order == "fuse of grad":
        fused = fuse(plain, take=lambda gemm: True)
        assert softmax_kernels(fused, *arguments)[0].k > 128
    else:
        fused = jax.value_and_grad(fuse(loss_for(name), take=lambda gemm: True), WANTED[wanted])
    actual, exact = jax.jit(fused)(*arguments), in_float64(plain, *arguments)
    for result, expected in zip(*map(jax.tree.leaves, (actual, exact)), strict=True):
        assert error(result, expected) < 2**-6


def test_a_few_tokens_are_not_worth_a_copy_of_the_weights():
    step = fuse(jax.value_and_grad(loss_for("a large scale"), (0, 2, 3)))
    assert not softmax_kernels(step, *stand_ins(512, width=4096))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("words", [None, "model"])
def test_sharded_tokens_and_words(kind, words):
    types = (getattr(jax.sharding.AxisType, kind),) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])
    x, w, a, b = arrays((4, 40, 128), (128, 208), (128, 8), (8, 208))
    layer = [jnp.asarray(array, jnp.bfloat16) for array in (x, w / 16, a / 16, b / 4, 1)]
    labels = losses.labels_for((4, 40), 208)

    def loss(x, w, a, b, scale):
        logits = LOGITS["a small scale"](x, w, a, b, scale).astype(np.float32)
        return losses.with_one_hot_labels(logits, labels).mean()

    plain = jax.value_and_grad(loss, (0, 2, 3))
    expected = jax.jit(plain)(*layer)
    with jax.set_mesh(mesh):
        specs = [jax.P("data"), jax.P(None, words), jax.P(), jax.P(None, words), jax.P()]
        layer, fused = jax.device_put(layer, specs), fuse(plain, take=lambda gemm: True)
        # Over Auto axes nothing says how the factors lie, so sums are not joined.
        assert kind == "Auto" or softmax_kernels(fused, *layer)[0].k > 128
        assert error(jax.jit(fused)(*layer), expected) < 2**-6
