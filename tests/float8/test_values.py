"""What `fuse(float8=...)` computes, under every transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import cutlass_gemm, explain, fuse, ragged_dot
from tests.float8.checks import every_dot, normal
from tests.fusion.checks import error, gelu_mlp, with_pullback
from tests.kernels.groups import exact_gradients
from tests.kernels.harness import assert_matches, integers, recording, run
from tests.lowered import collectives


def exact(function, *arguments):
    wide = [x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arguments]
    with jax.default_matmul_precision("highest"):
        return jax.jit(function)(*wide)


def count_in_float8(function, *arguments):
    return sum(g.operand_dtypes[0] == "float8_e4m3fn" for g in explain(function, *arguments))


def check(fused, plain, arguments, count, most=0.07):
    """Each result is as far from the truth as float8 puts it."""
    assert count_in_float8(fused, *arguments) == count
    results, right = jax.jit(fused)(*arguments), exact(plain, *arguments)
    assert jax.tree.map(lambda x: x.dtype, results) == jax.tree.map(
        lambda x: x.dtype, jax.eval_shape(plain, *arguments)
    )
    errors = list(map(error, jax.tree.leaves(results), jax.tree.leaves(right)))
    assert 0.005 < max(errors) < most


def swiglu(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def swiglu_data(tokens=(2, 72), width=136, hidden=160):
    x, w = (*tokens, width), (width, hidden)
    cotangent, x, *weights = normal(x, x, w, w, w[::-1])
    return [cotangent, 12 * x, *weights]


def test_a_gated_layer_on_the_kernels(kernels):
    step, data = with_pullback(swiglu), swiglu_data()
    with recording() as launches:
        check(every_dot(step), step, data, 8)
    names = [launch.source.kernel_name for launch in launches]
    # One serves the gate's two weights, and one both halves of its gradient.
    assert names.count("jax_cutlass_quantize") == 6
    # The weights need scales along both axes.
    assert names.count("jax_cutlass_scales") == 2


ORDERS = {
    "fuse(grad)": lambda f: every_dot(with_pullback(f)),
    "grad(fuse)": lambda f: with_pullback(every_dot(f)),
    "grad(jit(fuse))": lambda f: with_pullback(jax.jit(every_dot(f))),
    "fuse(grad(fuse))": lambda f: fuse(with_pullback(every_dot(f))),
}


@pytest.mark.every_jax
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.sweep
def test_every_order_has_all_products_in_float8(order):
    step, data = ORDERS[order](swiglu), swiglu_data()
    gemms = explain(step, *data)
    assert sum(len(gemm.operand_dtypes) - 1 for gemm in gemms) == 9
    check(step, with_pullback(swiglu), data, len(gemms))


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("order", ["fuse(grad)", "grad(fuse)"])
def test_layers_under_scan(order, around):
    def model(x, *stacks):
        return jax.lax.scan(around(lambda x, w: (gelu_mlp(x, *w), None)), x, stacks)[0]

    data = normal((64, 128), (64, 128), (2, 128, 144), (2, 144), (2, 144, 128), (2, 128))
    step = ORDERS[order](model)
    check(step, with_pullback(model), data, len(explain(step, *data)))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.sweep
def test_vmap(axes, is_inside):
    shapes = [
        (3, *own) if axis == 0 else own
        for own, axis in zip([(24, 40), (40, 16)], axes, strict=True)
    ]
    plain = with_pullback(jax.vmap(jnp.matmul, axes))
    fused = every_dot(plain) if is_inside else with_pullback(jax.vmap(every_dot(jnp.matmul), axes))
    check(fused, plain, normal((3, 24, 16), *shapes), 3, 0.05)


@pytest.mark.parametrize(
    "formula", ["btd,dhk->bthk", "bthk,hkd->btd", "bhtk,hkd->btd", "bthk,khd->dbt", "d,dt->t"]
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.sweep
def test_any_axes(formula, dtype):
    sizes, (inputs, result) = {"b": 2, "t": 30, "d": 20, "h": 3, "k": 50}, formula.split("->")
    shapes = [[sizes[x] for x in own] for own in (result, *inputs.split(","))]
    step = with_pullback(functools.partial(jnp.einsum, formula))
    check(every_dot(step), step, normal(*shapes, dtype=dtype), 3 if len(result) > 1 else 2, 0.06)


@pytest.mark.parametrize("dot", [jax.lax.ragged_dot, ragged_dot], ids=["lax", "ours"])
def test_experts(kernels, dot):
    def layer(dot):
        return with_pullback(lambda x, w: dot(x, w, np.array([70, 0, 41], np.int32)))

    data = normal((120, 48), (120, 144), (3, 144, 48))
    check(every_dot(layer(dot)), layer(jax.lax.ragged_dot), data, 3, 0.05)


@pytest.mark.parametrize(
    "sizes", [[70, 0, 41, 200], [0, 128, 256, 1], [0, 0, 0, 0], [3, 2, 1, 500]]
)
def test_the_gradient_of_experts_weights_sums_only_their_own_rows(kernels, sizes):
    def gradient(w, x, cotangent, sizes):
        return jax.vjp(lambda w: jax.lax.ragged_dot(x, w, sizes), w)[1](cotangent)[0]

    # float8 holds these exactly, at any scale that takes 1 or 2 to its greatest value.
    x, cotangent = (integers((400, n), "bfloat16", largest=2) for n in (136, 48))
    x[sum(sizes) :], cotangent[sum(sizes) :] = np.nan, 1e30
    w, sizes = np.zeros((4, 136, 48), x.dtype), np.int32(sizes)
    with recording() as launches:
        actual = run(every_dot(gradient), w, x, cotangent, sizes)
    assert any("Trimmed<" in launch.source.text for launch in launches)
    assert_matches(actual, exact_gradients(x, w, sizes, cotangent)[1], tolerance=1e-3)


def test_our_own_call_keeps_its_epilogue():
    def layer(x, w, bias):
        return cutlass_gemm(x, w, bias=bias, epilogue=lambda z: (jnp.tanh(z), z.max(0)))

    check(every_dot(layer), layer, normal((40, 144), (144, 48), (48,)), 1, 0.05)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("specs", [("d", None, None), ("d", "d", None), (None, None, "d")], ids=str)
@pytest.mark.sweep
def test_sharding(emulator, kind, specs):
    """Of the batch, the weights' width, and their hidden axis."""
    batch, width, hidden = specs
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])

    def layer(x, up, down):
        wanted = {"out_sharding": jax.P(batch)} if kind == AxisType.Explicit else {}
        return jnp.dot(jax.nn.gelu(x @ up), down, **wanted)

    data = normal((2, 40, 48), (2, 40, 48), (48, 80), (80, 48))
    right = exact(with_pullback(lambda x, up, down: jax.nn.gelu(x @ up) @ down), *data)
    places = [jax.P(batch)] * 2 + [jax.P(width, hidden), jax.P(hidden, width)]
    with jax.set_mesh(mesh):
        arrays = jax.device_put(data, [NamedSharding(mesh, own) for own in places])
        step = every_dot(with_pullback(layer))
        assert count_in_float8(step, *arrays) == 6
        assert 0.01 < error(jax.jit(step)(*arrays), right) < 0.06


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_data_parallelism_gathers_no_factor(emulator, kind):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    step, data = with_pullback(jnp.matmul), normal((2, 128, 48), (2, 128, 48), (48, 48))
    right = exact(step, *data)
    with jax.set_mesh(mesh), recording() as launches:
        arrays = jax.device_put(data, [jax.P("d"), jax.P("d"), jax.P()])
        compiled = jax.jit(every_dot(step)).lower(*arrays).compile()
        assert 0.01 < error(compiled(*arrays), right) < 0.05
    scales = {"f32[48,2]"} if kind == AxisType.Auto else set()
    assert set(re.findall(r"= (\w+\[.*?\])\S* all-gather", compiled.as_text())) <= scales
    assert "jax_cutlass_quantize" in {launch.source.kernel_name for launch in launches}


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("fused", ["the step", "the layer"])
def test_context_parallelism_gathers_no_factor(emulator, kind, fused):
    """A weight's gradient sums over the batch and the sequence, and devices divide both."""
    mesh = jax.make_mesh((2, 2), ("d", "s"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    tokens = jax.P("d", "s")
    placed = jax.sharding.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint

    def layer(x, w):
        return placed(placed(x, tokens) @ w, tokens)

    step = every_dot(with_pullback(layer)) if "step" in fused else with_pullback(every_dot(layer))
    data = normal((2, 256, 48), (2, 256, 48), (48, 48))
    right = exact(with_pullback(jnp.matmul), *data)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(data, [tokens, tokens, jax.P()])
        assert count_in_float8(step, *arrays) == 3
        compiled = jax.jit(step).lower(*arrays).compile()
        assert 0.01 < error(compiled(*arrays), right) < 0.05
    # Over Auto axes the scales are gathered, and those are one number for each block.
    assert collectives(compiled)["all-gather"] <= data[0].size // 128


# The shape of x, and the shardings of x and w. No device has a multiple of 128 of the divided axis.
CUT_BLOCKS = {
    "a sequence of whole blocks": ((2, 384, 48), jax.P(None, "d"), jax.P()),
    "a sequence of any length": ((2, 200, 48), jax.P(None, "d"), jax.P()),
    "a batch of short sequences": ((4, 72, 48), jax.P("d"), jax.P()),
    "the width": ((2, 24, 384), jax.P(None, None, "d"), jax.P("d")),
}


@pytest.mark.parametrize("case", CUT_BLOCKS)
@pytest.mark.parametrize("fused", ["the step", "the constrained step", "the layer"])
@pytest.mark.sweep
def test_shards_that_cut_through_blocks_add_no_communication(emulator, case, fused):
    shape, tokens, weights = CUT_BLOCKS[case]
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])

    def layer(x, w):
        return (jax.lax.with_sharding_constraint(x, tokens) if "constrained" in fused else x) @ w

    step = every_dot(with_pullback(layer)) if "step" in fused else with_pullback(every_dot(layer))
    data = normal((*shape[:2], 48), shape, (shape[-1], 48))
    right = exact(with_pullback(jnp.matmul), *data)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(data, [jax.P(*tokens[:2]), tokens, weights])
        assert count_in_float8(step, *arrays) == 3
        ours, theirs = (jax.jit(f).lower(*arrays).compile() for f in (step, with_pullback(layer)))
        assert 0.01 < error(ours(*arrays), right) < 0.05
    assert collectives(ours) == collectives(theirs)


def test_shard_map(emulator):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = {"mesh": mesh, "in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    step, data = (
        with_pullback(jax.shard_map(jnp.matmul, **specs)),
        normal((80, 48), (80, 48), (48, 48)),
    )
    assert count_in_float8(every_dot(step), *data) == 3
    assert 0.01 < error(jax.jit(every_dot(step))(*data), exact(step, *data)) < 0.05


@pytest.mark.parametrize("is_left", [True, False])
def test_each_row_keeps_its_precision_whatever_the_others_hold(kernels, is_left):
    x, w = normal((16, 256), (256, 24), dtype="float32")
    x *= np.array([0, 1e-30, 1e-12, 1e20, *[1] * 12], np.float32)[:, None]
    x[4, 9], x[5, 200] = np.inf, 1e3
    product = (lambda x, w: x @ w) if is_left else (lambda x, w: (w.T @ x.T).T)
    result = np.asarray(run(every_dot(product), x, w))
    assert (result[0] == 0).all()
    assert not np.isfinite(result[4]).any()
    for row in (1, 2, 3, *range(5, 16)):
        assert error(result[row], x[row].astype(np.float64) @ w) < 0.07


def test_a_tiny_loss_loses_nothing():
    cotangent, *data = swiglu_data()
    step = jax.jit(every_dot(with_pullback(swiglu)))
    usual, tiny = (step(cotangent * jnp.bfloat16(size), *data)[1] for size in (1, 2.0**-40))
    assert error([2.0**40 * own for own in tiny], usual) == 0


@pytest.mark.every_jax
def test_closures_effects_and_an_eager_call():
    x, w = normal((24, 40), (40, 16))
    seen = []

    def layer(x, w):
        return every_dot(lambda x: (jax.debug.callback(seen.append, 1, ordered=True), x @ w)[1])(x)

    for function in (layer, jax.jit(layer)):
        assert 0.01 < error(function(x, w), exact(jnp.matmul, x, w)) < 0.05
    jax.effects_barrier()
    assert len(seen) == 2
    gradient = jax.jit(jax.grad(lambda w: jax.jit(layer)(x, w).astype("float32").sum()))(w)
    assert error(gradient, np.tile(x.astype("float32").sum(0)[:, None], 16)) < 0.05


def test_a_reference():
    x, w = normal((24, 40), (40, 16))
    total = jax.new_ref(jnp.zeros((24, 16), x.dtype))

    def add(x, w):
        total[...] += x @ w

    jax.jit(every_dot(add))(x, w)
    assert 0.01 < error(total[...], exact(jnp.matmul, x, w)) < 0.05


@pytest.mark.parametrize(
    "guarded",
    [
        lambda z: jnp.sqrt(z - z.min(0)),
        lambda z: jnp.arccos(z / abs(z).max(-1, keepdims=True)),
        lambda z: jnp.where(z * z <= 0.01, jnp.sqrt(0.01 - z * z), 0),
    ],
    ids=["minimum", "maximum", "comparison"],
)
@pytest.mark.parametrize(
    "before", [lambda x, w: x * 1.7, lambda x, w: jax.nn.silu(x @ w)], ids=["alone", "product"]
)
def test_a_quantiser_sees_the_number_that_a_guard_saw(before, guarded):
    result = jax.jit(every_dot(lambda x, w: guarded(before(x, w)) @ w))(*normal((32, 32), (32, 32)))
    assert np.isfinite(result).all()


@pytest.mark.every_jax
def test_a_reference_that_the_function_makes():
    def layer(x, w):
        total = jax.new_ref(jnp.zeros((24, 16), x.dtype))
        total[...] += x @ w
        return total[...]

    check(every_dot(layer), jnp.matmul, normal((24, 40), (40, 16)), 1, 0.05)
