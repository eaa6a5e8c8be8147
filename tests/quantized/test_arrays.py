"""`QuantizedArray` and `quantize` themselves."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import QuantizedArray, cutlass_gemm, quantize
from tests.kernels.harness import E4M3, E5M2, integers
from tests.quantized.formats import Format, exact

pytestmark = pytest.mark.every_jax

X = np.random.default_rng(0).normal(size=(2, 70, 45)).astype(np.float32)


def spread(array, like):
    return exact(QuantizedArray(np.ones(like.shape, np.int8), array, like.block))


@pytest.mark.parametrize("transposed", [False, True])
def test_what_it_stands_for(transposed):
    array = Format("uint4", (32, 4), "bfloat16", "int8", transposed).draw((2, 70, 45))
    assert array.shape == (2, 70, 45) and array.block == (32, 4) and array.scale.shape == (2, 3, 12)
    assert array.dequantize().dtype == jnp.bfloat16
    np.testing.assert_array_equal(array.dequantize("float32"), exact(array))
    np.testing.assert_array_equal(array.mT.dequantize("float32"), exact(array).mT)
    assert array.mT.mT.block == array.block


def test_it_is_a_pytree_whose_transpose_moves_nothing():
    array = Format(zero_point="uint4").draw((2, 256, 8))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(array)]
    assert paths == [".values", ".scale", ".zero_point"]
    assert not jax.make_jaxpr(lambda own: own.mT)(array).eqns
    assert jax.tree.map(lambda leaf: leaf[1], array.mT).shape == (8, 256)
    assert jax.eval_shape(lambda own: own, array).scale.shape == (2, 2, 8)
    np.testing.assert_array_equal(exact(pickle.loads(pickle.dumps(array.mT))), exact(array).mT)


def test_python_numbers_serve_every_block():
    array = QuantizedArray(np.full((4, 6), 9, jnp.uint4), 2, [2, np.int64(4)], zero_point=8)
    np.testing.assert_array_equal(array.dequantize("float32"), np.full((4, 6), 2))


@pytest.mark.parametrize(
    ("dtype", "symmetric", "least", "most"),
    [
        ("int8", True, -127, 127),
        ("int4", True, -7, 7),
        ("int8", False, -128, 127),
        ("int4", False, -8, 7),
        ("uint4", False, 0, 15),
    ],
)
def test_integers_are_the_nearest_and_span_their_range(dtype, symmetric, least, most):
    array = quantize(X, dtype, (32, 3), symmetric=symmetric)
    assert (array.values.dtype, array.scale.dtype) == (jnp.dtype(dtype), jnp.float32)
    assert (array.zero_point is None) == symmetric
    values = np.asarray(array.values).astype(int)
    assert (values.min(), values.max()) == (least, most)
    assert (abs(exact(array) - X) <= 0.5001 * spread(array.scale, array)).all()


@pytest.mark.parametrize(("dtype", "error"), [(E4M3, 2**-4), (E5M2, 2**-3)])
@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
def test_float8_keeps_its_relative_precision(dtype, error, size):
    array = quantize(size * X, dtype, (1, 128))
    assert abs(np.asarray(array.values).astype(float)).max() == float(jnp.finfo(dtype).max)
    np.testing.assert_allclose(exact(array), size * X, rtol=error, atol=size * 1e-5)


@pytest.mark.parametrize(("dtype", "symmetric"), [("int4", True), ("uint4", False), (E4M3, True)])
def test_zeros_and_an_infinity_harm_no_other_row(dtype, symmetric):
    x = X[0].copy()
    x[3], x[5, 7] = 0, np.inf
    found, usual = (
        quantize(own, dtype, (1, 45), symmetric=symmetric).dequantize("float32")
        for own in (x, X[0])
    )
    assert not found[3].any() and not np.isfinite(found[5, 7])
    np.testing.assert_array_equal(np.delete(found, [3, 5], 0), np.delete(usual, [3, 5], 0))


VALUES, SCALE = integers((200, 64), "int8"), np.ones((2, 64), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizedArray(VALUES, SCALE[:1], (128, 1)), ValueError, r"the shape \(2, 64\)"),
        (lambda: QuantizedArray(VALUES, SCALE, (64, 1)), ValueError, r"the shape \(4, 64\)"),
        (lambda: QuantizedArray(VALUES, SCALE, (128, 1), SCALE.T), ValueError, "zero_point has"),
        (lambda: QuantizedArray(VALUES, SCALE, 128), TypeError, "two integers"),
        (lambda: QuantizedArray(VALUES, SCALE, (128, 0)), ValueError, "at least 1"),
        (lambda: QuantizedArray(VALUES, SCALE.astype(int), (128, 1)), TypeError, "hold floats"),
        (lambda: QuantizedArray(VALUES.astype(int), SCALE, (128, 1)), TypeError, "must be int8"),
        (lambda: QuantizedArray(VALUES[0], SCALE[0], (1, 1)), ValueError, "two axes"),
        (lambda: QuantizedArray(VALUES, SCALE, (128, 1)).dequantize("int8"), TypeError, "floating"),
        (lambda: quantize(X, "uint4", (32, 1)), ValueError, "symmetric=False"),
        (lambda: quantize(X, E4M3, (32, 1), symmetric=False), ValueError, "no zero point"),
        (lambda: quantize(X, "float16", (32, 1)), TypeError, "must be int8"),
        (lambda: quantize(X[0, 0], "int8", (32, 1)), ValueError, "two axes"),
        (
            lambda: cutlass_gemm(
                np.ones((1, 100)),
                jax.tree.map(lambda own: own[:100], QuantizedArray(VALUES, SCALE, (128, 1))),
            ),
            ValueError,
            r"the shape \(1, 64\)",
        ),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_nan_does_not_become_a_number():
    x = np.ones((2, 64), "float32")
    x[0, 5] = np.nan
    restored = quantize(x, "int8", (1, 64)).dequantize("float32")
    assert np.isnan(restored[0]).all()
    np.testing.assert_allclose(restored[1], 1, rtol=1e-6)
