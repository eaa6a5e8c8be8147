"""Calls inside shard_map, wholly and partly manual, on the emulated kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import cutlass_gemm
from tests.lowered import collectives
from tests.oracle import arrays, assert_close, in_float64, plain_gemm, with_gradients
from tests.primitive.meshes import (
    EVERY,
    LAYER,
    SPLITS,
    check_sharded,
    compile_on,
    custom_layer,
    layer,
    make_mesh,
)

pytestmark = [pytest.mark.usefixtures("emulated_float32"), pytest.mark.every_jax]


def in_shard_map(function, in_specs, out_specs, **options):
    """Our side runs inside shard_map. The definition sees whole arrays."""

    def mapped(gemm, *arguments):
        own = functools.partial(function, gemm)
        if gemm is cutlass_gemm:
            own = jax.shard_map(own, in_specs=tuple(in_specs), out_specs=out_specs, **options)
        return own(*arguments)

    return mapped


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("function", [layer, custom_layer])
def test_shard_map(mesh, function, check_vma):
    specs = [*SPLITS["space"], P("model")]
    mapped = in_shard_map(function, specs, P(*EVERY), check_vma=check_vma)
    check_sharded(mesh, with_gradients(mapped), arrays(*LAYER), specs)


@pytest.mark.parametrize("specs", [[P(), P(), P("model")], [P("model"), P(), P()]], ids=str)
def test_shard_map_with_custom_rules_on_values_that_do_not_vary(mesh, specs):
    def function(gemm, x, w, scales):
        def epilogue(z):
            return (jax.nn.softplus(z) * jax.nn.relu(scales)).max(-1)

        return gemm(x, w, epilogue=epilogue)

    # Whichever input is sharded has a first axis that only it has.
    shapes = [(1, 16, 32), (32, 24), (1, 1, 24)]
    shapes = [(4, *shape[1:]) if spec else shape for shape, spec in zip(shapes, specs, strict=True)]
    values = arrays(*shapes)

    def mapped(gemm, x, w, scales):
        return jax.vmap(lambda x: jax.vmap(lambda s: function(gemm, x, w, s))(scales))(x).reshape(
            -1, 16
        )

    check_sharded(mesh, with_gradients(in_shard_map(mapped, specs, P("model"))), values, specs)


def test_replicated_weights_get_the_global_gradient_in_shard_map(mesh):
    def total(x, w, bias):
        return lax.psum(cutlass_gemm(x, w, bias=bias, epilogue=jnp.sum), "model")

    specs = (P("model"), P(), P())
    values = [np.repeat(np.float32([1, 2, 3, 4]), 32).reshape(16, 8), *arrays((8, 8), (8,))]
    for gradients in (
        jax.grad(jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=P()), (1, 2)),
        jax.shard_map(jax.grad(total, (1, 2)), mesh=mesh, in_specs=specs, out_specs=P()),
    ):
        in_w, in_bias = jax.device_get(compile_on(mesh, gradients, values, specs)[1])
        assert (in_w == 40).all() and (in_bias == 16).all()


PARTLY_MANUAL = in_shard_map(layer, [P("data"), P(), P()], P("data"), axis_names={"data"})


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(AxisType.Explicit, (2, 4)), (AxisType.Auto, (1, 4)), (AxisType.Auto, (4, 1))],
    ids=["Explicit", "no real Manual", "no real Auto"],
)
def test_a_partly_manual_region(kind, shape):
    mesh, specs = make_mesh(kind, shape=shape), [*SPLITS["space"], P("model")]
    compiled, _ = check_sharded(mesh, PARTLY_MANUAL, arrays(*LAYER), specs)
    # JAX 0.10 gathers along Explicit axes wherever one shard_map holds another.
    assert not collectives(compiled) or (
        kind == AxisType.Explicit and jax.__version_info__ < (0, 11)
    )


@pytest.mark.parametrize(
    ("kinds", "shape", "function"),
    [
        ([AxisType.Auto], (2, 4), PARTLY_MANUAL),
        ([AxisType.Explicit, AxisType.Auto], (2, 4), layer),
        ([AxisType.Explicit, AxisType.Auto], (1, 4), layer),
    ],
)
def test_xla_takes_over_beside_auto_axes_and_says_so(kinds, shape, function):
    step, values = with_gradients(function), arrays(*LAYER)
    mesh = make_mesh(*kinds, shape=shape)
    with pytest.warns(UserWarning, match="XLA runs this product"):
        _, results = compile_on(
            mesh, functools.partial(step, cutlass_gemm), values, [*SPLITS["k"], P()]
        )
    assert_close(results, in_float64(functools.partial(step, plain_gemm), *values))
