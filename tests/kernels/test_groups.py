"""Grouped products on every main loop, compared exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_cutlass import GemmConfig, ragged_dot
from tests.kernels.groups import SIZES, M, check_step, data, exact, exact_gradients, step
from tests.kernels.harness import E4M3, LOOPS, assert_matches, integers, run, widen

CONFIGS = {
    **{loop: GemmConfig(kernel=loop) for loop in LOOPS},
    "cooperative": GemmConfig(schedule="cooperative", cluster=(2, 1), tile_m=128, tile_n=64),
    "pingpong": GemmConfig(schedule="pingpong", cluster=(1, 2), tile_m=64, tile_n=32),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.sweep
def test_any_sizes_forward_and_backward(name):
    check_step(CONFIGS[name], data(), SIZES)


@pytest.mark.parametrize("loop", LOOPS)
def test_nan_stays_in_its_group(loop):
    x, w, bias, cotangent = data()
    sizes = np.int32([37, 50, 0, 101, 70])
    for array in (x, cotangent):
        array[37:87] = array[258:] = np.nan
    w[2] = bias[2] = np.nan
    check_step(CONFIGS[loop], [x, w, bias, cotangent], sizes[None])


@pytest.mark.parametrize("loop", LOOPS)
def test_pair_operands_and_reductions(loop):
    def epilogue(gate, up, rows, matrix):
        z = (gate - 2 * up) * rows + matrix + 1
        return z, z.sum(0), z.max(1)

    def function(x, gate, up, sizes, *operands):
        return ragged_dot(
            x,
            (gate, up),
            sizes,
            preferred_element_type="float32",
            epilogue=lambda *z: epilogue(*z, *operands),
            config=CONFIGS[loop],
        )

    x, gate, _, matrix = data()
    up, rows, sizes = integers(gate.shape, gate.dtype, 9), integers((M, 1), "float32"), SIZES[1]
    expected = epilogue(exact(x, gate, sizes), exact(x, up, sizes), rows, widen(matrix))
    assert_matches(run(function, x, gate, up, sizes, rows, matrix), expected)


@pytest.mark.parametrize(
    ("a", "b"), [("int8", "int8"), (E4M3, E4M3), ("bfloat16", "int8"), ("float64", "float64")]
)
def test_dtypes(a, b):
    x, w = integers((M, 96), a), integers((5, 96, 80), b)
    with jax.enable_x64(a == "float64"):
        actual = run(lambda *arrays: ragged_dot(*arrays, config=GemmConfig()), x, w, SIZES[1])
    assert_matches(actual, exact(x, w, SIZES[1]))


def test_more_groups_than_a_warp_has_lanes():
    sizes = np.random.default_rng(0).integers(0, 7, (1, 75), np.int32)
    check_step(None, data(260, 16, 16, 75), sizes)


@settings(max_examples=6)
@given(
    st.tuples(*[st.integers(1, 140)] * 3, st.integers(1, 6)),
    st.sampled_from(["bfloat16", "float32"]),
    st.integers(0, 2**16),
)
def test_random_shapes(shape, dtype, seed):
    m, *_, groups = shape
    sizes = np.random.default_rng(seed).integers(-1, 2 * m // groups + 2, (3, groups), np.int32)
    check_step(None, data(*shape, dtype), sizes)


@pytest.mark.gpu
def test_a_layer_that_fills_the_gpu():
    arrays = x, w, bias, cotangent = data(8192, 1024, 512, 16)
    sizes = np.random.default_rng(0).multinomial(8000, np.full(16, 1 / 16)).astype(np.int32)
    actual = run(step(None), *arrays, jnp.asarray(sizes), whole_gpu=True)
    assert_matches(actual, (exact(x, w, sizes, bias), exact_gradients(x, w, sizes, cotangent)))
