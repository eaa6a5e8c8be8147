"""Programs that compute the same thing fuse alike, however they are spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

from jax_cutlass import explain, fuse
from tests.fusion.checks import check_fused, fused_work, halves
from tests.oracle import arrays
from tests.primitive.meshes import make_mesh, place

M, N, K = 16384, 4096, 1024
LAYER = halves((M, K), (K, N))


def assert_alike(usual, other, arguments, other_arguments=None):
    expected = fused_work(usual, *arguments)
    assert expected
    assert fused_work(other, *(other_arguments or arguments)) == expected


VIEWS = {
    "a reshape": lambda z: z.reshape(8, -1, N),
    "two reshapes": lambda z: z.reshape(8, -1, N).reshape(4, -1, N // 64, 64),
    "through one axis": lambda z: z.reshape(-1).reshape(8, -1, N),
    "a transpose, then a reshape": lambda z: z.T.reshape(N, 8, -1),
    "a reshape, then a transpose": lambda z: z.reshape(8, -1, N).transpose(1, 0, 2),
    "fewer rows": lambda z: z[:-8],
    "fewer columns": lambda z: z[:, 64:],
    "a slice of a reshape": lambda z: z.reshape(8, -1, N)[2:],
}


@pytest.mark.parametrize("name", list(VIEWS))
def test_an_activation_behind_views(name):
    assert_alike(
        lambda x, w: jax.nn.gelu(x @ w), lambda x, w: jax.nn.gelu(VIEWS[name](x @ w)), LAYER
    )


def gate(g, u):
    return jax.nn.silu(g) * u


HALVES = {
    "a split of a reshape": lambda z: jnp.split(z.reshape(8, -1, N), 2, -1),
    "interleaved": lambda z: (z[:, ::2], z[:, 1::2]),
    "an axis of two": lambda z: jnp.unstack(z.reshape(len(z), 2, -1), axis=1),
    "reshaped halves": lambda z: [half.reshape(8, len(z) // 8, -1) for half in jnp.split(z, 2, -1)],
}


@pytest.mark.parametrize("name", list(HALVES))
def test_the_halves_of_a_gate(name):
    assert_alike(
        lambda x, w: gate(*jnp.split(x @ w, 2, -1)), lambda x, w: gate(*HALVES[name](x @ w)), LAYER
    )


def layers(name):
    def model(x, weights):
        def layer(x, own):
            g, u = (name(x @ w, label) for w, label in zip(own[:2], "gu", strict=True))
            return x + gate(g, u) @ own[2], None

        return jax.lax.scan(layer, x, weights)[0].astype(np.float32).sum()

    return model


STACKS = [*halves((M, K)), halves((4, K, N), (4, K, N), (4, N, K))]
ORDERS = {"inference": lambda f: f, "training": lambda f: jax.grad(f, (0, 1))}


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.every_jax
def test_names_under_scan(order):
    assert_alike(*(ORDERS[order](layers(own)) for own in (lambda z, _: z, checkpoint_name)), STACKS)


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.every_jax
def test_a_step_with_xla_metadata(order):
    def loss(x, g, u, head, labels):
        logs = jax.nn.log_softmax((gate(x @ g, x @ u) @ head).astype(np.float32))
        return -jnp.take_along_axis(logs, labels[:, None], -1).mean()

    def annotated(*arguments):
        with set_xla_metadata(team="models"):
            return ORDERS[order](loss)(*arguments)

    arguments = [*LAYER, *halves((K, N), (N, 32768)), jax.ShapeDtypeStruct((M,), np.int32)]
    assert_alike(ORDERS[order](loss), annotated, arguments)


@pytest.mark.parametrize("order", list(ORDERS))
def test_a_scale_by_einsum(order, always):
    def layer(times):
        def forward(scale, x, w):
            return times(jax.nn.silu(x @ w), scale) ** 2

        if order == "inference":
            return forward
        return ORDERS[order](lambda *arguments: forward(*arguments).astype(np.float32).sum())

    by_einsum = layer(lambda y, scale: jnp.einsum("...k,k->...k", y, scale))
    assert_alike(layer(jnp.multiply), by_einsum, [*halves((N,)), *LAYER])


def dequantized(codes, scales):
    groups = codes.reshape(-1, 128, codes.shape[-1]).astype(scales.dtype)
    return (groups * scales[:, None]).reshape(codes.shape)


INT4 = [*halves((8, 4096)), jax.ShapeDtypeStruct((4096, 4096), jnp.int4), *halves((32, 4096))]


def decode(x, codes, scales):
    return x @ dequantized(codes, scales)


def test_int4_weights_with_heads():
    def by_heads(x, codes, scales):
        w = dequantized(codes, scales).reshape(32, 128, -1)
        return jnp.einsum("bthk,hkd->btd", x.reshape(8, 1, 32, 128), w)

    assert_alike(decode, by_heads, INT4)


def on(mesh, arguments, specs):
    return [
        jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=jax.NamedSharding(mesh, spec))
        for own, spec in zip(arguments, specs, strict=True)
    ]


@pytest.mark.every_jax
def test_int4_weights_under_shard_map():
    mesh, specs = make_mesh(AxisType.Explicit, shape=(2, 1)), (jax.P("data"), jax.P(), jax.P())
    mapped = jax.shard_map(decode, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=True)
    assert_alike(decode, mapped, INT4, on(mesh, [*halves((16, 4096)), *INT4[1:]], specs))


def test_int4_weights_with_k_over_one_device():
    mesh = make_mesh(AxisType.Explicit, shape=(1, 1))

    def summed(x, codes, scales):
        return jnp.dot(x, dequantized(codes, scales), out_sharding=jax.P())

    expected = fused_work(decode, *INT4)
    with jax.set_mesh(mesh):
        specs = jax.P(None, "model"), jax.P("model"), jax.P("model")
        assert fused_work(summed, *on(mesh, INT4, specs)) == expected != []


INT8 = [*halves((8, 4096)), jax.ShapeDtypeStruct((4096, 14336), np.int8), *halves((14336,))]
ON_ROWS = {
    "a gate": (lambda x, w: gate(*jnp.split(x @ w, 2, -1)), LAYER),
    "a LoRA sum": (
        lambda x, w, a, b: x @ w + (x @ a) @ b,
        halves((16384, 1024), (1024, 4096), (1024, 16), (16, 4096)),
    ),
    "int4": (decode, INT4),
    "int8": (lambda x, values, scales: x @ (values.astype(x.dtype) * scales), INT8),
}


@pytest.mark.parametrize("name", list(ON_ROWS))
def test_rows_over_an_explicit_axis(name):
    function, (x, *weights) = ON_ROWS[name]
    mesh, expected = make_mesh(AxisType.Explicit, shape=(2, 1)), fused_work(function, x, *weights)
    arguments = [*halves((2 * x.shape[0], x.shape[1])), *weights]
    with jax.set_mesh(mesh):
        specs = [jax.P("data"), *[jax.P()] * len(weights)]
        assert fused_work(function, *on(mesh, arguments, specs)) == expected != []


MISSED = {
    "add is no step": lambda codes, scales: dequantized(codes, scales) + scales[0],
    "mul is no step": lambda codes, scales: dequantized(codes, scales) * scales[0],
    "blocks of one size": lambda codes, scales: (
        codes.reshape(128, 32, -1).astype(scales.dtype) * scales
    ).reshape(codes.shape),
}


@pytest.mark.parametrize("why", list(MISSED))
def test_explain_says_why_weights_are_written_out(why):
    (gemm,) = explain(fuse(lambda x, *stored: x @ MISSED[why](*stored)), *INT4)
    assert "dequantises the weights on every call" in gemm.reason
    assert why in gemm.reason


def losses(z, labels):
    logs = jax.nn.log_softmax(z.astype(np.float32))
    return -jnp.take_along_axis(logs, labels[:, None], -1)


WEIGHTS = {
    "int8": (lambda values, scales: values.astype(scales.dtype) * scales, np.int8, 1),
    "int4": (dequantized, jnp.int4, 32),
}


@pytest.mark.parametrize("name", list(WEIGHTS))
@pytest.mark.parametrize("head", [lambda z, _: z.argmax(-1), losses], ids=["argmax", "losses"])
def test_statistics_of_a_product_with_dequantised_weights(head, name):
    weights, dtype, blocks = WEIGHTS[name]
    x, w, scales = halves((4096, 4096), (4096, 32768), (blocks, 32768))
    labels = jax.ShapeDtypeStruct((4096,), np.int32)
    ((_, expected),) = fused_work(lambda y, x, w: head(x @ w, y), labels, x, w)
    actual = fused_work(
        lambda y, x, *stored: head(x @ weights(*stored), y),
        labels,
        x,
        w.update(dtype=dtype),
        scales,
    )
    assert [operations for _, operations in actual] == [expected]


@pytest.mark.parametrize("order", list(ORDERS))
@pytest.mark.parametrize("name", [*HALVES, "a plain split"])
def test_the_values_of_a_gate_on_an_explicit_mesh(name, order, always):
    halves_of = HALVES.get(name, lambda z: jnp.split(z, 2, -1))
    function = ORDERS[order](lambda x, w: (gate(*halves_of(x @ w)) ** 2).mean())
    mesh = make_mesh(AxisType.Explicit, shape=(2, 1))
    with jax.set_mesh(mesh):
        arguments = place(mesh, arrays((64, 16), (16, N)), [jax.P("data"), jax.P()])
        check_fused(function, *arguments, tolerance=1e-4)


def test_an_addend_may_be_an_iota():
    def function(x, w):
        return jnp.tanh(x @ w + jax.lax.broadcasted_iota(x.dtype, (16, 24), 1) / 16)

    check_fused(
        lambda x, w: function(x, w) + (x[0] + jnp.arange(8.0)).sum(), *arrays((16, 8), (8, 24))
    )
