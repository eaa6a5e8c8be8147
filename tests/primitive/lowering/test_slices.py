"""Inputs and results that are slices of larger arrays, wherever they start."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

from jax_cutlass import QuantizedArray, cutlass_gemm, fuse
from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE
from jax_cutlass._primitive.lowering import misaligned_slices
from jax_cutlass._runtime.devices import attached_device
from jax_cutlass._runtime.target import CUDA_CALL_NAME
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.ffi.plans import stored
from tests.kernels.harness import Product, assert_matches, integers
from tests.oracle import plain_gemm

N = 256
X = integers((N, N), "bfloat16", largest=1)
FLAT = integers((4 * N * N,), "bfloat16", largest=1)


def matrix(flat, start):
    return flat[start : start + N * N].reshape(N, N)


def window(flat, start):
    return lax.dynamic_slice(flat, (start,), (N * N,)).reshape(N, N)


def in_a_loop(layer, x):
    """Its body is long enough for XLA to record it as a CUDA graph."""

    def step(index, x):
        for _ in range(3):
            x = jnp.sign(jnp.roll(layer(x, index), 1, 0))
        return x

    return lax.fori_loop(0, 4, step, x)


def raveled(gemm, x, flat):
    tree = {"a": jnp.zeros(3, flat.dtype), "w": jnp.zeros((N, N), flat.dtype)}
    return gemm(x, ravel_pytree(tree)[1](flat[: 3 + N * N])["w"])


def fused(function, **options):
    def program(gemm, x, flat):
        wrap = (lambda f: f) if gemm is plain_gemm else lambda f: fuse(f, **options)
        return wrap(function)(x, flat)

    return program


def quantized(gemm, x, flat):
    values = matrix(lax.optimization_barrier(flat.astype(jnp.int8)), 3)
    weights = QuantizedArray(values, jnp.ones((2, N), jnp.bfloat16), (N // 2, 1))
    return gemm(x, weights.dequantize() if gemm is plain_gemm else weights)


def rows_of_a_stack(gemm, x, flat):
    stack = flat[: 3 * (N * N + 3)].reshape(3, -1)
    return lax.scan(lambda x, row: (jnp.sign(gemm(x, matrix(row, 0))), None), x, stack)[0]


# Each takes the product function, x [N, N] and a long vector.
MISALIGNED = {
    "a": lambda gemm, x, flat: gemm(matrix(flat, 1), x),
    "b": lambda gemm, x, flat: gemm(x, matrix(flat, 3)),
    "c": lambda gemm, x, flat: gemm(x, x, matrix(flat, 4)),
    "transposed": lambda gemm, x, flat: gemm(x, matrix(flat, 3).T),
    "other bits": lambda gemm, x, flat: gemm(x, matrix(flat.view(jnp.uint16), 3).view(x.dtype)),
    "split": lambda gemm, x, flat: gemm(x, jnp.split(flat, [5, 5 + N * N])[1].reshape(N, N)),
    "ravel_pytree": raveled,
    "into jit": lambda gemm, x, flat: jax.jit(gemm)(x, matrix(flat, 3)),
    "out of jit": lambda gemm, x, flat: gemm(x, jax.jit(lambda flat: matrix(flat, 3))(flat)),
    "after an equal call": lambda gemm, x, flat: gemm(jnp.sign(gemm(x, x)), matrix(flat, 3)),
    "run-time start": lambda gemm, x, flat: gemm(x, window(flat, 3 + jnp.argmax(x[0]))),
    "sliding": lambda gemm, x, flat: in_a_loop(lambda x, i: gemm(x, window(flat, 3 * i)), x),
    "sliding into jit": lambda gemm, x, flat: in_a_loop(
        lambda x, i: jax.jit(gemm)(x, window(flat, 3 * i)), x
    ),
    "rows of a stack": rows_of_a_stack,
    "quantised": quantized,
    "in fuse": fused(lambda x, flat: jnp.sign(x @ matrix(flat, 3)), take=lambda _: True),
    "windows": fused(
        lambda x, flat: jnp.subtract(*jnp.split(x @ matrix(flat, 3), 2, 1)), take=lambda _: True
    ),
    "before fuse": lambda gemm, x, flat: fused(lambda x, w: jnp.sign(x @ w), take=lambda _: True)(
        gemm, x, matrix(flat, 3)
    ),
    "quantiser": fused(lambda x, flat: jnp.round(x @ matrix(flat, 3)), float8=lambda _: True),
    "result": lambda gemm, x, flat: lax.dynamic_update_slice(flat, gemm(x, x).ravel(), (3,)),
}
ALIGNED = {
    "static": lambda gemm, x, flat: gemm(x, matrix(flat, 8)),
    "beside a misaligned one": lambda gemm, x, flat: gemm(x, matrix(flat, 8)) + matrix(flat, 3),
    "stack": lambda gemm, x, flat: lax.scan(
        lambda x, w: (jax.jit(gemm)(x, w), None), x, flat.reshape(4, N, N)
    )[0],
    "flat stack": lambda gemm, x, flat: in_a_loop(lambda x, i: gemm(x, window(flat, N * N * i)), x),
}


def starts_of_slices_in_place(case):
    program = compile_for_h100(lambda x, flat: case(cutlass_gemm, x, flat), X, FLAT)
    assert program.calls
    return program.offsets_in_place


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.sweep
@pytest.mark.parametrize("case", MISALIGNED.values(), ids=MISALIGNED)
def test_xla_copies_a_misaligned_slice(case):
    assert [start for start in starts_of_slices_in_place(case) if start % 16] == []


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.parametrize("case", ALIGNED.values(), ids=ALIGNED)
def test_an_aligned_slice_stays_in_place(case):
    assert any(starts_of_slices_in_place(case))


@needs_xla_for_gpus
def test_slices_are_priced_as_free_only_where_this_xla_passes_them_in_place():
    assert any(starts_of_slices_in_place(ALIGNED["stack"])) == PASSES_SLICES_IN_PLACE


@pytest.fixture
def unforeseen():
    """The lowering sees no slice, as for one that XLA makes itself."""
    jax.clear_caches()
    with mock.patch.object(misaligned_slices, "lowered_slices", lambda _: []):
        yield
    jax.clear_caches()


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.usefixtures("unforeseen")
@pytest.mark.parametrize("name", ["b", "sliding"])
def test_xla_would_not_copy_it_unasked(name):
    assert 6 in starts_of_slices_in_place(MISALIGNED[name])


def check_values(case):
    expected = jax.jit(lambda x, flat: case(plain_gemm, x, flat))(X, FLAT)
    function = jax.jit(lambda x, flat: case(cutlass_gemm, x, flat))
    # XLA updates its CUDA graphs whenever an argument has another address.
    for flat in [jnp.array(FLAT) for _ in range(3)] * 2:
        assert_matches(np.asarray(function(X, flat)), np.asarray(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("case", (MISALIGNED | ALIGNED).values(), ids=MISALIGNED | ALIGNED)
def test_the_values_are_exact(case):
    check_values(case)


@pytest.mark.gpu
@pytest.mark.usefixtures("unforeseen")
@pytest.mark.parametrize("in_a_graph", [False, True])
@pytest.mark.parametrize("name", ["a", "b", "c", "quantised", "quantiser"])
def test_the_handler_copies_what_the_lowering_missed(name, in_a_graph):
    def repeated(gemm, x, flat):
        for _ in range(4):
            x = jnp.sign(jnp.roll(MISALIGNED[name](gemm, x, flat), 1, 0))
        return x

    check_values(repeated if in_a_graph else MISALIGNED[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_a_released_plan_runs_on_a_misaligned_slice(name):
    if not attached_device().has_wgmma:
        pytest.skip("its kernels are for sm_90")
    product, (steps, images, sizes) = Product(48, 80, 512, "int8"), stored(name)
    workspaces = [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes[3:]]
    call = jax.ffi.ffi_call(CUDA_CALL_NAME, [jax.ShapeDtypeStruct((48, 80), np.int32), *workspaces])
    a, b = product.stored()

    @jax.jit
    def function(a, flat):
        return call(a, flat[3:].reshape(b.shape), plan=steps, images=images)[0]

    assert_matches([np.asarray(function(a, np.pad(b.ravel(), (3, 0))))], product.exact())
