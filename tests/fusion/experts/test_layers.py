"""A layer of experts trains with no sorted copy and no scatter of rows, however it is spelled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.expert_layers import Layer
from jax_cutlass import explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._base.placement import varying_axes, varying_over
from tests.chains.checks import ROUNDING, assert_as_accurate, normal
from tests.kernels.harness import recording, run
from tests.oracle import in_float64

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 48, 80, 128, 5, 3


@pytest.fixture(autouse=True)
def with_every_epilogue(cost_model):
    cost_model.price(
        saved=lambda epilogue: len(epilogue.program.nodes) + 100 * len(epilogue.reductions)
    )


@jax.custom_vjp
def permuted(rows, order):
    """As in MaxText."""
    return rows[order]


permuted.defvjp(
    lambda rows, order: (rows[order], order), lambda order, dy: (dy[jnp.argsort(order)], None)
)


def by_token(rows, shares):
    return rows.reshape(*shares.shape, -1)


def weighted(rows, shares):
    return (shares[..., None] * by_token(rows, shares)).sum(1)


def inverse_of(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


GATHERS = {
    "order // k": lambda x, order: x[order // TOP],
    "repeat": lambda x, order: jnp.repeat(x, TOP, 0)[order],
    "take": lambda x, order: jnp.take(x, order // TOP, 0),
    "custom_vjp": lambda x, order: permuted(jnp.repeat(x, TOP, 0), order),
}
SUMS = {
    "inverse": lambda y, s, order: weighted(y[jnp.argsort(order)], s),
    "inverse by token": lambda y, s, order: weighted(y[jnp.argsort(order).reshape(s.shape)], s),
    "inverse by a scatter": lambda y, s, order: weighted(y[inverse_of(order)], s),
    "set": lambda y, s, order: weighted(jnp.zeros_like(y).at[order].set(y, unique_indices=True), s),
    "einsum": lambda y, s, order: jnp.einsum(
        "tkd,tk->td", by_token(permuted(y, jnp.argsort(order)), s), s.astype(y.dtype)
    ),
    "batch and length": lambda y, s, order: jnp.einsum(
        "bskd,bsk->bsd",
        y[jnp.argsort(order)].reshape(4, -1, TOP, WIDTH).astype(s.dtype),
        s.reshape(4, -1, TOP),
    ).reshape(-1, WIDTH),
    "add": lambda y, s, order: (
        jnp.zeros((len(s), WIDTH), y.dtype)
        .at[order // TOP]
        .add(y * s.ravel()[order, None].astype(y.dtype))
    ),
    "segment_sum": lambda y, s, order: jax.ops.segment_sum(
        2.5 * s.ravel()[order, None] * y, order // TOP, len(s)
    ),
}


def layer(gather="order // k", total="inverse", activation=jax.nn.silu):
    def function(x, shares, gate, up, down, choices):
        order = jnp.argsort(choices.ravel())
        # JAX types an `argsort` as the same on every device, whatever its keys.
        order = varying_over(order, varying_axes([jax.typeof(choices)]))
        sizes = jnp.bincount(choices.ravel(), length=len(gate))
        product = functools.partial(lax.ragged_dot, group_sizes=sizes)
        rows = GATHERS[gather](x, order)
        y = product(activation(product(rows, gate)) * product(rows, up), down)
        return SUMS[total](y, shares, order).astype(x.dtype)

    return function


def arguments(choices=None, dtype="bfloat16"):
    shapes = (TOKENS, WIDTH), *[(EXPERTS, WIDTH, HIDDEN)] * 2, (EXPERTS, HIDDEN, WIDTH)
    x, *weights = normal(*shapes, dtype=dtype)
    generator = np.random.default_rng(1)
    choices = generator.integers(0, EXPERTS, (TOKENS, TOP)) if choices is None else choices
    shares = generator.uniform(size=(TOKENS, TOP)).astype("float32")
    shares[::7] = 0
    return x, shares, *((own / 8).astype(dtype) for own in weights), np.int32(choices)


def training(function, count=5):
    def step(*arrays):
        result, pull_back = jax.vjp(lambda *own: function(*own, *arrays[count:]), *arrays[:count])
        return result, pull_back(lax.stop_gradient(arrays[0][::-1]))

    return step


def check(fused, plain, *arrays):
    """Returns the source of each kernel."""
    with recording() as launches:
        actual = run(fused, *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.device_get(jax.jit(plain)(*arrays))
    assert_as_accurate(actual, theirs, in_float64(plain, *arrays), ROUNDING[arrays[0].dtype.name])
    return [launch.source.text for launch in launches]


def count(word, sources):
    return sum(word in source for source in sources)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("gather", "total"),
    [
        *(("order // k", total) for total in SUMS),
        *((gather, "einsum") for gather in list(GATHERS)[1:]),
    ],
)
def test_the_input_and_the_cotangent_are_gathered_by_the_kernels(gather, total):
    step = training(layer(gather, total))
    sources = check(fuse(step), step, *arguments())
    # The gradients of `gate` and of `up` are the same kernel.
    assert count("Gathered<", sources) == 4
    assert count("PerRowReduction", sources) == 1
    assert len(explain(fuse(step), *arguments())) == 7 + (total in ("einsum", "batch and length"))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "choices",
    [2, EXPERTS, np.arange(TOKENS * TOP).reshape(TOKENS, TOP) % 4 * 2],
    ids=["one expert", "all dropped", "empty experts and dropped tokens"],
)
def test_uneven_routes(choices):
    step = training(layer())
    check(fuse(step), step, *arguments(np.broadcast_to(choices, (TOKENS, TOP))))


def test_nan_in_the_activation_of_a_dropped_row_reaches_no_routing_weight():
    step = training(layer(activation=lambda z: z / z))
    arrays = arguments(np.arange(TOKENS * TOP).reshape(TOKENS, TOP) % (EXPERTS + 1))
    _, (_, of_shares, *_) = jax.jit(fuse(step))(*arrays)
    assert (of_shares[arrays[-1] == EXPERTS] == 0).all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_dtypes_and_fuse_inside_grad(dtype):
    for step in (fuse(training(layer())), training(fuse(layer()))):
        check(step, training(layer()), *arguments(dtype=dtype))


def test_an_eager_call_gathers_the_rows_of_a_numpy_array():
    function, arrays = layer(), arguments()
    expected = function(*arrays), in_float64(function, *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_as_accurate(fuse(function)(*arrays), *expected, ROUNDING["bfloat16"])


def stacked(function):
    def model(x, shares, gate, up, down, choices):
        def turn(x, own):
            return x + function(x, shares, *own) / 4, None

        stacks = [jnp.stack([own, own[::-1]]) for own in (gate, up, down, choices)]
        return lax.scan(turn, x, stacks)[0]

    return model


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("total", ["inverse", "einsum", "add"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["saved", "checkpoint"])
def test_a_scan_saves_at_most_the_input_and_the_pre_activations(wrap, total):
    step = training(stacked(wrap(layer(total=total))))
    check(fuse(step), step, *arguments())
    traced = jax.make_jaxpr(fuse(step))(*arguments())
    loop = next(eqn for eqn in equations_in(traced) if "scan" in eqn.primitive.name)
    saved = sorted(
        var.aval.shape[1:] for var in loop.outvars[1:] if var.aval.size > 2 * TOKENS * 16
    )
    assert saved == [(TOKENS, WIDTH), *[(TOKENS * TOP, HIDDEN)] * 2 * (wrap is not jax.checkpoint)]


def in_parallel(function, check_vma=True):
    """Each of two devices has all tokens and two experts, and drops the rows of the others."""

    def shard(x, shares, gate, up, down, choices):
        local = choices - 2 * lax.axis_index("experts")
        local = jnp.where((local >= 0) & (local < 2), local, 2)
        return lax.psum(function(x, shares, gate, up, down, local), "experts")

    mesh = jax.make_mesh(
        (2,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    specs = (jax.P(), jax.P(), *[jax.P("experts")] * 3, jax.P())
    return jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=check_vma)


def with_four_experts():
    x, shares, *weights, choices = arguments()
    return x, shares, *(own[:4] for own in weights), choices % 4


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("total", ["inverse", "einsum", "add"])
def test_experts_in_parallel(emulator, total, check_vma):
    parallel, arrays = in_parallel(layer(total=total), check_vma), with_four_experts()
    assert (
        count("Gathered<", check(fuse(training(parallel)), training(layer(total=total)), *arrays))
        == 4
    )


def test_each_device_scatters_the_gradient_of_shared_tokens_in_its_own_order(emulator):
    function = layer("repeat")
    check(training(fuse(in_parallel(function))), training(function), *with_four_experts())


GPT_OSS = Layer(4, 64, 80, 2, is_gpt_oss=True)


def gpt_oss_arguments(tokens):
    keys = jax.random.split(jax.random.key(0))
    return jax.device_get((GPT_OSS.tokens(keys[0], tokens), GPT_OSS.draw(keys[1])))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", [1, 6, 40, 200])
def test_the_biases_and_the_gate_of_gpt_oss_stay_in_the_epilogues(tokens):
    sources = check(fuse(GPT_OSS.ragged), GPT_OSS.ragged, *gpt_oss_arguments(tokens))
    assert (count("Alternating<", sources), count("GatheredOperand", sources)) == (1, 2)


@pytest.mark.usefixtures("kernels")
def test_gpt_oss_trains():
    step = training(GPT_OSS.ragged, 2)
    check(fuse(step), step, *gpt_oss_arguments(100))


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_the_gradient_of_each_experts_bias_is_a_product_for_any_indices(mode):
    def function(rows, keys, w):
        sums = jnp.ones((4, 512), rows.dtype).at[keys].add(rows, mode=mode)
        return sums, lax.ragged_dot(rows[:8], w, jnp.int32([3, 5]))

    generator = np.random.default_rng(0)
    rows = generator.integers(-1, 2, (8192, 512)).astype(jnp.bfloat16)
    keys, w = generator.integers(-6, 6, 8192, np.int32), np.ones((2, 512, 8), jnp.bfloat16)
    assert "scatter" not in str(jax.make_jaxpr(fuse(function))(rows, keys, w))
    expected = function(rows.astype("float32"), keys, w.astype("float32"))[0]
    np.testing.assert_array_equal(jax.jit(fuse(function))(rows, keys, w)[0], expected)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32"])
def test_counts_clip_indices_of_any_dtype(dtype):
    def function(x, w, keys):
        numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
        zeros, ones = jnp.zeros(EXPERTS, "int32"), jnp.ones(len(keys), "int32")
        sizes = lax.scatter_add(zeros, keys[:, None], ones, numbers, mode="clip")
        return lax.ragged_dot(x, w, sizes), sizes

    x, _, w, *_ = arguments()
    arrays = x, w, np.arange(-2, 8).astype(dtype)
    np.testing.assert_array_equal(jax.jit(fuse(function))(*arrays)[1], function(*arrays)[1])


@pytest.mark.parametrize("tokens", [1, 5, 48])
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_a_few_tokens_are_routed_with_no_sort_and_no_scatter(tokens, dtype):
    def function(x, w, choices):
        order = jnp.argsort(choices)
        sizes = jnp.bincount(choices, length=EXPERTS)
        return lax.ragged_dot(x[order // TOP], w, sizes), order, jnp.argsort(order), sizes

    x, _, w, *_ = arguments()
    choices = np.random.default_rng(0).integers(-1, EXPERTS + 2, tokens * TOP).astype(dtype)
    fused, arrays = fuse(function), (x[:tokens], w, choices)
    names = {eqn.primitive.name for eqn in equations_in(jax.make_jaxpr(fused)(*arrays))}
    assert names.isdisjoint(["sort", "scatter-add"])
    for actual, expected in zip(jax.jit(fused)(*arrays)[1:], function(*arrays)[1:], strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
