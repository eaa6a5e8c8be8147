"""A product that quantises its own result gives what a quantiser after it would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse, ragged_dot
from jax_cutlass._base.jaxprs import equations_in
from tests.float8.checks import check_parts, every_dot, normal
from tests.fusion.checks import error, gelu_mlp, halves, swiglu_mlp, with_pullback
from tests.kernels.harness import E4M3, integers, recording


def tile(rows, columns, schedule="cooperative", cluster=(1, 1)):
    return GemmConfig(tile_m=rows, tile_n=columns, schedule=schedule, cluster=cluster)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "config",
    [tile(128, 256), tile(256, 128, cluster=(1, 2)), tile(64, 128, "pingpong")],
    ids=["two blocks", "two strips", "pingpong"],
)
@pytest.mark.sweep
def test_tiles_with_edges_and_extreme_rows(config):
    rows = np.float32(2) ** np.linspace(-120, 100, 150).round()[:, None]
    rows[[3, 70, 71], 0] = 0, np.nan, np.inf

    def layer(x, w, rows, matrix):
        def epilogue(z):
            return ((z + matrix) * rows).astype("bfloat16")

        return cutlass_gemm(x, w, epilogue=epilogue, config=config)

    shapes = (150, 72), (72, 384), (150, 384)
    x, w, matrix = (integers(shape, "bfloat16") for shape in shapes)
    h, values, scales = check_parts(layer, x, w, rows.astype("float32"), matrix)
    restored = values.astype("float64") * np.repeat(scales, 128, -1)
    assert error(restored[80] / rows[80], h[80].astype("float64") / rows[80]) < 0.04
    assert not restored[3].any()


@pytest.mark.usefixtures("kernels")
def test_a_batch_of_pairs_with_two_results():
    def layer(x, gate, up):
        def epilogue(g, u):
            return (g * u).astype("bfloat16"), (g - u).astype("bfloat16")

        return cutlass_gemm(x, (gate, up), epilogue=epilogue, transpose_b=True)

    shapes = (2, 40, 272), (2, 256, 272), (2, 256, 272)
    check_parts(layer, *(integers(shape, E4M3, seed) for seed, shape in enumerate(shapes)))


@pytest.mark.usefixtures("kernels")
def test_groups():
    x, w = integers((150, 40), "bfloat16"), integers((3, 40, 128), "bfloat16")
    check_parts(ragged_dot, x, w, np.array([70, 0, 41], np.int32))


def count_quantized(function, *arguments):
    return [own.result_dtypes.count(E4M3) for own in explain(function, *arguments)]


def residual_mlp(x, gate, up, down):
    h = jax.nn.gelu(x @ gate)
    return h @ down + x, h


def scanned(x, gate, up, down):
    return jax.lax.scan(lambda x, _: (x + swiglu_mlp(x, gate, up, down), None), x, length=2)[0]


def late_operand(x, gate, up, down):
    """The scale is ready only after the product that it meets."""
    z = x @ gate
    return (z * (x @ up).mean(-1, keepdims=True)) @ down


def own_statistic(x, gate, up, down):
    z = x @ gate
    return (z / abs(z).max(-1, keepdims=True)) @ down


def frozen(x, gate, up, down):
    return jax.grad(lambda x: (swiglu_mlp(x, gate, up, down) * x).astype("float32").sum())(x)


def experts(x, gate, up, down):
    sizes = np.array([50, 30], np.int32)
    gate, up, down = (jnp.stack([w, w[::-1]]) for w in (gate, up, down))
    x = x.reshape(-1, x.shape[-1])
    g, u = (jax.lax.ragged_dot(x, w, sizes) for w in (gate, up))
    return jax.lax.ragged_dot(jax.nn.silu(g) * u, down, sizes)


# Each with how many results its kernels quantise.
PROGRAMS = {
    "gated": (swiglu_mlp, 1),
    "biased": (lambda x, gate, up, down: gelu_mlp(x, gate, up[0], down, up[:, 0]), 1),
    "flattened": (lambda x, gate, up, down: jnp.tanh(x @ gate).reshape(96, -1) @ down, 1),
    "also returned": (residual_mlp, 1),
    "scan": (scanned, 1),
    "vmap": (jax.vmap(swiglu_mlp, (0, None, None, None)), 1),
    "transposed": (lambda x, gate, up, down: down.T @ jnp.tanh(gate.T @ x[0].T), 0),
    "all batch axes": (
        lambda x, g, u, w: jnp.einsum("rnk,rnk->rn", *[g.reshape(2, 256, 36)] * 2) @ w[:, :2],
        0,
    ),
    "padded": (lambda x, *w: swiglu_mlp(x, w[0][:, :200], w[1][:, :200], w[2][:200]), 0),
    "late operand": (late_operand, 0),
    "own statistic": (own_statistic, 0),
    "frozen weights": (frozen, 3),
    "experts": (experts, 1),
    "training": (lambda x, *w: with_pullback(swiglu_mlp)(x, x, *w), 0),
}


def check_program(cost_model, function, count, **options):
    """With every quantiser in an epilogue that can take it, and with none."""
    x, *weights = normal((2, 48, 72), (72, 256), (72, 256), (256, 72))
    results = []
    for wanted, share in [(count, -1), (0, 1e9)]:
        cost_model.assume("xla", quantizing_error=share)
        fused = every_dot(lambda *arrays: function(*arrays))
        assert sum(count_quantized(fused, x, *weights)) == wanted
        results.append(jax.tree.leaves(jax.jit(fused, **options)(12 * x, *weights)))
    # The order of a sum may differ, and tip a few roundings.
    assert max(map(error, *results)) < 0.003


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_programs_give_the_same(name, cost_model):
    check_program(cost_model, *PROGRAMS[name])


@pytest.mark.every_jax
def test_on_a_cpu(cost_model):
    check_program(cost_model, frozen, 3)


def test_on_two_devices(emulator, cost_model):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = {"in_specs": (jax.P("d"), *[jax.P()] * 3), "out_specs": jax.P("d")}
    with recording() as launches:
        check_program(cost_model, jax.shard_map(swiglu_mlp, mesh=mesh, **specs), 1)
    assert any("BlockValuesResult" in launch.source.text for launch in launches)
    # Only the lowering learns that XLA divides this one.
    check_program(cost_model, swiglu_mlp, 1, out_shardings=NamedSharding(mesh, jax.P("d")))


def test_inference_at_a_real_size():
    x, up, down = halves((8192, 4096), (4096, 14336), (14336, 4096))
    fused = fuse(swiglu_mlp, float8=True)
    assert [own.result_dtypes for own in explain(fused, x, up, up, down)] == [
        (E4M3, "float32"),
        ("bfloat16",),
    ]
    jaxpr = jax.make_jaxpr(fused)(x, up, up, down)
    hidden = [
        v for eqn in equations_in(jaxpr) for v in eqn.outvars if v.aval.shape == (8192, 14336)
    ]
    assert [var.aval.dtype.name for var in hidden] == [E4M3]


def test_a_given_config_stays():
    def layer(x, up, down):
        return cutlass_gemm(x, up, activation="relu", config=GemmConfig(tile_n=64)) @ down

    first, _ = explain(every_dot(layer), *halves((256, 128), (128, 256), (256, 128)))
    assert (first.config.tile_n, first.result_dtypes) == (64, ("bfloat16",))
