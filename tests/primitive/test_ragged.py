"""ragged_dot under JAX's transformations and on many devices."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import GemmConfig, explain, ragged_dot
from tests.emulator import CALL_NAME
from tests.lowered import collectives, lower_for_cuda
from tests.oracle import arrays, assert_close, in_float64, loss, plain_ragged_dot
from tests.primitive.meshes import compile_on, has_spec, make_mesh

SIZES = np.int32([5, 0, 6, 3])
SHAPES = [(16, 8), (4, 8, 12), (4, 12), (16, 1)]


def layer(dot, sizes, x, w, bias, routing):
    return dot(x, w, sizes, bias=bias, epilogue=lambda z: jnp.tanh(z) * routing)


def with_gradients(function):
    def both(dot, sizes, *values):
        def scalar(values):
            results = function(dot, sizes, *values)
            return loss(results), results

        return jax.grad(scalar, has_aux=True)(values)

    return both


def check(function, *values):
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(functools.partial(function, ragged_dot))(*values)
    assert_close(actual, in_float64(functools.partial(function, plain_ragged_dot), *values))


def mapped(axes):
    def function(dot, *values):
        return jax.vmap(functools.partial(layer, dot), axes)(*values)

    sizes = SIZES if axes[0] is None else np.stack([SIZES, SIZES[::-1], SIZES + 2], axes[0])
    shapes = [
        s if a is None else (*s[:a], 3, *s[a:]) for s, a in zip(SHAPES, axes[1:], strict=True)
    ]
    return with_gradients(function), sizes, *arrays(*shapes)


@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=4))[:-1], ids=str)
@pytest.mark.sweep
def test_vmap_over_any_arguments(axes):
    check(*mapped((*axes, None)))


@pytest.mark.parametrize(
    "axes",
    [(1, None, None, None, 0), (None, 1, None, None, None), (None, None, 3, 2, None), (0,) * 5],
    ids=str,
)
def test_vmap_on_kernels(kernels, axes):
    check(*mapped(axes))


def shared_experts(dot, sizes, x, w):
    return jax.vmap(dot, (0, None, 0 if sizes.ndim > 1 else None))(x, w, sizes)


ROUTES = np.int32([SIZES, [0, 0, 0, 0], [-3, 9, 20, 1], [2, 0, 1, 4]])


@pytest.mark.parametrize("sizes", [SIZES, ROUTES], ids=["one routing", "a routing each"])
def test_weights_that_vmap_shares(kernels, sizes):
    check(with_gradients(shared_experts), sizes, *arrays((4, 16, 8), (4, 8, 12)))


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (1, None, None), (None, 2, None), (None, None, 1)], ids=str
)
def test_vmap_of_the_gradient_of_shared_weights(kernels, axes):
    def function(dot, *values):
        return jax.vmap(functools.partial(with_gradients(shared_experts), dot), axes)(*values)

    values = [ROUTES, *arrays((4, 16, 8), (4, 8, 12))]
    pairs = zip(values, axes, strict=True)
    check(function, *(v if a is None else np.stack([v, v[::-1]], a) for v, a in pairs))


def test_second_derivatives_of_shared_weights(kernels):
    def function(dot, sizes, *values):
        gradient = functools.partial(with_gradients(shared_experts), dot, sizes)
        return jax.grad(lambda values: loss(gradient(*values)))(values)

    check(function, ROUTES, *arrays((4, 16, 8), (4, 8, 12)))


def test_the_gradient_of_shared_weights_is_the_only_array_of_their_size():
    def gradient(sizes, x, w):
        return with_gradients(shared_experts)(ragged_dot, sizes, x, w)[0][1]

    values = [np.ones((4, 64), np.int32), *arrays((4, 96, 64), (64, 64, 128), dtype=jnp.bfloat16)]
    lowered = lower_for_cuda(gradient, *values)
    assert lowered.operations.count(("jax_cutlass_launch", values[2].size)) == 1
    assert max(size for _, size in lowered.operations) == values[2].size
    assert lowered.others_with(values[2].size) == []
    assert explain(gradient, *values)[-1].k == 4 * 96


@pytest.mark.parametrize("x", [P("data"), P("data", "model")], ids=str)
def test_shared_weights_with_a_sharded_batch(emulated_float32, mesh, x):
    function, values = with_gradients(shared_experts), [ROUTES, *arrays((4, 16, 8), (4, 8, 12))]
    ours = functools.partial(function, ragged_dot)
    compiled, results = compile_on(mesh, ours, values, [P("data"), x, P()])
    assert_close(results, in_float64(functools.partial(function, plain_ragged_dot), *values))
    assert set(collectives(compiled)) == {"all-reduce"}


def test_a_gradient_that_the_config_cannot_run_gets_its_own(emulator):
    def gradients(dot, x, w):
        return jax.grad(lambda x, w: dot(x, w, SIZES).sum(), (0, 1))(x, w)

    dot = functools.partial(ragged_dot, config=GemmConfig(kernel="hopper", tile_m=64))
    ours = functools.partial(gradients, dot)
    values = [np.round(4 * np.asarray(x)) for x in arrays((16, 8), (4, 8, 12))]
    assert sorted(gemm.kernel for gemm in explain(ours, *values)) == ["hopper", "warp"]
    expected = in_float64(functools.partial(gradients, plain_ragged_dot), *values)
    assert_close(jax.jit(ours)(*values), expected)


def test_vmap_over_half_of_a_pair():
    def function(dot, sizes, x, gate, ups):
        return jax.vmap(lambda up: dot(x, (gate, up), sizes, epilogue=jnp.multiply))(ups)

    check(with_gradients(function), SIZES, *arrays((16, 8), (4, 8, 12), (3, 4, 8, 12)))


def test_jvp_and_second_derivatives():
    def function(dot, sizes, *values):
        gradient = jax.grad(lambda values: loss(layer(dot, sizes, *values)))
        forward = jax.jvp(functools.partial(layer, dot, sizes), values, values)
        return (
            forward,
            jax.jvp(gradient, [values], [values]),
            jax.grad(lambda v: loss(gradient(v)))(values),
        )

    check(function, SIZES, *arrays(*SHAPES))


def test_gradient_of_a_maximum_with_a_bias():
    def function(dot, sizes, x, w, bias):
        return dot(x, w, sizes, bias=bias, epilogue=lambda z: z.max(1))

    check(with_gradients(function), SIZES, *arrays(*SHAPES[:3]))


def test_scan_and_checkpoint():
    def function(dot, sizes, x, weights):
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
        def block(x, w):
            return dot(x, w, sizes, epilogue=jnp.sin), None

        return jax.lax.scan(block, x, weights)[0]

    check(with_gradients(function), SIZES, *arrays((16, 8), (3, 4, 8, 8)))


@pytest.mark.parametrize(
    ("m", "n", "k", "groups"),
    [
        (1, 4, 4, 2),
        (6, 1, 4, 2),
        (6, 4, 1, 2),
        (6, 4, 4, 1),
        (1, 1, 1, 1),
        (0, 4, 4, 2),
        (6, 4, 0, 2),
    ],
)
@pytest.mark.sweep
def test_unit_and_empty_axes(kernels, m, n, k, groups):
    values = arrays((m, k), (groups, k, n), (groups, n), (m, 1))
    check(with_gradients(layer), np.int32([0, 4][-groups:]), *values)


def test_a_step_is_three_kernels_and_nothing_grows_with_the_groups():
    def step(sizes, x, w):
        result, pull_back = jax.vjp(lambda x, w: ragged_dot(x, w, sizes), x, w)
        return result, pull_back(result)

    values = arrays((512, 64), (64, 64, 128), dtype=jnp.bfloat16)
    lowered = lower_for_cuda(step, np.ones(64, np.int32), *values)
    assert lowered.calls == 3
    assert not lowered.others_with(512 * 64)


LAYOUTS = {
    "rows": [P(), P("data"), P(), P(), P("data")],
    "rows and columns": [P(), P("data"), P(None, None, "model"), P(None, "model"), P("data")],
    "k": [P(), P("data", "model"), P(None, "model"), P(), P("data")],
    "experts": [P("model"), P("data"), P("model"), P("model"), P("data")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep
def test_sharded(emulated_float32, mesh, layout):
    function, values = with_gradients(layer), [SIZES, *arrays(*SHAPES)]
    ours = functools.partial(function, ragged_dot)
    compiled, results = compile_on(mesh, ours, values, LAYOUTS[layout])
    assert_close(results, in_float64(functools.partial(function, plain_ragged_dot), *values))
    assert CALL_NAME in compiled.as_text()
    if layout.startswith("rows"):
        assert "all-gather" not in collectives(compiled)


def test_out_sharding():
    def function(x, w, sizes):
        return ragged_dot(x, w, sizes, "highest", out_sharding=P("data", "model"))

    values = [*arrays(*SHAPES[:2]), SIZES]
    _, result = compile_on(make_mesh(AxisType.Explicit), function, values, [P()] * 3)
    assert has_spec(result, P("data", "model"))
    assert_close(result, in_float64(plain_ragged_dot, *values))


@pytest.mark.every_jax
@pytest.mark.parametrize("returns", ["the product", "an operand"])
def test_out_sharding_may_move_an_axis_away_from_one_whose_size_it_does_not_divide(returns):
    def function(dot, x, w, c, **options):
        def call(x, w):
            y = dot(x, w, SIZES, epilogue=lambda z: c if "operand" in returns else z, **options)
            return y.sum(), y

        return jax.grad(call, (0, 1), has_aux=True)(x, w)

    mesh, rows = make_mesh(AxisType.Explicit, shape=(2, 3)), P(("model", "data"))
    ours = functools.partial(function, ragged_dot, out_sharding=P("data", "model"))
    values = arrays((18, 6), (4, 6, 12), (18, 12))
    _, results = compile_on(mesh, ours, values, [rows, P(), rows])
    assert has_spec(results[1], P("data", "model"))
    assert_close(results, in_float64(functools.partial(function, plain_ragged_dot), *values))


def test_expert_parallelism_in_shard_map(emulated_float32):
    """Each device has its own experts, and the tokens that were sent to them."""

    def ours(dot, *values):
        local = functools.partial(layer, dot)
        return jax.shard_map(local, in_specs=P("model"), out_specs=P("model"))(*values)

    def plain(dot, *values):
        parts = [value.reshape(4, -1, *value.shape[1:]) for value in values]
        return jax.vmap(functools.partial(layer, dot))(*parts).reshape(-1, 12)

    sizes = np.int32([5, 3, 0, 0, 8, 0, 2, 4])
    values = [sizes, *arrays((32, 8), (8, 8, 12), (8, 12), (32, 1))]
    function = functools.partial(with_gradients(ours), ragged_dot)
    compiled, results = compile_on(make_mesh(AxisType.Explicit), function, values, [P("model")] * 5)
    expected = in_float64(functools.partial(with_gradients(plain), plain_ragged_dot), *values)
    assert_close(results, expected)
    assert not collectives(compiled)
