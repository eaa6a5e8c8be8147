"""fuse keeps each dot's sharding, under every kind of mesh."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_cutlass import dot_general, explain, fuse
from jax_cutlass._fusion.pricing import choice
from jax_cutlass._primitive.dots import MIXED_MESH
from tests.fusion.checks import check_fused, ours
from tests.lowered import collectives
from tests.oracle import arrays, assert_close

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.every_jax]

X, UP, BIAS, DOWN = arrays((32, 8), (8, 16), (16,), (16, 8))
SPECS = (P("data"), P(None, "model"), P("model"), P("model"))


def mesh_of(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])


def placed(mesh):
    return [
        jax.device_put(array, NamedSharding(mesh, spec))
        for array, spec in zip((X, UP, BIAS, DOWN), SPECS, strict=True)
    ]


def mlp_loss(x, up, bias, down, out_sharding=None):
    hidden = jax.nn.gelu(x @ up + bias)
    return jnp.sin(jnp.dot(hidden, down, out_sharding=out_sharding)).sum()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_tensor_parallelism_gathers_nothing(kind):
    mesh = mesh_of(kind, kind)
    out_sharding = P("data") if kind == AxisType.Explicit else None
    step = jax.value_and_grad(lambda *a: mlp_loss(*a, out_sharding), (0, 1, 2, 3))
    with jax.set_mesh(mesh):
        arguments = placed(mesh)
        _, gradients = check_fused(step, *arguments)
        report = explain(fuse(step), *arguments)
        compiled = jax.jit(fuse(step)).lower(*arguments).compile()
    assert "tanh" in report[0].operations
    assert set(collectives(compiled)) == {"all-reduce"}
    for gradient, argument in zip(gradients, arguments, strict=True):
        assert gradient.sharding.is_equivalent_to(argument.sharding, argument.ndim)
    if kind == AxisType.Explicit:
        assert (report[0].m, report[0].n, report[0].k) == (16, 8, 8)
        assert report[1].reason == choice.SHARDED_SUM


def test_an_epilogue_ends_where_the_sharding_changes():
    def function(x, up, bias, _):
        return jnp.sin(jax.sharding.reshard(jnp.tanh(x @ up + bias), P("model", "data")))

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, AxisType.Explicit)):
        check_fused(function, *placed(mesh), kernels=1)


def test_a_replicated_mask_does_not_end_the_epilogue():
    def function(x, up, bias, _):
        return jnp.sin(jnp.where(jnp.arange(16) % 3 > 0, x @ up, bias))

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, AxisType.Explicit)):
        check_fused(function, *placed(mesh))
        assert "sin" in ours(fuse(function), *placed(mesh))[0].operations


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(where, check_vma):
    def local(x, up, bias, down):
        scaled = jax.nn.gelu(x @ up + bias) * (1 + lax.axis_index("data"))
        return jnp.sin(lax.psum(scaled @ down, "model"))

    mesh = mesh_of(AxisType.Auto, AxisType.Auto)

    def step(body):
        mapped = jax.shard_map(
            body, mesh=mesh, in_specs=SPECS, out_specs=P("data"), check_vma=check_vma
        )
        return jax.value_and_grad(lambda *a: mapped(*a).sum(), (0, 1, 2, 3))

    fused = step(fuse(local)) if where == "inside" else fuse(step(local))
    arguments = placed(mesh)
    assert_close(jax.jit(fused)(*arguments), jax.jit(step(local))(*arguments))
    assert "tanh" in ours(fused, *arguments)[0].operations


def test_auto_axes_beside_manual_ones_are_left_to_xla():
    mesh = mesh_of(AxisType.Auto, AxisType.Auto)
    function = jax.shard_map(
        lambda x, up: jnp.tanh(x @ up),
        mesh=mesh,
        in_specs=(P("data"), P()),
        out_specs=P("data"),
        axis_names={"data"},
    )
    (gemm,) = explain(fuse(function), X, UP)
    assert gemm.reason == MIXED_MESH


@pytest.mark.parametrize("out_sharding", [P("data"), P(), P("data", "model")])
def test_dot_general_follows_out_sharding(out_sharding):
    numbers = (((1,), (0,)), ((), ()))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, AxisType.Explicit)):
        _, up, _, down = placed(mesh)
        actual = dot_general(up, down, numbers, out_sharding=out_sharding)
        expected = lax.dot_general(up, down, numbers, out_sharding=out_sharding)
    assert jax.typeof(actual) == jax.typeof(expected)
    assert_close(actual, expected)
