"""ragged_dot's arguments and results, beside those of lax."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import EpilogueError, GemmConfig, explain, ragged_dot
from tests.oracle import arrays, assert_close, in_float64, plain_ragged_dot

SIZES = np.int32([5, 0, 6, 3])
X, W, BIAS = arrays((16, 8), (4, 8, 12), (4, 12))


def test_takes_the_arguments_of_lax_by_position():
    theirs, ours = (inspect.signature(f).parameters.values() for f in (lax.ragged_dot, ragged_dot))
    positional = [
        [p.name for p in ps if p.kind == p.POSITIONAL_OR_KEYWORD] for ps in (theirs, ours)
    ]
    assert positional[0] == positional[1]


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        ("float32", None),
        ("bfloat16", None),
        ("bfloat16", "float32"),
        ("float16", None),
        ("int8", "int32"),
        ("int8", None),
        ("int32", None),
        ("complex64", None),
    ],
)
def test_results_and_dtypes_are_those_of_lax(dtype, preferred):
    x, w = (np.round(3 * array).astype(dtype) for array in (X, W))
    # XLA's GPU compiler aborts on lax's own complex ragged_dot.
    with jax.default_device(jax.devices("cpu" if dtype == "complex64" else None)[0]):
        actual = ragged_dot(x, w, SIZES, "highest", preferred)
    assert (
        actual.dtype == jax.eval_shape(lambda: lax.ragged_dot(x, w, SIZES, None, preferred)).dtype
    )
    each_row = np.repeat(w, SIZES, axis=0).astype(complex)
    exact = np.einsum("mk,mkn->mn", x[: len(each_row)].astype(complex), each_row)
    np.testing.assert_array_equal(actual, np.pad(exact, [(0, len(x) - len(exact)), (0, 0)]))


def test_explain_names_the_groups_and_what_went_to_lax():
    report = explain(lambda: (ragged_dot(X, W, SIZES), ragged_dot(X + 0j, W + 0j, SIZES)))
    assert [(gemm.groups, gemm.kernel == "xla") for gemm in report] == [(4, False), (4, True)]
    assert "16x12x8 in 4 groups" in repr(report)
    assert "complex64" in report[1].reason


@pytest.mark.parametrize(
    "sizes", [[5, 0, 6, 3], np.uint8(SIZES), np.int64(SIZES), np.uint32(SIZES)]
)
def test_sizes_as_users_pass_them(sizes):
    assert_close(ragged_dot(X, W, sizes, "highest"), in_float64(plain_ragged_dot, X, W, SIZES))


def test_wild_sizes_are_clipped():
    expected = in_float64(plain_ragged_dot, X, W, np.int32([0, 3, 13, 0]))
    for sizes in (np.int32([-7, 3, 2**31 - 1, 2**31 - 1]), np.uint32([0, 3, 2**32 - 1, 5])):
        assert_close(ragged_dot(X, W, sizes, "highest"), expected)


def test_the_epilogue_applies_beyond_the_last_group():
    result = ragged_dot(X, W, SIZES, bias=BIAS, epilogue=lambda z: z + 2)
    np.testing.assert_array_equal(result[14:], 2)


def test_a_floating_bias_makes_an_integer_product_float32():
    x, w = (np.round(3 * array).astype(np.int8) for array in (X, W))
    result = ragged_dot(x, w, SIZES, bias=BIAS)
    assert result.dtype == jnp.float32
    values = np.float32(x), np.float32(w), SIZES
    assert_close(result, in_float64(lambda *own: plain_ragged_dot(*own, bias=BIAS), *values))


def test_a_bias_does_not_widen_the_result():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    assert ragged_dot(x, w, SIZES, bias=BIAS).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"lhs": X[None]}, TypeError, r"\(1, 16, 8\).*jax.vmap"),
        ({"rhs": W[:, :7]}, TypeError, r"\[groups, K, N\]"),
        ({"group_sizes": SIZES[:3]}, TypeError, r"\(3,\)"),
        ({"group_sizes": SIZES / 2}, TypeError, "group_sizes is float32"),
        ({"bias": BIAS[0]}, ValueError, r"bias has shape \(12,\).*\(4, 12\)"),
        ({"rhs": (W, W)}, ValueError, "rhs is a pair, so epilogue"),
        ({"rhs": (W, W), "epilogue": jnp.add, "bias": BIAS}, ValueError, "bias cannot be used"),
        ({"epilogue": jax.nn.softmax}, EpilogueError, "reduce_max"),
        ({"bias": BIAS, "group_offset": np.int32([1])}, TypeError, "group_offset"),
        ({"bias": BIAS, "lhs": X + 0j}, TypeError, "complex64"),
        ({"config": GemmConfig(split_k=2)}, ValueError, "does not split K"),
        ({"activation": "relu"}, TypeError, "activation"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        ragged_dot(**{"lhs": X, "rhs": W, "group_sizes": SIZES} | changes)
