"""Which kernels fuse makes at real sizes, and what it leaves to XLA. Nothing runs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType

from jax_cutlass import explain, fuse
from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE
from jax_cutlass._base.graphs import cheapest_cut
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._fusion.pricing import choice
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import gelu_mlp, halves, ours, swiglu_mlp, with_pullback

TOKENS, WIDTH, HIDDEN = 16384, 768, 3072
X, UP, DOWN, BIAS = halves((TOKENS, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH), (HIDDEN,))


def wide_arrays(function, *arguments):
    """The operation and dtype of every hidden-sized array that the fused function makes."""
    return [
        (eqn.primitive.name, var.aval.dtype.name)
        for eqn in equations_in(jax.make_jaxpr(fuse(function))(*arguments))
        for var in eqn.outvars
        if var.aval.size >= TOKENS * HIDDEN
    ]


STORED = ("cutlass_gemm", "bfloat16")


def test_a_gelu_mlp_saves_one_array_and_gets_its_bias_gradient_from_a_kernel():
    step, arguments = with_pullback(gelu_mlp), (X, X, UP, BIAS, DOWN, *halves((WIDTH,)))
    assert wide_arrays(step, *arguments) == [STORED] * 3
    forward, backward = ours(fuse(step), *arguments)
    assert "tanh" in forward.operations
    assert {"tanh", "reduce_sum"} <= set(backward.operations)


def test_a_swiglu_mlp_gets_the_gated_kernel():
    step, arguments = with_pullback(swiglu_mlp), (X, X, UP, UP, DOWN)
    assert wide_arrays(step, *arguments) == [STORED] * 5
    assert [len(gemm.operand_dtypes) for gemm in ours(fuse(step), *arguments)] == [3, 2, 2]
    # Both halves' parts of the input's gradient are one product.
    assert ours(fuse(step), *arguments)[-1].k == 2 * HIDDEN
    assert len(explain(fuse(step), *arguments)) == 7


def test_a_relu_saves_only_its_mask():
    step = with_pullback(lambda x, up, b, down: jax.nn.relu(2 * (x @ up + b)) @ down)
    arrays = wide_arrays(step, X, X, UP, BIAS, DOWN)
    assert sorted(arrays) == [STORED, STORED, ("cutlass_gemm", "bool")]


@pytest.mark.parametrize(
    "halve",
    [lambda z: jnp.split(z, 2, axis=-1), lambda z: (z[:, :HIDDEN], z[:, HIDDEN:])],
    ids=["split", "slices"],
)
def test_packed_weights_get_the_gated_kernel(halve):
    def gated(x, w, b):
        gate, up = halve(x @ w + b)
        return jax.nn.silu(gate) * up

    w, b = halves((WIDTH, 2 * HIDDEN), (2 * HIDDEN,))
    assert wide_arrays(gated, X, w, b) == [("cutlass_gemm_pieces", "bfloat16")]
    # The halves are not copied, so it pays for a few rows too.
    (gemm,) = explain(fuse(gated), *halves((16, WIDTH)), w, b)
    assert (gemm.kernel, gemm.n) == ("hopper", HIDDEN)


@pytest.mark.parametrize("shape", [(16, 1024, HIDDEN), (TOKENS, 48, 64)])
def test_a_reshape_does_not_end_the_epilogue(shape):
    def function(x, w, b):
        return jax.nn.gelu((x @ w + b).reshape(shape))

    assert wide_arrays(function, X, UP, BIAS) == [STORED]


def test_transposes_are_not_copied():
    def function(x, w):
        return jnp.tanh((x.T @ w.T).T).astype(jnp.bfloat16)

    jaxpr = jax.make_jaxpr(fuse(function))(*halves((WIDTH, TOKENS), (HIDDEN, WIDTH)))
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["cutlass_gemm"]


def test_broadcasts_and_masks_are_not_materialized():
    def function(x, w, rows, columns):
        mask = jnp.arange(TOKENS)[:, None] >= jnp.arange(HIDDEN)
        return jnp.where(mask, jnp.exp(rows[:, None] + columns - 2 * (x @ w)), 0)

    assert wide_arrays(function, X, UP, *halves((TOKENS,)), BIAS) == [STORED]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, c: x @ w,
        lambda x, w, b, c: (x @ w).T,
        lambda x, w, b, c: x @ w + b + c,
        lambda x, w, b, c: jax.nn.relu(x @ w * 2 + b),
        lambda x, w, b, c: jax.nn.softmax(x @ w / 8),
        lambda x, w, b, c: jnp.tanh(x @ w)[::2],
    ],
    ids=["plain", "transposed", "residual", "relu", "softmax", "slice"],
)
def test_what_xla_already_does_well_stays(function):
    assert not ours(fuse(function), X, UP, BIAS, *halves((TOKENS, HIDDEN)))


def test_xla_adds_only_the_first_of_a_chain_of_products():
    def chain(x, y, first, second, residual):
        return residual + x @ first + y @ second

    (residual,) = halves((TOKENS, HIDDEN))
    (gemm,) = explain(fuse(chain), X, X, UP, UP, residual)
    assert (gemm.kernel, gemm.k) == ("hopper", 2 * WIDTH)
    # Products that differ in their batch axes share no accumulator.
    x, y, first, residual = halves(
        (2, 8192, WIDTH), (2, 8192, WIDTH), (2, *UP.shape), (2, 8192, HIDDEN)
    )
    gemms = explain(fuse(chain), x, y, first, UP, residual)
    assert [gemm.kernel for gemm in gemms] == ["xla", "hopper"]


@pytest.mark.parametrize(("m", "n", "k"), [(8192, 50257, 768), (4097, 4099, 4095)])
def test_an_odd_width_is_taken_for_its_own_sake(m, n, k):
    assert len(ours(fuse(jnp.matmul), *halves((m, k), (k, n)))) == 1


def test_one_row_is_taken_where_xla_has_no_gemm_for_it():
    assert len(ours(fuse(jnp.matmul), *halves((1, 2048), (2048, 128)))) == 1
    assert not ours(fuse(jnp.matmul), *halves((2, 2048), (2048, 128)))
    assert not ours(fuse(jnp.matmul), *halves((1, 4096), (4096, 4096)))
    assert not ours(fuse(jnp.matmul), *halves((1, 8192), (8192, 64)))
    assert not ours(fuse(lambda x, w: x @ w.T), *halves((1, 2048), (128, 2048)))


def test_an_odd_width_is_no_reason_where_memory_is_the_limit():
    assert not ours(fuse(jnp.matmul), *halves((4, 4096), (4096, 14337)))


def test_a_pass_that_must_pad_anyway_is_not_saved(monkeypatch):
    def layers(x, up, down):
        return jnp.tanh(x @ up) @ down

    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    even, odd = (
        explain(fuse(layers), *halves((TOKENS, WIDTH), (WIDTH, n), (n, WIDTH)))[0]
        for n in (3008, 3001)
    )
    assert (even.kernel, odd.kernel) == ("hopper", "xla")


def test_a_gain_that_is_lost_among_xlas_passes_is_left():
    def with_passes(x, w, large):
        return jnp.tanh(x @ w), jnp.sin(large)

    small, huge = halves((TOKENS, WIDTH), (16 * TOKENS, 16384))
    assert ours(fuse(with_passes), X, UP, small)
    assert explain(fuse(with_passes), X, UP, huge)[0].reason == choice.SMALL_SHARE
    assert ours(fuse(with_passes, take=lambda gemm: True), X, UP, huge)


def test_a_cast_is_not_stored_for_a_call_that_xla_inlines():
    @jax.custom_jvp
    def centered(z):
        return z - z.mean(-1, keepdims=True)

    centered.defjvp(lambda z, dz: (centered(*z), centered(*dz)))
    assert not ours(fuse(lambda x, w: centered((x @ w).astype(jnp.float32))), X, UP)


def test_long_rows_get_their_maximum_from_the_kernel_and_stay_in_16_bits():
    def function(x, w):
        logits = (x @ w).astype(jnp.float32)
        return jnp.square(logits - logits.max(-1, keepdims=True)).sum(-1)

    (gemm,) = ours(fuse(function), X, *halves((WIDTH, 50304)))
    assert (gemm.operations, gemm.result_dtypes) == (("reduce_max",), ("bfloat16", "float32"))


@pytest.mark.parametrize("dtype", ["int8", "int4", "float32"])
@pytest.mark.parametrize("scales", ["product", "weights"])
def test_for_a_few_rows_weights_are_never_converted_in_memory(dtype, scales):
    def function(x, w, scale):
        w = w.astype(jnp.bfloat16)
        return jax.nn.gelu((x @ w) * scale if scales == "product" else x @ (w * scale))

    x, scale = halves((16, 4096), (14336,))
    (gemm,) = explain(fuse(function), x, jax.ShapeDtypeStruct((4096, 14336), dtype), scale)
    assert gemm.kernel == "xla" or gemm.operand_dtypes == ("bfloat16", dtype)


@pytest.mark.parametrize("rows", [16, TOKENS])
def test_stacked_weights_are_taken_unless_that_copies_more_than_it_saves(rows):
    def function(x, stack):
        return lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, stack)[0]

    kernels = ours(fuse(function), *halves((rows, 4096), (8, 4096, 4096)))
    assert len(kernels) == (PASSES_SLICES_IN_PLACE or rows == TOKENS)


@needs_xla_for_gpus
def test_a_cache_that_xla_would_transpose_is_read_as_it_lies():
    def scores(query, keys):
        return jnp.einsum("bghd,blgd->bghl", query, keys)

    query, keys = halves((8, 8, 4, 128), (8, 4096, 8, 128))
    assert ours(fuse(scores), query, keys)
    assert compile_for_h100(scores, query, keys).copies(keys.size)
    assert not compile_for_h100(fuse(scores), query, keys).copies(keys.size)


def test_int8_by_int8_takes_its_scales_and_activation():
    def layer(x, w, rows, columns):
        sums = lax.dot(x, w, preferred_element_type=jnp.int32)
        return jax.nn.silu((sums * rows * columns).astype(jnp.bfloat16))

    factors = [jax.ShapeDtypeStruct(shape, jnp.int8) for shape in [(4096, 4096), (4096, 14336)]]
    (gemm,) = ours(fuse(layer), *factors, *halves((4096, 1), (14336,)))
    assert "logistic" in gemm.operations


def test_an_optimizers_state_is_left_for_xla_to_update_in_place():
    def update(x, cotangent, w, momentum):
        momentum = 0.9 * momentum + (x.T @ cotangent).astype(jnp.float32)
        return w - 0.1 * momentum, momentum

    state = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    assert not ours(fuse(update), *halves((8192, 4096), (8192, 4096)), state, state)


def test_a_sum_that_auto_axes_may_shard_is_not_widened():
    def gradient(x, cotangent):
        return (x.T @ cotangent).astype(jnp.float32)

    arguments = halves((4096, 2048), (4096, 2048))
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    sharded = [x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))) for x in arguments]
    assert ours(fuse(gradient), *arguments)
    assert not ours(fuse(gradient), *sharded)


def test_a_residual_stream_is_not_summed_again_in_every_layer():
    def stream(x, w, inputs):
        for own in inputs:
            x = x + jnp.tanh(own @ w)
        return x

    jaxpr = jax.make_jaxpr(fuse(stream))(X, *halves((WIDTH, WIDTH)), [X] * 12)
    assert max(len(eqn.invars) for eqn in jaxpr.eqns) <= 4


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [
        (jnp.complex64, {}, "no kernel multiplies complex64 by complex64 into complex64"),
        (jnp.float32, {"precision": "BF16_BF16_F32_X3"}, "no kernel implements its algorithm"),
        (jnp.float32, {"precision": "highest"}, choice.NO_GAIN),
    ],
)
def test_reasons(dtype, options, reason):
    a = jax.ShapeDtypeStruct((4096, 4096), dtype)
    (gemm,) = explain(fuse(lambda a, b: jnp.tanh(lax.dot(a, b, **options))), a, a)
    assert (gemm.kernel, gemm.reason) == ("xla", reason)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100"])
def test_other_gpus_are_left_alone(architecture, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", architecture)
    (gemm,) = explain(fuse(lambda x, w: jax.nn.gelu(x @ w)), X, UP)
    assert (gemm.kernel, gemm.reason) == ("xla", "fuse is tuned only for sm_90")


def test_a_function_without_dots_keeps_its_jaxpr():
    def function(x):
        return jax.nn.softmax(jax.nn.silu(x))

    assert str(jax.make_jaxpr(fuse(function))(X)) == str(jax.make_jaxpr(function)(X))


@pytest.mark.parametrize(
    ("prices", "cut"),
    [
        ({"z": 2, "y": 2, "left": 2, "right": 2}, ["y"]),
        ({"z": 2, "y": 4, "left": 2, "right": 2}, ["z"]),
        ({"z": 4, "y": 4, "left": 1, "right": 2}, ["left", "right"]),
    ],
)
def test_the_cut_is_the_cheapest_and_then_the_latest(prices, cut):
    inputs = {"z": [], "y": ["z"], "left": ["y"], "right": ["y"]}
    assert cheapest_cut(inputs, prices, ["left", "right"]) == cut
