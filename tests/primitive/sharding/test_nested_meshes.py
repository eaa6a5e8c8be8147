"""Regions whose mesh axes are of another kind than those of the mesh around them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import fuse
from tests.emulator import CALL_NAME
from tests.kernels.harness import integers
from tests.oracle import arrays, assert_close, with_gradients
from tests.primitive.meshes import EVERY, LAYER, check_sharded, compile_on, layer, make_mesh

pytestmark = [pytest.mark.usefixtures("emulated_float32"), pytest.mark.every_jax]


def over_auto_axes(function):
    """Off a mesh, where the oracle runs, it is the function itself."""

    def wrapped(*arguments):
        if jax.sharding.get_abstract_mesh().empty:
            return function(*arguments)
        return jax.sharding.auto_axes(function, out_sharding=P())(*arguments)

    return wrapped


def statistics(gemm, x, w, bias):
    return gemm(x, w, bias=bias, epilogue=lambda z: jnp.tril(z).max(-1))


@pytest.mark.parametrize("function", [layer, statistics])
@pytest.mark.parametrize(
    "specs",
    [[P(None, EVERY), P(EVERY), P()], [P("data"), P(None, "model"), P("model")]],
    ids=["k", "space"],
)
def test_auto_axes_inside_an_explicit_mesh(function, specs):
    @with_gradients
    def step(gemm, *values):
        return over_auto_axes(functools.partial(function, gemm))(*values)

    check_sharded(make_mesh(AxisType.Explicit), step, arrays(*LAYER), specs)


@pytest.mark.parametrize(
    "options", [{"take": lambda _: True}, {"float8": lambda _: True}], ids=["take", "float8"]
)
def test_fuse_takes_a_sharded_sum_inside_auto_axes(options):
    x, g = (integers((1024, 16), "float32", seed, largest=1) / 16 for seed in range(2))
    x, g = x.astype(jnp.bfloat16), g.astype(jnp.bfloat16)
    function = fuse(over_auto_axes(lambda x, g: jnp.tanh(x.T @ g)), **options)
    with jax.default_matmul_precision("default"):
        compiled, result = compile_on(
            make_mesh(AxisType.Explicit), function, [x, g], [P(EVERY)] * 2
        )
    assert CALL_NAME in compiled.as_text()
    assert_close(result, np.tanh(np.float64(x).T @ np.float64(g)))


def test_explicit_axes_inside_an_auto_mesh():
    specs = (P(None, EVERY), P(EVERY), P())

    def function(gemm, *values):
        own = functools.partial(layer, gemm)
        if jax.sharding.get_abstract_mesh().empty:
            return own(*values)
        return jax.sharding.explicit_axes(own, in_sharding=specs)(*values)

    check_sharded(make_mesh(AxisType.Auto), function, arrays(*LAYER), specs)
