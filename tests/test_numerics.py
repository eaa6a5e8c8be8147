"""Dtypes, rounding and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, ragged_dot
from tests.oracle import arrays, assert_close, check, check_with_gradients

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(jnp.dtype(dtype))


def result_dtype(operands, **options):
    a = jnp.ones((4, 4), operands)
    return jax.eval_shape(lambda: cutlass_gemm(a, a, **options)).dtype


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("int32", "float32", "float32"),
        ("bool", "bfloat16", "bfloat16"),
        ("int8", "int8", "int32"),
        ("int8", "float32", "float32"),
        ("int8", "float16", "float16"),
        ("bfloat16", "int4", "bfloat16"),
        (E4M3, E5M2, "bfloat16"),
        (E5M2, E5M2, "bfloat16"),
        ("float16", E4M3, "float16"),
    ],
)
def test_operands_promote(left, right, result):
    a, b = integers((5, 16), left), integers((16, 6), right, seed=1)
    product = cutlass_gemm(a, b)
    assert product.dtype == result
    np.testing.assert_array_equal(np.float64(product), np.float64(a) @ np.float64(b))


def test_a_weakly_typed_operand_follows_the_other():
    assert cutlass_gemm(jnp.full((4, 4), 1.0), jnp.ones((4, 4), "bfloat16")).dtype == "bfloat16"


WIDE, HALF = np.ones(4, np.float32), np.ones(4, np.float16)


@pytest.mark.parametrize(
    ("operands", "options", "expected"),
    [
        ("bfloat16", {"alpha": WIDE[0], "c": WIDE, "beta": WIDE[0], "bias": WIDE}, "bfloat16"),
        ("bfloat16", {"activation": "gelu"}, "bfloat16"),
        ("bfloat16", {"epilogue": lambda z: z * 2.5}, "bfloat16"),
        ("bfloat16", {"epilogue": lambda z: z + WIDE}, "float32"),
        ("bfloat16", {"epilogue": lambda z: z + HALF}, "float32"),
        ("bfloat16", {"epilogue": lambda z: lax.add(z, WIDE[None])}, "float32"),
        ("bfloat16", {"epilogue": lambda z: z.astype("float32")}, "float32"),
        ("bfloat16", {"epilogue": lambda z: z.astype(z.dtype)}, "bfloat16"),
        ("bfloat16", {"epilogue": lambda z: z.sum(-1)}, "bfloat16"),
        ("bfloat16", {"epilogue": lambda z: z.mean(dtype="float32")}, "float32"),
        ("bfloat16", {"epilogue": lambda z: z > 0}, "bool"),
        ("bfloat16", {"epilogue": lambda z: (z > 0).sum()}, "int32"),
        ("bfloat16", {"out_dtype": "float32"}, "float32"),
        ("bfloat16", {"out_dtype": float}, "float32"),
        ("float16", {"epilogue": lambda z: z + HALF}, "float16"),
        ("float32", {"out_dtype": jnp.int8}, "int8"),
        ("int8", {"alpha": 2, "bias": np.ones(4, np.int8)}, "int32"),
        ("int8", {"alpha": 1.0}, "float32"),
        ("int8", {"bias": HALF}, "float32"),
        ("int8", {"activation": "relu"}, "int32"),
        ("int8", {"activation": "gelu"}, "float32"),
        ("int8", {"epilogue": lambda z: z * HALF}, "float16"),
        (E4M3, {"alpha": WIDE[0]}, "bfloat16"),
    ],
)
def test_result_dtypes_are_those_of_plain_jax(operands, options, expected):
    assert result_dtype(operands, **options) == expected


def test_the_epilogue_sees_the_unrounded_product():
    a, b = jnp.array([[256, 1]], "bfloat16"), jnp.ones((2, 2), "bfloat16")
    lowered, summed = cutlass_gemm(a, b, epilogue=lambda z: (z - 256, (z - 256).sum()))
    assert (lowered == 1).all() and summed == 2
    assert (cutlass_gemm(a, b, bias=-256) == 1).all()
    assert (cutlass_gemm(a, b, out_dtype="float32") == 257).all()


def test_a_cast_in_the_epilogue_rounds():
    a, b = jnp.array([[256.0, 1.0]]), jnp.ones((2, 2))
    result = cutlass_gemm(a, b, epilogue=lambda z: z.astype("bfloat16").astype("float32") - 256)
    assert (result == 0).all()


def test_int8_is_exact_beyond_float32():
    a = jnp.full((2, 4097), 127, "int8")
    assert (cutlass_gemm(a, a.T, bias=2) == 127 * 127 * 4097 + 2).all()


def test_alpha_scales_an_int8_product_before_it_is_narrowed():
    a = jnp.full((2, 64), 127, "int8")
    result = cutlass_gemm(a, a.T, alpha=jnp.float16(2**-10), out_dtype="float16")
    assert result.dtype == "float16"
    assert (result == np.float16(127 * 127 * 64 / 1024)).all()


def test_relu_keeps_nan():
    a = jnp.ones((4, 8), "bfloat16").at[0, 3].set(jnp.nan)
    result = cutlass_gemm(a, jnp.ones((8, 8), "bfloat16"), activation="relu")
    assert jnp.isnan(result[0]).all() and (result[1:] == 8).all()


def test_gelu_is_the_tanh_form_unless_asked():
    a, b = jnp.full((1, 1), -3.0), jnp.ones((1, 1))
    exact = cutlass_gemm(a, b, activation=lambda z: jax.nn.gelu(z, approximate=False))
    np.testing.assert_allclose(cutlass_gemm(a, b, activation="gelu"), -0.0036374, atol=3e-7)
    np.testing.assert_allclose(exact, -0.0040497, atol=3e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_gradients_have_their_primals_dtypes(dtype, out_dtype):
    def layer(gemm, a, b, bias):
        return gemm(a, b, bias=bias, epilogue=lambda z: jax.nn.gelu(z).astype(out_dtype or z.dtype))

    a, b = arrays((8, 16), (16, 8), dtype=jnp.dtype(dtype))
    _, gradients = check_with_gradients(layer, a, b, *arrays((8,)), tolerance=2**-6)
    assert [gradient.dtype for gradient in gradients] == [dtype, dtype, "float32"]


@pytest.mark.parametrize("dtype", ["int8", "int4", E4M3])
def test_gradients_pass_quantized_weights(dtype):
    weights = integers((16, 8), dtype)

    def layer(gemm, a, scales):
        b = weights if gemm is cutlass_gemm else np.float64(weights)
        return gemm(a, b, epilogue=lambda z: z * scales)

    check_with_gradients(layer, *arrays((8, 16), (8,), dtype=jnp.bfloat16))


def test_gradients_reach_the_scales_of_an_integer_product():
    a, b = integers((5, 16), "int8"), integers((16, 6), "int8")

    def layer(gemm, alpha, scales):
        return gemm(a, b, alpha=alpha, epilogue=lambda z: jnp.tanh(z * scales))

    check_with_gradients(layer, np.float32(0.1), *arrays((6,)))


def test_float8_gradients_have_float8_dtypes():
    a = jnp.ones((4, 4), E4M3)
    gradient = jax.grad(lambda b: cutlass_gemm(a, b, out_dtype="float32").sum())(a)
    assert gradient.dtype == E4M3 and (gradient.astype("float32") == 4).all()


def test_float64():
    def layer(gemm, a, b, bias):
        return gemm(a, b, alpha=0.1, bias=bias, activation="gelu")

    with jax.enable_x64():
        result, _ = check_with_gradients(layer, *arrays((5, 7), (7, 3), (3,), dtype=np.float64))
    assert result.dtype == "float64"


def test_x64_widens_nothing_unasked():
    def layer(gemm, a, b):
        return gemm(a, b, alpha=0.1, bias=1, epilogue=lambda z: jnp.triu(jax.nn.gelu(z)).mean(0))

    with jax.enable_x64():
        assert check(layer, *arrays((5, 7), (7, 3))).dtype == "float32"


FINE = 1 + 2.0**-12


@pytest.mark.parametrize(
    ("argument", "context"),
    [
        ("highest", None),
        ("float32", "default"),
        ((lax.Precision.DEFAULT, lax.Precision.HIGHEST), None),
        (lax.DotAlgorithmPreset.F32_F32_F32, None),
        (None, "highest"),
    ],
)
def test_highest_precision_is_float32_in_gradients_too(argument, context):
    fine = jnp.full((64, 64), FINE)
    with jax.default_matmul_precision(context):
        value, pull_back = jax.vjp(lambda a: cutlass_gemm(a, jnp.eye(64), precision=argument), fine)
    assert (value == FINE).all()
    assert (pull_back(fine)[0] == FINE).all()


def test_a_second_derivative():
    def value(x):
        a = x.reshape(1, 1)
        return cutlass_gemm(a, jnp.ones((1, 1)), activation="tanh", precision="highest")[0, 0]

    x = jnp.float32(0.5)
    assert_close([jax.grad(value)(x), jax.grad(jax.grad(value))(x)], [0.786448, -0.726862])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("argnums", [(0,), (0, 1)])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_float32_bias_gets_an_unrounded_gradient(kernels, dtype, argnums, grouped):
    """Neither 16-bit dtype holds 257 * 256."""

    def scaled_loss(bias, x):
        w = jnp.ones((2, 8, 8), dtype)
        if grouped:
            return 256 * ragged_dot(x, w, [257, 0], bias=bias).astype(jnp.float32).sum()
        return 256 * cutlass_gemm(x, w[0], bias=bias[0]).astype(jnp.float32).sum()

    gradients = jax.grad(scaled_loss, argnums)(jnp.zeros((2, 8)), jnp.ones((257, 8), dtype))
    np.testing.assert_array_equal(gradients[0], np.outer([257 * 256, 0], np.ones(8)))
