"""Bad input fails while tracing, with an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, GemmConfig, cutlass_gemm

A, B = np.ones((4, 8), np.float32), np.ones((8, 6), np.float32)


def gated(g, u):
    return g * u


CASES = [
    ({"a": 1.0}, ValueError, "a is a scalar"),
    ({"a": None}, TypeError, "a is a NoneType"),
    ({"a": [[1.0]]}, TypeError, "a is a list"),
    ({"a": np.array([["x"]])}, TypeError, "a cannot be used"),
    ({"b": "weights"}, TypeError, "b is a str"),
    ({"b": B.T}, ValueError, r"\(4, 8\) and b has shape \(6, 8\).*8 and 6"),
    ({"transpose_a": True}, ValueError, "transposed.*4 and 8"),
    ({"transpose_b": "no"}, TypeError, "transpose_b is 'no'"),
    ({"a": np.ones((2, 4, 8)), "b": np.ones((3, 8, 6))}, ValueError, "batch axes"),
    ({"a": A.astype("complex64")}, TypeError, "a is complex64.*float16, bfloat16"),
    ({"a": A.astype("int32"), "b": B.astype("int32")}, TypeError, "a is int32 and b is int32"),
    ({"a": A.astype(bool), "b": B.astype(bool)}, TypeError, "a is bool"),
    ({"a": A.astype("uint8"), "b": B.astype("int8")}, TypeError, "a is uint8"),
    ({"b": B.astype(jnp.float8_e4m3fn)}, TypeError, "b is float8_e4m3fn"),
    ({"b": B.astype(jnp.int4)}, TypeError, "b is int4"),
    ({"b": (B, B, B), "epilogue": gated}, ValueError, "sequence of 3"),
    ({"b": (B, B)}, ValueError, "epilogue must combine"),
    ({"b": (B, B[:, :3]), "epilogue": gated}, ValueError, "one shape and dtype"),
    ({"b": (B, B.astype("float16")), "epilogue": gated}, ValueError, "one shape and dtype"),
    ({"b": (B, B), "epilogue": gated, "c": 1}, ValueError, "c cannot be used"),
    ({"b": (B, B), "epilogue": gated, "bias": 1}, ValueError, "bias cannot be used"),
    ({"b": (B, B), "epilogue": gated, "activation": "relu"}, ValueError, "activation cannot"),
    ({"beta": 1}, ValueError, "beta is given without c"),
    ({"alpha": np.ones(6)}, ValueError, r"alpha has shape \(6,\), but must be a scalar"),
    ({"alpha": 1j}, TypeError, "alpha is complex"),
    ({"alpha": "2"}, TypeError, "alpha is a str"),
    ({"bias": np.ones(4)}, ValueError, r"bias has shape \(4,\).*\(4, 6\).*bias\[:, None\]"),
    ({"c": np.ones((2, 4, 6))}, ValueError, r"c has shape \(2, 4, 6\)"),
    ({"a": A[:1], "c": np.ones((4, 6))}, ValueError, r"c has shape \(4, 6\)"),
    ({"activation": "softmax"}, ValueError, "activation is 'softmax'.*gelu"),
    ({"activation": 3}, TypeError, "activation is 3"),
    ({"epilogue": "relu"}, TypeError, "epilogue is 'relu'"),
    ({"epilogue": lambda z: None}, TypeError, "epilogue returns None"),
    ({"precision": "best"}, ValueError, "precision is 'best'"),
    ({"precision": ("high",) * 3}, ValueError, "precision is"),
    ({"precision": "BF16_BF16_F32_X3"}, ValueError, "does not implement.*TF32_TF32_F32"),
    ({"precision": jax.lax.DotAlgorithmPreset.F16_F16_F32}, ValueError, "does not implement"),
    ({"out_dtype": "half a float"}, TypeError, "out_dtype is 'half a float'"),
    ({"out_dtype": jnp.complex64}, TypeError, "out_dtype is"),
    ({"out_dtype": "f2", "epilogue": lambda z: (z, z)}, ValueError, "out_dtype needs a single"),
    ({"out_dtype": "f2", "epilogue": jnp.sum}, ValueError, "out_dtype needs a single"),
    ({"out_layout": ColumnMajor}, TypeError, "out_layout is"),
    ({"out_layout": ColumnMajor(), "a": A[0]}, ValueError, "out_layout needs a matrix"),
    ({"out_layout": ColumnMajor(), "epilogue": jnp.max}, ValueError, "out_layout needs a single"),
    ({"out_layout": ColumnMajorInterleaved(4)}, ValueError, "k must divide N, which is 6"),
    ({"config": {"kernel": "simt"}}, TypeError, "config is"),
    ({"config": GemmConfig(kernel="warp"), "precision": "highest"}, ValueError, "warp"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), CASES, ids=[c[2] for c in CASES])
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: cutlass_gemm(**({"a": A, "b": B} | arguments)))


def test_random_keys_are_not_numbers():
    with pytest.raises(TypeError, match=r"bias is key"):
        cutlass_gemm(A, B, bias=jax.random.key(0))


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_bad_interleaving(k, error):
    with pytest.raises(error, match="ColumnMajorInterleaved's k"):
        ColumnMajorInterleaved(k)


def test_sizes_stop_below_two_to_the_31():
    def shape_for(m):
        return jax.eval_shape(cutlass_gemm, jax.ShapeDtypeStruct((m, 8), "float32"), B).shape

    assert shape_for(2**31 - 1) == (2**31 - 1, 6)
    with pytest.raises(ValueError, match=r"below 2\^31"):
        shape_for(2**31)
