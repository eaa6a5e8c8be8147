"""fuse finds statistics of rows in unedited code, in both orders with grad."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import check_jaxpr

from jax_cutlass import dot_general, explain, fuse
from jax_cutlass._fusion.pricing import choice
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import check_fused, halves, ours
from tests.fusion.passes.heads import ORDERS, statistics_of, take_all
from tests.kernels.harness import integers
from tests.oracle import arrays, assert_close, in_float64, loss
from tests.statistics import losses

LABELS = losses.labels_for(12, 21)
LAYER = arrays((12, 16), (16, 21), (21,))


@pytest.fixture
def stored_product(cost_model):
    cost_model.assume("softmax", least_work_to_store=0)


def check(scalar, order, *arguments, tolerance=2e-3):
    """Checks values and gradients, and that a kernel has the softmax. Returns the large GEMMs."""

    def of_tuple(arguments):
        return scalar(*arguments)

    step = ORDERS[order](of_tuple)
    traced = jax.jit(step).trace(arguments)
    check_jaxpr(traced.jaxpr.jaxpr)
    exact = in_float64(jax.value_and_grad(of_tuple), arguments)
    assert_close(traced.lower().compile()(arguments), exact, tolerance)
    gemms = [gemm for gemm in explain(step, arguments) if min(gemm.m, gemm.n, gemm.k) > 2]
    assert {"reduce_sum_exp", "exp_difference"} & set(gemms[0].operations)
    assert all(gemm.kernel != "xla" for gemm in gemms)
    return gemms


@pytest.mark.parametrize("spelling", losses.SPELLINGS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_spellings(spelling, order, way):
    gemms = check(lambda x, w, b: loss(spelling(x @ w + b, jnp.asarray(LABELS))), order, *LAYER)
    assert len(gemms) == (3 if way == "stored" and spelling is not losses.both_axes else 4)


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.parametrize(
    "around", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "checkpoint"]
)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_loss_with_a_custom_vjp(order, around, way):
    def scalar(x, w, b):
        z, labels = shifted(x @ w + b, jnp.arange(15).reshape(3, 5) * 4 % 21)
        return loss(losses.with_custom_vjp(z, labels)) + (z.argmax(-1) == labels).mean()

    gemms = check(around(scalar), order, *arrays((3, 5, 16), (16, 21), (21,)))
    assert len(gemms) == (3 if way == "stored" else 4) + (around is jax.checkpoint)


def shifted(z, tokens):
    return z[:, :-1], tokens[:, 1:]


def flattened(z, tokens):
    return z.reshape(-1, z.shape[-1]), tokens.reshape(-1)


REGROUPINGS = {
    "shifted": shifted,
    "without a prompt": lambda z, tokens: (z[1:, 2:], tokens[1:, 2:]),
    "flattened": flattened,
    "shifted and flattened": lambda z, tokens: flattened(*shifted(z, tokens)),
    "flattened and cut": lambda z, tokens: tuple(x[3:] for x in flattened(z, tokens)),
    "regrouped": lambda z, tokens: (z.reshape(5, 3, -1), tokens.reshape(5, 3)),
    "capped and shifted": lambda z, tokens: shifted(3 * jnp.tanh(z / 3), tokens),
    "padded vocabulary": lambda z, tokens: (z[..., :19], tokens),
    "temperature of each row": lambda z, tokens: (
        z[:, 1:] / (1 + tokens[:, 1:, None]),
        tokens[:, 1:],
    ),
}


@pytest.mark.parametrize("regrouping", list(REGROUPINGS))
@pytest.mark.parametrize("spelling", [losses.with_integer_labels, losses.times_one_hot])
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_slices_and_reshapes(regrouping, spelling, order, way):
    tokens = losses.labels_for((3, 5), 19)

    def scalar(x, embedding):
        logits = jnp.einsum("btd,vd->btv", x, embedding)
        return loss(spelling(*REGROUPINGS[regrouping](logits, jnp.asarray(tokens))))

    gemms = check(scalar, order, *arrays((3, 5, 16), (24, 16)))
    assert len(gemms) == (3 if way == "stored" else 4)


def by_labels(z):
    pairs = jnp.arange(len(z))
    return (losses.with_integer_labels(z, pairs) + losses.with_integer_labels(z.T, pairs)).mean()


def by_diagonals(z):
    return -sum(jnp.diag(jax.nn.log_softmax(z, axis)).mean() for axis in (0, 1))


def by_identity(z):
    return -(jnp.eye(len(z)) * (jax.nn.log_softmax(z, 0) + jax.nn.log_softmax(z, 1))).sum()


def one_way(z):
    return (jax.nn.logsumexp(z, -1) - jnp.diagonal(z)).mean()


@pytest.mark.parametrize("spelling", [by_labels, by_diagonals, by_identity, one_way])
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_contrastive_loss_with_a_learned_temperature(spelling, order, way):
    def scalar(images, texts, scale):
        return spelling(jnp.exp(scale) * (images @ texts.T))

    assert len(check(scalar, order, *arrays((12, 16), (12, 16), ()))) <= 4


@pytest.mark.parametrize("spelling", [by_labels, by_diagonals, by_identity])
@pytest.mark.parametrize("pairs", [16, 13])
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_a_contrastive_loss_in_bfloat16_stores_its_product(spelling, pairs, order, stored_product):
    def scalar(images, texts, scale):
        return spelling(jnp.exp(scale) * (images @ texts.T).astype(jnp.float32))

    # Their products are exact in bfloat16.
    towers = [integers((pairs, 16), jnp.bfloat16, seed) / 4 for seed in range(2)]
    towers = [tower.astype(jnp.bfloat16) for tower in towers]
    assert len(check(scalar, order, *towers, np.float32(0.3), tolerance=2**-6)) == 3


@pytest.mark.parametrize("order", list(ORDERS))
def test_a_stored_product_with_huge_logits(order, stored_product, kernels):
    """Each softmax is one-hot, so the gradient does not depend on how the scale is rounded."""
    images = np.diag(np.linspace(1, 2, 16)).astype(jnp.bfloat16)

    def scalar(images, texts):
        return by_labels((images @ texts.T).astype(jnp.float32) * 1.2345e12)

    assert len(check(scalar, order, images, images[::-1], tolerance=2**-6)) == 3


def test_a_stored_product_under_other_transformations(stored_product):
    def scalar(x):
        return by_labels((x @ jnp.sin(x).T).astype(jnp.float32))

    x = (arrays((2, 13, 16))[0] / 2).astype(jnp.bfloat16)
    for transform in [
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: lambda x: jax.jvp(jax.grad(f), (x[0],), (x[1],)),
        lambda f: lambda x: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2))(x[0]),
        lambda f: lambda x: jax.grad(jax.checkpoint(f))(x[0]),
    ]:
        actual = jax.jit(transform(take_all(scalar)))(x)
        assert_close(actual, in_float64(transform(scalar), x), 2**-5)


def test_a_gradient_that_follows_counts_for_the_gain():
    def scalar(images, texts):
        return by_labels((images @ texts.T).astype(jnp.float32) / 0.07)

    tower = jax.ShapeDtypeStruct((16384, 768), jnp.bfloat16)
    inside, outside = (
        explain(step, tower, tower)[0].gain
        for step in [fuse(jax.value_and_grad(scalar, (0, 1))), jax.grad(fuse(scalar), (0, 1))]
    )
    assert inside == pytest.approx(outside, rel=0.1)


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.parametrize(
    "logits",
    [
        lambda x, w: (x @ w).astype(jnp.float32),
        lambda x, w: jnp.dot(x, w, preferred_element_type=jnp.float32),
        lambda x, w: x @ w,
    ],
    ids=["cast", "preferred", "bfloat16"],
)
@pytest.mark.sweep
def test_bfloat16(logits, order, way):
    def scalar(x, w):
        return losses.with_integer_labels(logits(x, w), LABELS).mean()

    layer = arrays((12, 16), (16, 21), dtype=jnp.bfloat16)
    for gemm in check(scalar, order, *layer, tolerance=2**-6):
        assert set(gemm.operand_dtypes) == {"bfloat16"}


def mean_loss(x, w, labels):
    return losses.with_integer_labels((x @ w).astype(jnp.float32), labels).mean()


def agrees(function, *arguments, tolerance=2e-3):
    """With every dot taken. Returns the statistics that kernels compute."""
    assert_close(jax.jit(take_all(function))(*arguments), jax.jit(function)(*arguments), tolerance)
    return statistics_of(take_all(function), *arguments)


def accumulated(x, w):
    def add(total, batch):
        return total + jax.grad(mean_loss, 1)(batch, w, LABELS), None

    return jax.lax.scan(add, jnp.zeros_like(w), jnp.stack([x, -x]))[0]


def with_logits(x, w):
    return mean_loss(x, w, LABELS), x @ w


def with_entropy(x, w):
    logs = jax.nn.log_softmax(x @ w)
    return losses.taken(x @ w, LABELS).mean() + (jnp.exp(logs) * logs).sum(-1).mean()


def only_the_pick_counts(x, w):
    z = x @ w
    return (0 * jax.nn.logsumexp(z, -1) + z[jnp.arange(12), LABELS]).sum()


def two_heads(x, w):
    return mean_loss(x, w, LABELS) * mean_loss(jnp.sin(x), w[::-1], LABELS[::-1])


PROGRAMS = {
    "grad alone": jax.grad(lambda x, w: mean_loss(x, w, LABELS), (0, 1)),
    "frozen weights": jax.grad(lambda x, w: mean_loss(x, w, LABELS)),
    "checkpoint": jax.value_and_grad(jax.checkpoint(lambda x, w: mean_loss(x, w, LABELS)), (0, 1)),
    "scan": accumulated,
    "vmap": lambda x, w: jax.vmap(jax.grad(mean_loss, 1), (0, None, None))(
        jnp.stack([x, -x]), w, LABELS
    ),
    "logits returned": jax.value_and_grad(with_logits, (0, 1), has_aux=True),
    "two heads": jax.value_and_grad(two_heads, (0, 1)),
    "vocabulary first": jax.grad(lambda x, w: losses.taken((w.T @ x.T).T, LABELS).sum(), (0, 1)),
    "one matrix twice": jax.grad(lambda x, w: by_labels(x @ x.T)),
    "labels beyond the edge": jax.value_and_grad(
        lambda x, w: losses.with_one_hot_labels(x @ w, 3 * LABELS - 9).sum(), (0, 1)
    ),
    "soft labels": jax.grad(
        lambda x, w: -(jax.nn.log_softmax(x @ w) * jnp.cos(x[:, :1] * w[0])).sum(), (0, 1)
    ),
    "zero cotangent of the sum": jax.grad(only_the_pick_counts, (0, 1)),
}


@pytest.mark.parametrize("name", list(PROGRAMS))
@pytest.mark.sweep
def test_programs_around_a_head(name, way):
    assert agrees(PROGRAMS[name], *LAYER[:2])


def by_hand(x, w):
    z = x @ w
    peak = z.max(-1, keepdims=True)
    return (jnp.log(jnp.exp(z - peak).sum(-1)) + peak[:, 0]).sum()


OTHERS = {
    "attention": lambda x, w: jax.nn.softmax(x @ w) @ w.T,
    "probabilities returned": lambda x, w: (mean_loss(x, w, LABELS), jax.nn.log_softmax(x @ w)),
    "entropy": jax.value_and_grad(with_entropy, (0, 1)),
    "a maximum's gradient": jax.grad(by_hand, (0, 1)),
    "two picks a row": lambda x, w: jnp.take_along_axis(x @ w, np.stack([LABELS] * 2, 1), 1),
    "rows out of order": lambda x, w: jax.nn.log_softmax(x @ w)[np.arange(12)[::-1], LABELS],
    "every other row": lambda x, w: losses.taken((x @ w)[::2], LABELS[::2]),
    "variance": lambda x, w: jnp.exp(x @ w + 8).var(-1),
}


@pytest.mark.parametrize("name", list(OTHERS))
def test_programs_that_only_resemble_one(name, way):
    agrees(OTHERS[name], *LAYER[:2])


@pytest.mark.parametrize("name", ["grad alone", "logits returned"])
def test_a_fused_gradient_can_be_differentiated_again(name, way):
    def second(function):
        return jax.jit(jax.grad(lambda own: loss(function(*own))))(LAYER[:2])

    assert_close(second(take_all(PROGRAMS[name])), second(PROGRAMS[name]), 2e-3)


def test_greedy_decoding_breaks_ties_as_bfloat16_does():
    """257 rounds to 256, so the first column wins."""
    x, w = np.ones((2, 2), jnp.bfloat16), np.array([[256, 256, 0], [0, 1, 0]], jnp.bfloat16)
    greedy = take_all(lambda x, w: (x @ w).argmax(-1))
    assert statistics_of(greedy, x, w) == {"reduce_argmax"}
    assert list(greedy(x, w)) == [0, 0]


def test_take_can_decline_any_of_a_heads_dots():
    step = PROGRAMS["grad alone"]
    for shape in [(12, 21, 16), (12, 16, 21)]:
        fused = fuse(step, take=lambda gemm, shape=shape: (gemm.m, gemm.n, gemm.k) != shape)
        assert not statistics_of(fused, *LAYER[:2])
        assert len(ours(fused, *LAYER[:2])) == 2


def test_a_small_head_is_left_to_xla():
    check_fused(PROGRAMS["grad alone"], *LAYER[:2], kernels=0)


@pytest.mark.parametrize(
    "function",
    [
        fuse(PROGRAMS["grad alone"]),
        jax.grad(fuse(lambda x, w: mean_loss(x, w, LABELS))),
        jax.grad(fuse(lambda x, w: losses.with_custom_vjp(x @ w, LABELS)[0].sum())),
        fuse(lambda x, w: (x @ w).argmax(-1), take=lambda gemm: None),
    ],
    ids=["fuse of grad", "grad of fuse", "custom_vjp", "argmax"],
)
def test_a_declined_head_is_not_said_to_stop_anywhere(function):
    assert explain(function, *LAYER[:2])[0].reason == choice.NO_GAIN


X, W = halves((16384, 768), (768, 50304))
TARGETS = jax.ShapeDtypeStruct((16384,), jnp.int32)


def test_an_explicit_product_is_extended_too():
    def scalar(x, w, labels):
        logits = dot_general(x, w, (((1,), (0,)), ((), ())))
        return losses.taken(logits.astype(jnp.float32), labels).mean()

    step = fuse(jax.value_and_grad(scalar, (0, 1)))
    assert statistics_of(step, X, W, TARGETS) == {"exp_difference"}


@needs_xla_for_gpus
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="measured from JAX 0.11 on")
@pytest.mark.parametrize("order", ["fuse of grad", "grad of fuse"])
@pytest.mark.parametrize("vocabulary", [50304, 50257])
def test_a_step_keeps_one_16_bit_array_and_never_copies_it(order, vocabulary):
    gradient = functools.partial(jax.value_and_grad, argnums=(0, 1))
    step = fuse(gradient(mean_loss)) if order == "fuse of grad" else gradient(fuse(mean_loss))
    compiled = compile_for_h100(step, X, *halves((768, vocabulary)), TARGETS)
    logits = 16384 * vocabulary
    # The forward kernel stands once more in the loop that mends a wrong guess.
    assert compiled.calls == 4
    assert compiled.copies(logits) == []
    assert compiled.temporary_bytes < 1.1 * 2 * logits


@needs_xla_for_gpus
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="measured from JAX 0.11 on")
@pytest.mark.parametrize("loss", [losses.times_one_hot, losses.with_custom_vjp])
def test_a_soft_cap_keeps_two_16_bit_arrays_where_xla_has_one_in_float32_too(loss):
    def scalar(x, w, labels):
        capped = 30 * jnp.tanh((x @ w).astype(jnp.float32) / 30)
        return sum(own.mean() for own in jax.tree.leaves(loss(capped, labels)))

    step, logits = jax.value_and_grad(scalar, (0, 1)), 16384 * 50304
    assert compile_for_h100(step, X, W, TARGETS).temporary_bytes >= 6 * logits
    assert compile_for_h100(fuse(step), X, W, TARGETS).temporary_bytes < 1.05 * 4 * logits


@needs_xla_for_gpus
def test_a_nearest_centre_keeps_no_distances():
    def nearest(x, centres):
        norms = jnp.square(centres.astype(jnp.float32)).sum(-1)
        return jnp.argmin(norms - 2 * jnp.dot(x, centres.T, preferred_element_type="float32"), -1)

    compiled = compile_for_h100(fuse(nearest), *halves((131072, 128), (8192, 128)))
    assert compiled.temporary_bytes < 0.02 * 4 * 131072 * 8192
