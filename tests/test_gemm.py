"""Each argument of cutlass_gemm, in values and in gradients."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, GemmConfig, cutlass_gemm
from tests.oracle import arrays, assert_close, check, check_with_gradients


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 7), (7, 3)),
        ((7,), (7, 3)),
        ((5, 7), (7,)),
        ((7,), (7,)),
        ((1, 1), (1, 1)),
        ((5, 1), (1, 3)),
        ((2, 5, 7), (7, 3)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((2, 1, 5, 7), (4, 7, 3)),
        ((2, 1, 3, 1, 2, 5, 7), (2, 1, 2, 2, 7, 3)),
    ],
)
def test_shapes_are_those_of_matmul(a, b):
    check_with_gradients(lambda gemm, a, b: gemm(a, b, activation="tanh"), *arrays(a, b))


@pytest.mark.parametrize(("left", "right"), list(itertools.product([False, True], repeat=2)))
def test_transposes_leave_the_bias_on_the_last_axis(left, right):
    def layer(gemm, a, b, bias):
        return gemm(a, b, bias=bias, transpose_a=left, transpose_b=right)

    check_with_gradients(layer, *arrays((2, 8, 8), (8, 8), (8,)))


@pytest.mark.parametrize(
    "names", ["alpha", "c", "c beta", "bias", "alpha c beta", "alpha c beta bias"]
)
def test_terms(names):
    shapes = {"alpha": (), "beta": (), "c": (5, 3), "bias": (3,)}
    a, b, *values = arrays((5, 7), (7, 3), *map(shapes.get, names.split()))
    terms = dict(zip(names.split(), values, strict=True))
    check_with_gradients(lambda gemm, a, b, terms: gemm(a, b, **terms), a, b, terms)


@pytest.mark.parametrize("shape", [(), (1,), (5, 1), (1, 3), (2, 1, 1), (2, 1, 3), (2, 5, 3)])
def test_c_and_bias_broadcast(shape):
    def layer(gemm, a, b, c, bias):
        return gemm(a, b, c, beta=0.5, bias=bias, activation=jnp.sin)

    check_with_gradients(layer, *arrays((2, 5, 7), (7, 3), shape, shape))


def test_the_activation_comes_before_the_epilogue():
    def layer(gemm, a, b, c):
        return gemm(a, b, c, alpha=2, activation="relu", epilogue=lambda z: z - 1)

    check(layer, *arrays((5, 7), (7, 3), (5, 3)))


def test_alpha_scales_only_the_product():
    ones = jnp.ones((8, 8), jnp.bfloat16)
    value, tangent = jax.jvp(lambda x: cutlass_gemm(ones, ones, alpha=x, bias=1), [2.0], [1.0])
    np.testing.assert_array_equal(value, 17 * ones)
    np.testing.assert_array_equal(tangent, 8 * ones)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["traced", "static"])
def test_a_zero_beta_hides_nan(wrap):
    a, c = jnp.ones((130, 16), jnp.bfloat16), jnp.full((130, 130), jnp.nan, jnp.bfloat16)
    assert (wrap(lambda beta: cutlass_gemm(a, a.T, c, beta=beta))(0) == 16).all()


def test_a_zero_beta_hides_nan_from_gradients_but_its_own():
    a, c = jnp.ones((4, 4)), jnp.arange(16.0).reshape(4, 4)
    gradients = jax.jit(
        jax.grad(lambda a, c, beta: cutlass_gemm(a, a, c, beta=beta).sum(), (0, 1, 2))
    )
    assert gradients(a, c, 0.0)[2] == c.sum()
    in_a, in_c, _ = gradients(a, c * jnp.nan, 0.0)
    assert (in_a == 8).all() and (in_c == 0).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_pair_shares_a_and_alpha(transposed):
    def gated(gemm, a, gate, up, alpha):
        return gemm(
            a,
            (gate, up),
            alpha=alpha,
            transpose_b=transposed,
            epilogue=lambda g, u: jax.nn.silu(g) * u,
        )

    check_with_gradients(gated, *arrays((2, 5, 8), (8, 8), (8, 8), ()))


@pytest.mark.parametrize("used", [0, 1])
def test_an_epilogue_may_ignore_half_of_a_pair(used):
    def half(gemm, a, *pair):
        return gemm(a, pair, epilogue=lambda *products: products[used])

    check_with_gradients(half, *arrays((5, 8), (8, 3), (8, 3)))


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        *((ColumnMajor(), rows) for rows in [(5,), (1,), (2, 5)]),
        *((ColumnMajorInterleaved(k), (2, 5)) for k in [1, 3, 4, 12]),
        (ColumnMajorInterleaved(4), (1,)),
    ],
)
def test_layouts(layout, rows):
    def layer(gemm, a, b, bias):
        return gemm(a, b, bias=bias, activation="tanh", out_layout=layout)

    check_with_gradients(layer, *arrays((*rows, 7), (7, 12), (12,)))


@pytest.mark.parametrize("layout", [ColumnMajor(), ColumnMajorInterleaved(4)])
def test_layouts_of_a_bare_mapped_product(layout):
    def mapped(gemm, a, b):
        return jax.vmap(lambda a: gemm(a, b, out_layout=layout), 1)(a)

    check_with_gradients(mapped, *arrays((5, 2, 7), (7, 12)))


def test_a_layout_refuses_a_pytree():
    a, b = arrays((5, 7), (7, 12))
    with pytest.raises(ValueError, match="single unreduced"):
        cutlass_gemm(a, b, epilogue=lambda z: {"z": z}, out_layout=ColumnMajor())


def test_a_layout_applies_to_an_epilogue_that_transposes():
    def layer(gemm, a, b):
        return gemm(a, b, epilogue=lambda z: z.T, out_layout=ColumnMajorInterleaved(2))

    check_with_gradients(layer, *arrays((6, 7), (7, 6)))


@pytest.mark.parametrize(
    ("a", "b"), [((4, 0), (0, 3)), ((0, 4), (4, 3)), ((4, 4), (4, 0)), ((0, 4, 5), (5, 3))]
)
def test_empty_sizes(a, b):
    def layer(gemm, a, b, bias):
        return gemm(a, b, bias=bias, epilogue=lambda z: (jnp.tanh(z), z.sum(-1), z.sum()))

    check_with_gradients(layer, *arrays(a, b, b[-1:]))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_empty_sizes_with_a_layout(m, k, n):
    def layer(gemm, a, b):
        if gemm is cutlass_gemm:
            return gemm(a, b, bias=2, out_layout=ColumnMajorInterleaved(2))
        return jnp.full((n // 2, m, 2), 2.0)

    check_with_gradients(layer, *arrays((m, k), (k, n)))


def test_an_empty_vmap():
    def mapped(gemm, a, b):
        return jax.vmap(lambda a: gemm(a, b, activation="gelu"))(a)

    check_with_gradients(mapped, *arrays((0, 4, 5), (5, 3)))


def test_odd_sizes_need_no_padding():
    def layer(a, b):
        return cutlass_gemm(a, b, bias=1, activation="relu")

    value, pull_back = jax.vjp(layer, jnp.ones((1, 107), "f2"), jnp.ones((107, 105), "f2"))
    in_a, in_b = pull_back(jnp.ones_like(value))
    assert (value == 108).all() and (in_a == 105).all() and (in_b == 1).all()


def test_numpy_arrays_and_python_numbers():
    a, b = arrays((5, 7), (7, 3), dtype=np.float64)
    result = cutlass_gemm(a[::-1], b.T.copy().T, 2, alpha=np.int8(3), beta=0.5, precision="highest")
    assert result.dtype == jnp.float32
    assert_close(result, 3 * a[::-1] @ b + 1)


@pytest.mark.parametrize("config", [GemmConfig(), GemmConfig(kernel="simt", split_k=2)])
def test_a_config_changes_no_value(config):
    a, b = arrays((5, 70), (70, 3))
    assert_close(cutlass_gemm(a, b, precision="highest", config=config), np.float64(a) @ b)


def test_it_ignores_strict_promotion_settings():
    a, b, bias = arrays((4, 8), (8, 8), (8,), dtype=jnp.bfloat16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(
            lambda a: cutlass_gemm(a, b, bias=bias, epilogue=lambda z: (z * bias[None]).sum())
        )(a)
    assert_close(gradient, np.tile(np.float64(b) @ np.float64(bias), (4, 1)))
