"""A chain runs on each device's own heads and sequences, and is refused where it could not."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.chains.checks import normal
from tests.fusion.chains.checks import (
    check,
    check_training,
    count_kernels,
    only_chains,
    reasons,
    with_gradients,
)
from tests.fusion.chains.spellings import SHAPES, SPELLINGS, by_hand

pytestmark = pytest.mark.usefixtures("chaining")

HEADS_APART = jax.P("data", None, "model")
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])


def placed(mesh, *specs):
    pairs = zip(normal(*SHAPES), specs, strict=True)
    return [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in pairs]


def constrained(mesh, spec):
    def constrain(array):
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    return by_hand(lambda scores: constrain(jax.nn.softmax(constrain(scores))))


def exact_for(function):
    return jax.jit(with_gradients(function))(*(x.astype("float32") for x in normal(*SHAPES)))


@pytest.mark.parametrize(
    "spec", [jax.P("data", "model"), jax.P("data"), jax.P("data", None, "model")]
)
def test_constraints_on_the_scores_move_to_the_arrays_around_the_kernels(spec):
    mesh = mesh_of(AxisType.Auto)
    arguments = placed(mesh, *[jax.P("data")] * 3)
    check_training(constrained(mesh, spec), *arguments, exact=exact_for(by_hand(jax.nn.softmax)))


def test_sharded_heads_need_no_communication(emulator):
    mesh = mesh_of(AxisType.Auto)
    step = only_chains(with_gradients(constrained(mesh, jax.P("data", "model"))))
    text = jax.jit(step).lower(*placed(mesh, *[HEADS_APART] * 3)).compile().as_text()
    assert text.count("custom-call(") == 3
    assert [name for name in COLLECTIVES if name in text] == []


def test_a_softmax_across_devices_is_refused():
    mesh = mesh_of(AxisType.Auto)
    attention = constrained(mesh, jax.P("data", None, None, "model"))
    arguments = placed(mesh, *[jax.P("data")] * 3)
    assert count_kernels(only_chains(attention), *arguments) == 0
    assert reasons(only_chains(attention), *arguments) == {"the axis of its softmax is sharded"}


@pytest.mark.parametrize("name", ["jax, causal", "flax, masked", "heads first"])
@pytest.mark.parametrize("queries", [HEADS_APART, jax.P("data", "model")])
def test_explicit_axes(name, queries):
    mesh, attention = mesh_of(AxisType.Explicit), SPELLINGS[name]
    with jax.set_mesh(mesh):
        keys = HEADS_APART if queries == HEADS_APART else jax.P("data")
        arguments = placed(mesh, queries, keys, keys)

        def step(q, k, v):
            result, pull_back = jax.vjp(attention, q, k, v)
            return result, pull_back(jnp.cos(q))

        exact = jax.jit(step)(*(x.astype("float32") for x in arguments))
        check(only_chains(step), step, *arguments, kernels=3, exact=jax.device_get(exact))


@pytest.mark.parametrize("name", ["heads in the batch", "windows", "one matrix"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_reshaped_scores_keep_their_shards(emulator, kind, name):
    def step(q, k, v):
        result, pull_back = jax.vjp(SPELLINGS[name], q, k, v)
        return result, pull_back(jnp.cos(q))

    exact = jax.device_get(jax.jit(step)(*(x.astype("float32") for x in normal(*SHAPES))))
    with jax.set_mesh(mesh := mesh_of(kind)):
        arguments = placed(mesh, *[jax.P("data")] * 3)
        check(only_chains(step), step, *arguments, kernels=3, exact=exact)
        text = jax.jit(only_chains(step)).lower(*arguments).compile().as_text()
    assert [collective for collective in COLLECTIVES if collective in text] == []


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (jax.P("data"), set()),
        (jax.P(("data", "model")), {"reshape divides an axis across its shards"}),
    ],
)
def test_a_constraint_on_merged_axes_must_suit_the_outermost(spec, expected):
    mesh = mesh_of(AxisType.Auto)

    def weigh(scores):
        merged = jax.lax.collapse(scores, 0, 2)
        merged = jax.lax.with_sharding_constraint(merged, NamedSharding(mesh, spec))
        return jax.nn.softmax(merged).reshape(scores.shape)

    attention, arguments = by_hand(weigh), placed(mesh, *[jax.P("data")] * 3)
    assert reasons(only_chains(attention), *arguments) == expected
    exact = exact_for(by_hand(jax.nn.softmax))
    check_training(attention, *arguments, kernels=0 if expected else 3, exact=exact)


@pytest.mark.parametrize("name", ["jax, causal", "one matrix"])
def test_a_step_inside_shard_map(name):
    mesh = mesh_of(AxisType.Auto)

    def step(q, k, v):
        result, pull_back = jax.vjp(SPELLINGS[name], q, k, v)
        return result, pull_back(jnp.cos(q))

    mapped = jax.shard_map(step, mesh=mesh, in_specs=HEADS_APART, out_specs=HEADS_APART)
    exact = jax.jit(step)(*(x.astype("float32") for x in normal(*SHAPES)))
    check(only_chains(mapped), mapped, *placed(mesh, *[HEADS_APART] * 3), kernels=3, exact=exact)


def test_explicit_axes_beside_manual_ones():
    heads = jax.P(None, None, "model")
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        attention = SPELLINGS["heads first"]
        local = jax.shard_map(attention, in_specs=heads, out_specs=heads, axis_names={"model"})
        arguments = placed(mesh, *[HEADS_APART] * 3)
        exact = jax.device_get(jax.jit(local)(*(x.astype("float32") for x in arguments)))
        check(only_chains(local), local, *arguments, kernels=1, exact=exact)
