"""dot_general takes what lax.dot_general takes, and gives what it gives."""

import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jax_cutlass import dot_general, explain
from tests.fusion.checks import ours, with_pullback
from tests.oracle import arrays, assert_close

pytestmark = pytest.mark.every_jax

MATMUL = (((1,), (0,)), ((), ()))


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


@st.composite
def products(draw):
    """Two shapes, and dimension numbers with their axes in any order."""
    sizes = st.lists(st.sampled_from([1, 2, 3, 3]), max_size=2)
    batch, summed = draw(sizes), draw(sizes)
    shapes, places = [], []
    for _ in range(2):
        own = batch + summed + draw(sizes)
        order = draw(st.permutations(range(len(own))))
        shapes.append(tuple(own[order.index(axis)] for axis in range(len(own))))
        places.append(order)
    shared = len(batch) + len(summed)
    return shapes, (
        tuple(order[len(batch) : shared] for order in places),
        tuple(order[: len(batch)] for order in places),
    )


@settings(max_examples=40)
@given(products())
def test_random_dimension_numbers(product):
    shapes, numbers = product
    a, b = (integers(shape, np.float32, seed) for seed, shape in enumerate(shapes))
    actual, expected = (
        functools.partial(function, dimension_numbers=numbers)
        for function in (dot_general, lax.dot_general)
    )
    cotangent = integers(jax.eval_shape(expected, a, b).shape, np.float32)
    assert len(ours(actual, a, b)) == 1
    both = jax.jit(lambda *values: [with_pullback(f)(*values) for f in (actual, expected)])
    jax.tree.map(np.testing.assert_array_equal, *both(cotangent, a, b))


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred", "is_ours"),
    [
        ("bfloat16", "bfloat16", None, True),
        ("bfloat16", "bfloat16", "float32", True),
        ("float32", "float32", "bfloat16", True),
        ("bfloat16", "float32", None, True),
        ("float16", "int8", None, True),
        ("int8", "int8", None, True),
        ("int8", "int8", "int32", True),
        ("int8", "int8", "float32", True),
        ("float8_e4m3fn", "float8_e4m3fn", None, True),
        ("float8_e4m3fn", "float8_e5m2", "float32", True),
        ("bfloat16", "int32", "float32", False),
        ("int32", "int32", None, False),
        ("bool", "bool", None, False),
        ("complex64", "complex64", None, False),
    ],
)
def test_dtypes(lhs, rhs, preferred, is_ours):
    a, b = integers((3, 4), jnp.dtype(lhs)), integers((4, 5), jnp.dtype(rhs), 1)
    actual, expected = (f(a, b, MATMUL, None, preferred) for f in (dot_general, lax.dot_general))
    np.testing.assert_array_equal(actual, expected, strict=True)
    (gemm,) = explain(dot_general, a, b, MATMUL, None, preferred)
    assert (gemm.kernel != "xla") == is_ours
    assert is_ours or gemm.reason.startswith(f"no kernel multiplies {lhs} by {rhs}")


def test_scalars_and_empty_arrays():
    for a, b, numbers in [(2.0, 3.0, (((), ()), ((), ()))), (*arrays((2, 0), (0, 3)), MATMUL)]:
        actual, expected = dot_general(a, b, numbers), lax.dot_general(a, b, numbers)
        assert jax.typeof(actual) == jax.typeof(expected)
        np.testing.assert_array_equal(actual, expected)


def test_it_takes_every_parameter_that_lax_does():
    parameters = inspect.signature(lax.dot_general).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    a, b = arrays((3, 4), (4, 5))
    assert_close(dot_general(lhs=a, rhs=b, dimension_numbers=MATMUL, **defaults), a @ b)


def test_errors_are_those_of_lax():
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        dot_general(*arrays((3, 4), (5, 6)), MATMUL)


@pytest.mark.parametrize(("precision", "kernel"), [(None, "hopper"), ("highest", "simt")])
def test_precision_picks_the_kernel(precision, kernel):
    a = jax.ShapeDtypeStruct((2048, 2048), jnp.float32)
    assert explain(dot_general, a, a, MATMUL, precision)[0].kernel == kernel


def test_einsum():
    einsum = functools.partial(jnp.einsum, "bij,jk,bkl->lbi", _dot_general=dot_general)
    operands = arrays((2, 3, 4), (4, 5), (2, 5, 6))
    assert_close(einsum(*operands), np.einsum("bij,jk,bkl->lbi", *operands))
    assert len(ours(einsum, *operands)) == 2


def test_flax_linen():
    (x,) = arrays((2, 3, 8))
    plain, hooked = (nn.DenseGeneral((2, 4), dot_general=hook) for hook in (None, dot_general))
    parameters = jax.tree.map(
        lambda leaf: arrays(leaf.shape)[0], jax.eval_shape(plain.init, jax.random.key(0), x)
    )
    assert_close(hooked.apply(parameters, x), plain.apply(parameters, x))
    assert len(ours(hooked.apply, parameters, x)) == 1
