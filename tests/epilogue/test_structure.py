"""Operands, indices, several results and reductions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm
from tests.oracle import arrays, assert_close, check, check_with_gradients


def check_epilogue(epilogue, *shapes, rows=(2, 6)):
    """The product is [*rows, 8], and the epilogue also gets arrays of these shapes."""

    def layer(gemm, a, b, *others):
        return gemm(a, b, epilogue=lambda z: epilogue(z, *others))

    return check_with_gradients(layer, *arrays((*rows, 16), (16, 8), *shapes))


def test_closed_over_arrays_of_every_shape():
    def epilogue(z, scalar, row, column, matrix, whole, each):
        return jnp.tanh(scalar * z + row) * column + matrix * whole - each

    check_epilogue(epilogue, (), (8,), (6, 1), (6, 8), (2, 6, 8), (2, 1, 1))


def test_operands_that_are_rearranged_or_computed_first():
    def epilogue(z, flat, transposed, vector, left, right):
        return z * flat.reshape(6, 8) + transposed.T * vector[::2] + jax.nn.softmax(left @ right)

    check_epilogue(epilogue, (48,), (8, 6), (16,), (6, 3), (3, 8))


def test_one_vector_along_both_axes():
    check_epilogue(lambda z, v: z * (v[:, None] - v), (8,), rows=(8,))


def test_a_causal_mask():
    def epilogue(z):
        position = lax.broadcasted_iota("float32", z.shape, 0)
        return jnp.where(jnp.arange(6)[:, None] >= jnp.arange(8), z, -1e4), jnp.triu(z) + position

    check_epilogue(epilogue)


def test_dropout():
    check_epilogue(lambda z: z * jax.random.bernoulli(jax.random.key(0), np.float32(0.5), z.shape))


def test_a_pytree_of_several_dtypes():
    def epilogue(z, bias):
        twice = jnp.exp(z)
        return {"same": [twice, twice], "mask": z > bias, "half": z.astype("f2"), "aside": bias * 2}

    def layer(gemm, a, b, bias):
        return gemm(a, b, epilogue=lambda z: epilogue(z, bias))

    results, _ = check_with_gradients(layer, *arrays((6, 16), (16, 8), (8,)), tolerance=2**-9)
    assert (results["mask"].dtype, results["half"].dtype) == ("bool", "float16")


def test_an_epilogue_that_ignores_the_product():
    check_epilogue(lambda z, row: jnp.zeros_like(z) + row, (8,))


def test_a_result_with_moved_axes():
    check_epilogue(lambda z, v: (jnp.sin(z).transpose(2, 0, 1) * v, z[:, None]), (6,))


@pytest.mark.parametrize("axis", [-1, 1, (0, 1), None])
def test_reductions(axis):
    def epilogue(z, row):
        y = jnp.tanh(z) * row
        return y, y.sum(axis), jnp.square(y).mean(axis, keepdims=True), y.max(axis), z.min(axis)

    check_epilogue(epilogue, (8,))


@pytest.mark.parametrize("axis", [-1, (0, 1), (1, 2), None])
def test_a_sum_alone(axis):
    check_epilogue(lambda z, row: (jnp.sin(z) * row).sum(axis), (8,))


@pytest.mark.parametrize("rows", [(), (1,), (3, 1)])
def test_reductions_over_short_axes(rows):
    check_epilogue(lambda z: (z.sum(-1), z.max(), z.mean(), z.min(-min(2, z.ndim))), rows=rows)


def test_small_work_after_a_reduction():
    def epilogue(z, weights):
        return lax.rsqrt(jnp.square(z).mean(-1) + 1e-6) * weights, jnp.log(jnp.exp(z).sum(-1)).sum()

    check_epilogue(epilogue, (6,))


def test_reductions_of_integers_and_booleans():
    check_epilogue(lambda z: (z, (z > 0).sum(-1), (z > 1).any(-1), (z < 1).all(1), (z > 0).mean()))


def test_a_masked_reduction():
    def epilogue(z):
        mask = jnp.arange(8) < 5
        return z.sum(-1, where=mask), z.max(-1, where=mask, initial=0)

    check_epilogue(epilogue)


def test_tied_maxima_share_the_gradient():
    ones = jnp.ones((4, 4), jnp.bfloat16)
    gradient = jax.grad(lambda b: cutlass_gemm(ones, b, epilogue=lambda z: z.max(-1)).sum())(ones)
    assert (gradient == 1).all()


def test_the_gradient_of_a_maximum_is_that_of_the_unrounded_product():
    def layer(gemm, a, b):
        return gemm(a, b, epilogue=lambda z: z.max(-1))

    check_with_gradients(layer, *arrays((32, 64), (64, 200), dtype=jnp.bfloat16))


@pytest.mark.every_jax
@pytest.mark.xfail(
    jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu",
    reason="its XLA fuses across barriers on the CPU",
    raises=AssertionError,
    strict=True,
)
def test_the_gradient_of_a_maximum_survives_xlas_recomputation():
    def layer(gemm, a, b, c):
        return gemm(a, b, epilogue=lambda z: (jnp.tanh(z) / 3 + c).max(-2))

    # At this level, two of XLA's CPU fusions round that expression differently.
    wrap = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    check_with_gradients(layer, *arrays((2, 2, 16), (16, 8), (2, 8)), wrap=wrap)


def test_nan_and_infinity_reach_reductions():
    c = np.zeros((4, 8), np.float32)
    c[:3, 5] = [np.nan, np.inf, -np.inf]

    def layer(gemm, a, b):
        return gemm(a, b, c, epilogue=lambda z: (z.sum(-1), z.max(-1), z.min(-1), z.max()))

    check(layer, *arrays((4, 16), (16, 8)))


def test_an_unused_result_spoils_no_gradient():
    def layer(gemm, a, b):
        return gemm(a, b, epilogue=lambda z: (jnp.tanh(z), jnp.sqrt(z), jnp.log(z)))[0]

    check_with_gradients(layer, *arrays((6, 16), (16, 8)))


def test_a_gemm_inside_an_epilogue():
    def adapted(gemm, x, w, down, up):
        return gemm(x, w, epilogue=lambda z: z + gemm(gemm(x, down), up, alpha=2))

    check_with_gradients(adapted, *arrays((6, 16), (16, 8), (16, 2), (2, 8)))


def test_side_effects_that_do_not_need_the_product_happen_once():
    seen = []

    def epilogue(z):
        jax.debug.callback(seen.append, 7)
        return z

    a, b = arrays((6, 16), (16, 8), dtype=jnp.bfloat16)
    assert_close(cutlass_gemm(a, b, epilogue=epilogue), np.float64(a) @ np.float64(b))
    jax.effects_barrier()
    assert seen == [7]
