"""A factor that several of XLA's large dots read is written once, and the dots stay apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.pieces import data


def block(x, gain, wq, wk, up):
    normed = x * gain
    q, k = lax.optimization_barrier((normed @ wq, normed @ wk))
    return k, jax.nn.relu(q @ up) ** 2


def shapes(tokens, width):
    square = width, width
    return [(tokens, width), (width,), square, (width, width // 4), square]


def abstract(tokens, width):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes(tokens, width)]


def only_last(gemm):
    return "max" in gemm.operations


def barriers(function, *arguments):
    equations = equations_in(jax.make_jaxpr(function)(*arguments))
    return sum(eqn.primitive.name == "optimization_barrier" for eqn in equations)


@needs_xla_for_gpus
def test_xla_neither_merges_the_dots_nor_computes_their_factor_in_them():
    def opcodes_beside_dots(function):
        bodies = compile_for_h100(function, *abstract(8192, 2048)).computations
        opcodes = [{each.opcode for each in body.values()} for body in bodies]
        return set().union(*(own for own in opcodes if "dot" in own))

    assert opcodes_beside_dots(block) >= {"concatenate", "multiply"}
    assert opcodes_beside_dots(fuse(block)).isdisjoint({"concatenate", "multiply"})


def test_small_dots_and_programs_without_a_kernel_are_left_alone():
    large, small = abstract(8192, 2048), abstract(8, 2048)
    assert barriers(fuse(block), *large) == 2
    assert barriers(fuse(block, take=only_last), *small) == 1
    assert barriers(fuse(block, take=lambda gemm: False), *large) == 1


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: lambda *xs: jax.vmap(f)(*(jnp.stack([x, -x]) for x in xs)),
        lambda f: lambda *xs: jax.jvp(f, xs, xs),
        lambda f: lambda *xs: jax.vjp(f, *xs)[1](f(*xs)),
    ],
    ids=["jit", "vmap", "jvp", "vjp"],
)
@pytest.mark.every_jax
def test_the_values_stay(cost_model, around):
    cost_model.fill_the_gpu()
    arguments = data(*shapes(24, 32), dtype="float32")
    fused = jax.jit(fuse(block, take=only_last))
    assert barriers(fused, *arguments) == 2
    actual, expected = (jax.jit(around(f))(*arguments) for f in (fused, block))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
