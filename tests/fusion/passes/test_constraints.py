"""fuse finds a head through sharding constraints and names, and shards it as they ask."""

import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.lax import with_sharding_constraint as constrain
from jax.sharding import AxisType, NamedSharding, reshard
from jax.sharding import PartitionSpec as P

from jax_cutlass import explain
from jax_cutlass._primitive.lowering import custom_call
from tests.fusion.checks import check_fused
from tests.fusion.passes.heads import ORDERS, statistics_of, take_all
from tests.lowered import collectives
from tests.oracle import arrays, assert_close, loss
from tests.primitive.meshes import compile_on, make_mesh, place
from tests.statistics import losses

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 32, 8, 160
LAYER = arrays((BATCH, LENGTH, WIDTH), (WIDTH, VOCABULARY))
LABELS = losses.labels_for((BATCH, LENGTH), VOCABULARY)
LOGITS = P("data", None, "model")
RULES = [("batch", "data"), ("vocabulary", "model")]


def as_maxtext(layer, put=constrain):
    logits = checkpoint_name(put(jnp.matmul(*layer), LOGITS), "logits")
    targets = put(jax.nn.one_hot(LABELS, VOCABULARY), LOGITS)
    return loss(put(losses.with_rule(logits, targets, 0.01)[0], P("data")))


def with_flax(layer):
    logits = jnp.matmul(*layer)[:, :-1].reshape(-1, VOCABULARY)
    logits = nn.with_logical_constraint(logits, ("batch", "vocabulary"), RULES)
    return loss(losses.with_integer_labels(logits, LABELS[:, 1:].reshape(-1)))


def with_two_that_disagree(layer):
    logits = constrain(2 * constrain(jnp.matmul(*layer), LOGITS), P(None, "model"))
    return loss(losses.taken(logits, LABELS))


def step_of(transformed):
    return lambda *layer: transformed(layer)


def check_on(mesh, scalar, order, specs):
    """Checks values and that there is a head. Returns the program, its results and JAX's."""
    step = step_of(ORDERS[order](scalar))
    compiled, actual = compile_on(mesh, step, LAYER, specs)
    _, expected = compile_on(mesh, step_of(jax.value_and_grad(scalar)), LAYER, specs)
    assert_close(actual, expected, 4e-3)
    with jax.set_mesh(mesh):
        assert statistics_of(step, *place(mesh, LAYER, specs))
    return compiled, actual, expected


def assert_sharded_alike(actual, expected):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)


FACTORS = {
    "replicated": [P(), P()],
    "fully sharded": [P("data", None, "model"), P("data", "model")],
}


@pytest.mark.parametrize("scalar", [as_maxtext, with_flax])
@pytest.mark.parametrize("factors", list(FACTORS))
@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.every_jax
@pytest.mark.sweep
def test_each_device_gets_its_tokens_and_words(scalar, factors, order, way, emulator):
    mesh = make_mesh(AxisType.Auto)
    with mock.patch.object(custom_call, "recipe_for", wraps=custom_call.recipe_for) as recipe_for:
        compiled, actual, expected = check_on(mesh, scalar, order, FACTORS[factors])
    assert_sharded_alike(actual, expected)
    problems = [call.args[0] for call in recipe_for.call_args_list]
    shard = BATCH * LENGTH * VOCABULARY // mesh.size
    assert max(each.m * each.n * each.k for each in problems) == shard * WIDTH
    assert max(collectives(compiled).values()) < shard


@pytest.mark.parametrize("order", list(ORDERS))
def test_the_first_constraint_wins(order):
    compiled, *_ = check_on(make_mesh(AxisType.Auto), with_two_that_disagree, order, [P(), P()])
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.every_jax
@pytest.mark.sweep
def test_explicit_axes(order, emulator):
    scalar, specs = functools.partial(as_maxtext, put=reshard), [P("data"), P(None, "model")]
    compiled, actual, expected = check_on(make_mesh(AxisType.Explicit), scalar, order, specs)
    assert_sharded_alike(actual, expected)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.sweep
def test_a_mesh_of_one_device(order, kernels):
    mesh = jax.make_mesh((1, 1), ("data", "model"), (AxisType.Auto,) * 2)
    check_on(mesh, as_maxtext, order, [P(), P()])


def test_returned_logits_keep_their_sharding():
    def function(x, w):
        logits = constrain(x @ w, LOGITS)
        return losses.taken(logits, LABELS), logits

    mesh = make_mesh(AxisType.Auto)
    actual, expected = (
        compile_on(mesh, own, LAYER, [P(), P()])[1] for own in (take_all(function), function)
    )
    assert_close(actual, expected, 2e-3)
    assert_sharded_alike(actual, expected)


def test_decoding_does_not_gather_the_weights():
    greedy = take_all(lambda x, w: constrain(x[0, :2] @ w, P()).argmax(-1))
    compiled, words = compile_on(make_mesh(AxisType.Auto), greedy, LAYER, [P(), P(None, "model")])
    assert_close(words, (LAYER[0][0, :2] @ LAYER[1]).argmax(-1))
    assert sum(collectives(compiled).values()) < LAYER[1].size


def test_outside_jit_with_arrays_from_before_the_mesh():
    def function(x, w):
        return jax.nn.logsumexp(constrain(x @ w, LOGITS), -1)

    layer = list(map(jnp.asarray, LAYER))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        assert statistics_of(take_all(function), *layer)
        assert_close(take_all(function)(*layer), function(*layer), 2e-3)


@pytest.mark.parametrize(
    "logits",
    [
        lambda x, w: constrain(x @ w[:, 1:], LOGITS),
        lambda x, w: constrain((x.reshape(-1, WIDTH) @ w).reshape(4, 32, -1), P("data", "model")),
    ],
    ids=["uneven", "inside a merged axis"],
)
def test_a_sharding_that_kernels_cannot_follow_is_left_to_xla(logits):
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        assert not statistics_of(take_all(lambda *a: losses.taken(logits(*a), LABELS)), *LAYER)


@pytest.mark.parametrize(("words", "is_found"), [(36, False), (42, True)], ids=["to 40", "to 48"])
@pytest.mark.parametrize("order", list(ORDERS))
def test_three_devices_must_divide_the_padding_too(words, is_found, order):
    def scalar(layer):
        return losses.taken(constrain(jnp.matmul(*layer), LOGITS), LABELS % words).sum()

    with jax.set_mesh(make_mesh(AxisType.Auto, shape=(2, 3))):
        found = statistics_of(ORDERS[order](scalar), (LAYER[0], LAYER[1][:, :words]))
    assert bool(found) == is_found


def test_a_name_stays_where_a_policy_may_look_for_it():
    def scalar(x, w):
        return losses.taken(checkpoint_name(x @ w, "logits"), LABELS).sum()

    policy = jax.checkpoint_policies.save_only_these_names("logits")
    saving = functools.partial(jax.checkpoint, policy=policy)
    assert statistics_of(jax.grad(take_all(scalar)), *LAYER)
    for function in [take_all(saving(scalar)), saving(take_all(scalar))]:
        assert len(explain(jax.grad(function), *LAYER)) == 2


@pytest.mark.parametrize(
    ("shape", "first", "second", "is_fused"),
    [
        ((1, 1), P("data"), P(), True),
        ((2, 4), LOGITS, LOGITS, True),
        ((2, 4), P("data"), LOGITS, False),
        ((2, 4), LOGITS, P("model", "data"), False),
    ],
    ids=["one device", "all devices", "some devices", "two that disagree"],
)
@pytest.mark.every_jax
def test_an_epilogue_goes_on_through_a_constraint_that_gathers_nothing(
    shape, first, second, is_fused, always
):
    def function(x, w):
        return constrain(jnp.tanh(constrain(constrain(x @ w, first) + 1, second)), LOGITS)

    with jax.set_mesh(make_mesh(AxisType.Auto, shape=shape)):
        assert (
            check_fused(function, *LAYER).sharding.spec == jax.jit(function)(*LAYER).sharding.spec
        )
        assert ("tanh" in explain(take_all(function), *LAYER)[0].operations) == is_fused


@pytest.mark.parametrize("after", [jnp.tanh, functools.partial(jax.nn.logsumexp, axis=-1)])
def test_a_constraint_still_chooses_the_device(after):
    device = jax.devices("cpu")[3]
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,), devices=[device])
    fused = take_all(lambda x, w: after(constrain(x @ w, NamedSharding(mesh, P()))))
    assert jax.jit(fused)(*LAYER).devices() == {device}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rows", [P(None, "data"), P(None, None, "data")], ids=["length", "width"])
def test_a_head_whose_logits_are_sharded_unlike_its_factor(rows, order):
    def scalar(layer):
        logits = jnp.einsum("btk,kn->btn", *layer, out_sharding=P("data"))
        targets = 0.9 * jax.nn.one_hot(LABELS, VOCABULARY) + 0.1 / VOCABULARY
        return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean()

    check_on(make_mesh(AxisType.Explicit, shape=(2, 1)), scalar, order, [rows, P()])
