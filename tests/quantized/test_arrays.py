"""`QuantizedArray` and `quantize` themselves."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import QuantizedArray, cutlass_gemm, dequantize, dot_general, explain, quantize
from tests.kernels.harness import E4M3, E5M2, assert_matches, integers
from tests.quantized.formats import E2M1, E8M0, MXFP4, NF4, NVFP4, Format, exact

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


@pytest.mark.parametrize(
    "kind", [MXFP4, NVFP4, NF4, Format(E2M1, scale=E8M0, has_tensor_scale=True)], ids=str
)
def test_published_formats_stand_for_their_values_and_slice_as_stacks(kind):
    array = kind.draw((2, 70, 45))
    np.testing.assert_array_equal(array.dequantize("float32"), exact(array))
    second = jax.tree.map(lambda leaf: leaf[1], array)
    np.testing.assert_array_equal(second.T.dequantize("float32"), exact(array)[1].T)
    assert second.dtype == second.dequantize().dtype and second.ndim == 2


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_one_number_may_have_any_shape(shape):
    two, values = np.full(shape, 2, np.float32), np.full((3, 4, 6), 9, np.uint8)
    array = QuantizedArray(values, two, (2, 4), two, tensor_scale=two)
    np.testing.assert_array_equal(array.dequantize("float32"), np.full((3, 4, 6), 28))


def test_dequantize_replaces_only_quantised_arrays():
    w, other = NF4.draw((64, 8)), np.arange(3)
    tree = dequantize({"layers": [w, None], "other": other}, "float16")
    assert tree["other"] is other and tree["layers"][0].dtype == jnp.float16
    np.testing.assert_array_equal(tree["layers"][0], exact(w))


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_the_operators(kernels, as_array):
    x, w = integers((3, 64), "float32"), NVFP4.draw((64, 8))
    z = x @ exact(w)
    found = as_array(x) @ w, w.T @ as_array(x.T), as_array(x[0]) @ w, w.T @ w
    assert_matches(jax.device_get(found), (z, z.T, z[0], exact(w).T @ exact(w)))


@pytest.mark.parametrize(
    ("shape", "numbers"),
    [
        ((5, 2, 32), (((2,), (1,)), ((1,), (0,)))),
        ((5, 16), (((1,), (2,)), ((), ()))),
        ((2, 32, 5), (((0, 1), (0, 1)), ((), ()))),
    ],
    ids=["a batch", "along N", "over matrices"],
)
def test_dot_general_takes_one_on_either_side(kernels, shape, numbers):
    x, w = integers(shape, "bfloat16"), NF4.draw((2, 32, 16))
    swapped = tuple(pair[::-1] for pair in numbers)

    def both(dot, x, w):
        return dot(x, w, numbers, None, jnp.float32), dot(w, x, swapped, None, jnp.float32)

    expected = jax.device_get(both(jax.lax.dot_general, x.astype("f4"), exact(w).astype("f4")))
    assert_matches(jax.device_get(both(dot_general, x, w)), expected)
    records = explain(lambda x, w: both(dot_general, x, w), x, w)
    assert ["uint4" in own.operand_dtypes for own in records] == [True, True]


def test_float4_spans_its_range():
    array = quantize(X, E2M1, (1, 16))
    assert abs(exact(array.values)).max() == 6
    assert (abs(exact(array) - X) <= 1.0001 * spread(array.scale, array)).all()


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
        ("uint8", False, 0, 255),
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
CODES = integers((200, 64), "uint4")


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
        (lambda: QuantizedArray(VALUES, 1, (1, 1), codebook=range(16)), TypeError, "must be uint4"),
        (lambda: QuantizedArray(CODES, 1, (1, 1), codebook=[0.5] * 8), ValueError, "16 numbers"),
        (lambda: QuantizedArray(CODES, 1, (1, 1), 8, codebook=[1] * 16), ValueError, "only one"),
        (lambda: QuantizedArray(CODES, 1, (1, 1), tensor_scale=SCALE), ValueError, "one number"),
        (lambda: NF4.draw((2, 4, 4)).T, ValueError, r"use \.mT"),
        (lambda: dequantize({}, "int8"), TypeError, "floating"),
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
