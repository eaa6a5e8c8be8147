"""Measures the cheap functions, which on a GPU are real instructions. `-s` prints the errors."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._epilogue import optimize
from jax_cutlass._kernels.parameter import Pointer
from jax_cutlass._kernels.source import Source
from tests.kernels.harness import assert_matches, launch, run, widen

DOCUMENT = Path(__file__).parents[2] / "docs/numerics.md"
SOURCE = """
#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/approximate.h>
using namespace jax_cutlass;

struct Arguments { GlobalAddress input, output; int64 count; };

JC_KERNEL(measure, Arguments, 32, 1) {
  for (int64 index = arch::thread_index(); index < arguments.count; index += 32) {
    const float x = bit_cast<float>(arch::load_global<4>(arguments.input + 4 * index, true));
    const float y = approximate::CALL;
    arch::store_global(arguments.output + 4 * index, bit_cast<Words<4>>(y), true);
  }
}
"""

# Each function's true value, and what its error is measured against.
FUNCTIONS = {
    "tanh": (np.tanh, lambda x, y: y),
    "exp2": (np.exp2, lambda x, y: y),
    "log2": (np.log2, lambda x, y: np.maximum(1, abs(y))),
    "sqrt": (np.sqrt, lambda x, y: y),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x, y: y),
    "div": (lambda x: 3 / x, lambda x, y: y),
    "logistic": (special.expit, lambda x, y: y * (1 + abs(x))),
    "expm1": (np.expm1, lambda x, y: y),
    "log1p": (np.log1p, lambda x, y: y),
    "erfc": (special.erfc, lambda x, y: y * (1 + 8 * np.maximum(x, 0) ** 2)),
}


def test_every_approximation_is_measured():
    assert set(FUNCTIONS) == optimize._APPROXIMATED


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_documented_bound(name):
    """On every bfloat16 and float16 value, and on float32 values between them."""
    patterns = np.arange(2**16, dtype=np.uint16)
    between = np.random.default_rng(0).normal(size=2**17) * np.repeat([0.03, 0.5, 3, 20], 2**15)
    x = np.concatenate(
        [patterns.view(jnp.bfloat16), patterns.view(np.float16), between],
        dtype="f4",
        casting="unsafe",
    )
    source = Source("measure", SOURCE.replace("CALL", f"{name}({'3, ' * (name == 'div')}x)"))
    (actual,) = launch(
        source, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)], [Pointer(0), Pointer(1), x.size]
    )

    (exponent,) = re.findall(rf"^\| `{name}` \|.*\| 2\^(-\d+) \|", DOCUMENT.read_text(), re.M)
    function, scale_of = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        expected = function(widen(x))
        scale = np.nan_to_num(abs(scale_of(widen(x), expected)))
        # Results below float32's normal range may be flushed to zero.
        tiny = float(np.finfo(np.float32).tiny)
        errors = np.maximum(abs(actual - expected) - tiny, 0) / scale
    print(f"{name}: 2^{np.log2(errors[np.isfinite(errors)].max()):.1f}")
    assert_matches(actual, expected, 2.0 ** int(exponent) * scale + tiny)


def tanh_gelu(x):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


ACTIVATIONS = {
    "gelu": (jax.nn.gelu, tanh_gelu),
    "exact gelu": (lambda x: jax.nn.gelu(x, approximate=False), lambda x: x * special.ndtr(x)),
    "silu": (jax.nn.silu, lambda x: x * special.expit(x)),
    "tanh": (jnp.tanh, np.tanh),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "elu": (jax.nn.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "gaussian": (lambda x: jnp.exp(-0.5 * x**2) / 3, lambda x: np.exp(-0.5 * x**2) / 3),
    "logarithm": (
        lambda x: jnp.log(2 + x * x) * jax.lax.rsqrt(1 + x * x),
        lambda x: np.log(2 + x * x) / np.sqrt(1 + x * x),
    ),
}


def activated(a, b):
    def epilogue(z):
        return {name: function(z) for name, (function, _) in ACTIVATIONS.items()}

    config = GemmConfig(kernel="warp", tile_m=16, tile_n=64)
    return run(lambda a, b: cutlass_gemm(a, b, epilogue=epilogue, config=config), a, b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_error_is_at_most_that_of_xla(dtype):
    """XLA is given the exact product, rounded as its own would be."""
    generator = np.random.default_rng(0)
    a, b = (0.7 * generator.normal(size=shape) for shape in [(256, 16), (16, 256)])
    a, b = a.astype(dtype), b.astype(dtype)
    product = widen(a) @ widen(b)
    actual = activated(a, b)
    for name, (function, oracle) in ACTIVATIONS.items():
        by_xla = jax.jit(function)(product.astype(dtype))
        ours, theirs = (abs(widen(result) - oracle(product)) for result in (actual[name], by_xla))
        print(f"{name}, {dtype}: {ours.mean() / theirs.mean():.2f} of XLA's mean error")
        assert ours.mean() <= theirs.mean(), name
        assert ours.max() <= theirs.max(), name


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_extreme_values_propagate_as_in_jax(dtype):
    a = np.zeros((16, 16), dtype)
    a[:7, 0] = [np.nan, np.inf, -np.inf, 0, 128, -128, 200]
    b = np.ones((16, 16), dtype)
    for name, found in activated(a, b).items():
        expected = widen(jax.jit(ACTIVATIONS[name][0])(np.repeat(a[:, :1], 16, 1).astype("f4")))
        assert_matches({name: found}, {name: expected}, 2**-8 * abs(expected))


def test_folding_constants_keeps_exact_zeros():
    """In float32, 41 times the reciprocal of 41 is not 1."""

    def centred(a, b):
        return cutlass_gemm(a, b, epilogue=lambda z: (z + 41) / 41)

    a = np.ones((16, 41), "bfloat16")
    assert_matches(run(centred, a, -a.T), 0)
