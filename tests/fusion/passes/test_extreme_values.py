"""Moving a scale or joining a sum gives plain JAX's result at the ends of the range too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import explain
from tests.fusion.pieces import fused

BF16 = jnp.bfloat16
M, N, K, RANK = 72, 88, 128, 8

pytestmark = pytest.mark.usefixtures("kernels")


def full(shape, value, dtype=BF16):
    return np.full(shape, value, np.float64).astype(dtype)


def check(function, *arguments, k=None):
    """Infinities and NaN must be where plain JAX has them. `k` is that of a joined product."""
    if k is not None:
        assert k in [gemm.k for gemm in explain(fused(function), *arguments)]
    actual = jax.jit(fused(function))(*arguments)
    with jax.default_device(jax.devices("cpu")[0]):
        # Without `jit`, XLA regroups nothing.
        expected = function(*map(jnp.asarray, arguments))
    assert np.isfinite(np.asarray(expected, np.float32)).any()
    np.testing.assert_allclose(*(np.asarray(x, np.float32) for x in (actual, expected)), 2**-6)


@pytest.mark.parametrize("scale", [2.0**-40, 0.0])
def test_weights_are_scaled_before_a_sum_that_would_overflow(scale):
    def layer(x, values, scales):
        return x @ (values.astype(x.dtype) * scales)

    arguments = full((8, 256), 2.0**120), np.full((256, 128), 127, np.int8), full(128, scale)
    assert "int8" in explain(fused(layer), *arguments)[0].operand_dtypes
    check(layer, *arguments)


@pytest.mark.parametrize("is_traced", [False, True], ids=["constant", "traced"])
@pytest.mark.parametrize("rows", [M, 2 * N], ids=["on A", "on B"])
@pytest.mark.parametrize(
    ("scale", "small", "large"),
    [(4.0, 2.0**-120, 2.0**127), (2.0**-20, 2.0**-120, 2.0**120), (0.0, 1.0, 2.0**100)],
    ids=["overflows", "underflows", "zero"],
)
def test_a_terms_scale_takes_no_factor_out_of_range(scale, small, large, rows, is_traced):
    def layer(x, w, thin, b, traced):
        return x @ w + (traced if is_traced else scale) * (thin @ b)

    # Each factor has both kinds of number, and also zeros for them to meet.
    thin, b = full((rows, RANK), 0), full((RANK, N), 0)
    thin[::2, 0], thin[::3, 1], b[0, ::2], b[1, ::3] = small, large, large, small
    arguments = full((rows, K), 0), full((K, N), 1), thin, b, full((), scale)
    check(layer, *arguments, k=K + 2 * RANK)


@pytest.mark.parametrize("wrt", [0, 2, 3])
def test_a_scaled_term_can_still_be_transposed(wrt):
    def layer(x, w, thin, b):
        return x @ w + 3 * (thin @ b)

    arguments = [full(shape, 1) for shape in [(M, K), (K, N), (M, RANK), (RANK, N)]]
    # The other term is zero, so that the function is linear.
    arguments[2 if wrt == 0 else 0] *= 0

    def transposed(function):
        def linear(x):
            return jax.jit(function)(*arguments[:wrt], x, *arguments[wrt + 1 :])

        return jax.linear_transpose(linear, arguments[wrt])(jnp.ones((M, N), BF16))[0]

    np.testing.assert_allclose(*(np.float32(transposed(f)) for f in (fused(layer), layer)), 2**-7)


GATES = {
    "relu": lambda gate, up: jax.nn.relu(gate) * up,
    "sigmoid": lambda gate, up: jax.nn.sigmoid(gate) * jnp.tanh(up),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", GATES)
@pytest.mark.sweep
def test_an_infinity_in_one_half_of_a_gate_stays_there(name, dtype):
    scale = -2 if dtype != "float16" else 1

    def layer(x, w, v, thin, b, other_thin, other_b):
        term = thin @ b
        return GATES[name](
            x @ w + (term if scale == 1 else scale * term), x @ v + other_thin @ other_b
        )

    x, w = full((M, K), 1, dtype), full((K, N), 2**-7, dtype)
    thin, other_thin, b = *(full((M, RANK), 1, dtype) for _ in range(2)), full((RANK, N), 1, dtype)
    b[:, ::2] = -(2.0**-10)
    thin[1, 2], thin[2, 3], thin[3, 0], other_thin[4, 5] = np.inf, -np.inf, np.nan, -np.inf
    blocks = 4 + (scale != 1)
    check(layer, x, w, 2 * w, thin, b, other_thin, -b, k=K + blocks * RANK)


def test_addends_that_cancel_do_so_before_they_meet_a_product():
    def layer(x, w, thin, b, first, second):
        return (first - second) + x @ w + thin @ b

    ones = [full(shape, 1) for shape in [(M, K), (K, N), (M, RANK), (RANK, N)]]
    check(layer, *ones, full((M, N), 1e12), full((M, N), 1e12), k=K + RANK)


def test_a_float16_partial_sum_that_the_program_never_forms_does_not_overflow():
    def layer(x, w, thin, b, residual):
        total = x @ w - residual + thin @ b
        return jnp.where(total > 0, total, 0)

    shapes = [(M, K), (K, N), (M, RANK), (RANK, N), (M, N)]
    values = [16, 20, 64, 80, 40960]
    check(layer, *(full(*own, "float16") for own in zip(shapes, values, strict=True)), k=K + RANK)


def test_a_scale_below_1_stays_in_front_of_a_thin_product():
    def function(y, v, w):
        return ((2.0**-8 * y) @ v).sum(1, keepdims=True) + y @ w

    check(function, full((M, K), 2.0**124), full((K, 2), 1), full((K, N), 0))
