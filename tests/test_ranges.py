"""Values and gradients keep the range that they have in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, dot_general, explain, fuse, quantize, ragged_dot
from tests.fusion.checks import error
from tests.oracle import arrays, in_float64

pytestmark = pytest.mark.usefixtures("kernels")

X, W = arrays((24, 32), (32, 40), dtype=np.float16)
SIZES = np.array([24, 0], np.int32)


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.promote_types(x.dtype, np.float32))


def take_all(function):
    return fuse(function, take=lambda gemm: True)


LAYERS = {
    "fuse": lambda f: take_all(lambda x, w: f(wide(x, w))),
    "fuse, of factors that are cast": lambda f: take_all(
        lambda x, w: f(x.astype(np.float32) @ w.astype(np.float32))
    ),
    "fuse, with a float16 result": lambda f: take_all(
        lambda x, w: f(wide(x, w)).astype(np.float16)
    ),
    "an epilogue": lambda f: (
        lambda x, w: cutlass_gemm(x, w, epilogue=lambda z: f(z.astype(np.float32)))
    ),
    "out_dtype": lambda f: lambda x, w: f(cutlass_gemm(x, w, out_dtype=np.float32)),
    "a bfloat16 result": lambda f: (
        lambda x, w: f(cutlass_gemm(x, w, out_dtype=jnp.bfloat16).astype(np.float32))
    ),
    "dot_general": lambda f: (
        lambda x, w: f(dot_general(x, w, (((1,), (0,)), ((), ())), None, np.float32))
    ),
    "ragged_dot": lambda f: (
        lambda x, w: f(ragged_dot(x, jnp.stack([w, w]), SIZES, None, np.float32))
    ),
}
EPILOGUES = {"gelu": jax.nn.gelu, "logsumexp": lambda z: jax.nn.logsumexp(z, -1)}


@pytest.mark.parametrize("name", list(LAYERS))
@pytest.mark.parametrize("epilogue", list(EPILOGUES))
@pytest.mark.parametrize("size", [2.0**-26, 2.0**20], ids=["small", "large"])
@pytest.mark.sweep
def test_a_float32_cotangent_of_float16_factors(name, epilogue, size):
    """float16 cannot hold the product's cotangent, but can hold the gradient of x."""
    if name == "fuse, with a float16 result" and size > 1:
        size = 2.0**-25
    scale = np.float16(2.0**13 if size < 1 else 2.0**-11)
    x, w = (X / scale, W * scale) if size > 1 else (X / np.float16(2**11), W * scale / 4)

    def scaled(z):
        return EPILOGUES[epilogue](z) * size

    def gradient(layer):
        return jax.grad(lambda x, w: layer(x, w).astype(wide(x, w).dtype).sum())

    exact = in_float64(gradient(lambda x, w: scaled(x @ w)), x, w)
    assert error(jax.jit(gradient(LAYERS[name](scaled)))(x, w), exact) < 2**-7


def test_a_float32_cotangent_of_quantised_weights():
    x, w = X / np.float16(2**11), quantize(W * np.float32(2**11), "int8", (32, 1))

    def loss(x):
        return 2.0**-26 * cutlass_gemm(x, w, activation="gelu", out_dtype=np.float32).sum()

    dense = w.dequantize(np.float16)
    exact = in_float64(jax.grad(lambda x, w: 2.0**-26 * jax.nn.gelu(x @ w).sum()), x, dense)
    assert error(jax.jit(jax.grad(loss))(x), exact) < 2**-7


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: cutlass_gemm(x, w, activation="gelu"),
        take_all(lambda x, w: jax.nn.gelu(x @ w)),
        take_all(lambda x, w: jax.nn.gelu((x @ w).astype(np.float32))),
    ],
)
def test_a_float16_product_keeps_its_backward_pass_in_float16(layer):
    gemms = explain(jax.grad(lambda x, w: layer(x, w).sum(), (0, 1)), X, W)
    assert [gemm.operand_dtypes for gemm in gemms] == [("float16", "float16")] * 3


MASK = np.arange(40) % 2 > 0
LIMITS = {
    "the lowest": lambda z: jnp.where(MASK, z, jnp.finfo(z.dtype).min),
    "added by NumPy": lambda z: z + np.where(MASK, 0, jnp.finfo(z.dtype).min).astype(z.dtype),
    "a share, in a jit": jax.jit(
        lambda z: jnp.where(MASK, z, -0.999 * float(jnp.finfo(z.dtype).max))
    ),
    "just below one": lambda z: jnp.clip(z, 0, 1 - jnp.finfo(z.dtype).eps),
    "the least": lambda z: jnp.maximum(-z, jnp.finfo(z.dtype).tiny),
    "reduced": lambda z: jnp.where(MASK, z, jnp.finfo(z.dtype).max).max(-1),
    "beside an infinity": lambda z: jnp.where(
        MASK, lax.full_like(z, -np.inf), jnp.finfo(z.dtype).min
    ),
}


@pytest.mark.parametrize("name", list(LIMITS))
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.every_jax
@pytest.mark.sweep
def test_the_limits_of_the_products_dtype(name, dtype):
    x, w = jnp.ones((24, 32), dtype), jnp.ones((32, 40), dtype)
    actual = cutlass_gemm(x, w, c=w[0], beta=0.0, epilogue=LIMITS[name])
    np.testing.assert_array_equal(actual, LIMITS[name](x @ w), strict=True)


@pytest.mark.parametrize(
    "options",
    [{"alpha": 1e-5}, {"epilogue": lambda z: (1e-5 * z.astype(np.float32)).astype(z.dtype)}],
    ids=["alpha", "epilogue"],
)
def test_a_float16_result_that_is_scaled_into_range(options):
    def gradient(layer):
        return jax.grad(lambda x: 1e-3 * layer(x, 100 * W).astype(np.float32).sum())(100 * X)

    actual = gradient(lambda x, w: cutlass_gemm(x, w, **options))
    assert error(actual, gradient(lambda x, w: (1e-5 * wide(x, w)).astype(np.float16))) < 1e-2


def test_a_limit_beside_a_function_with_other_constants_in_each_dtype():
    def epilogue(z):
        return jnp.where(MASK, jnp.sinc(z), jnp.finfo(z.dtype).min)

    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert cutlass_gemm(x, w, epilogue=epilogue).min() == jnp.finfo(jnp.bfloat16).min
