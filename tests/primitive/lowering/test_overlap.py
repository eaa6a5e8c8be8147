"""A result that goes back into an array which the product reads."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, dot_general, fuse, ragged_dot
from jax_cutlass._primitive.lowering import custom_call
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.kernels.harness import integers
from tests.oracle import plain_gemm, plain_ragged_dot


@pytest.fixture(autouse=True)
def every_epilogue_pays(cost_model):
    cost_model.price(saved=lambda _: 1)


def squared_sign(z):
    return jnp.square(jnp.sign(z))


def in_a_loop(gemm, b, w):
    def step(b, index):
        part = lax.dynamic_index_in_dim(b, index, keepdims=False)
        return lax.dynamic_update_index_in_dim(
            b, gemm(part, w, activation=jnp.sign), index, 0
        ), None

    return lax.scan(step, b, jnp.arange(len(b)))[0]


def in_a_counted_loop(gemm, b, w):
    def step(index, b):
        part = lax.dynamic_index_in_dim(b, index, keepdims=False, allow_negative_indices=False)
        result = gemm(part, w, activation=squared_sign)
        return lax.dynamic_update_index_in_dim(b, result, index, 0, allow_negative_indices=False)

    return lax.fori_loop(0, len(b), step, b)


def shifted(gemm, b, w):
    rows, half = b.reshape(-1, len(w)), len(w) // 2
    return rows.at[half : 3 * half].set(gemm(rows[: 2 * half], w))


def whole(gemm, b, w):
    rows = b.reshape(-1, len(w))
    return rows.at[: len(w)].set(gemm(jnp.tile(w, 2), rows))


def as_other_bits(gemm, b, w):
    bits = b.view(jnp.uint16)
    return bits.at[1].set(gemm(bits[1].view(b.dtype), w).view(jnp.uint16)).view(b.dtype)


def second_result(gemm, b, w):
    first, second = gemm(b[1], w, epilogue=lambda z: (jnp.sign(z), z))
    return b.at[1].set(second), first


def ragged(gemm, b, w, *, in_weights):
    product = plain_ragged_dot if gemm is plain_gemm else ragged_dot
    sizes = jnp.array([len(w) // 4, len(w) // 2])
    return b.at[1].set(
        product(w, b, sizes) if in_weights else product(b[1], jnp.stack([w, w.T]), sizes)
    )


def as_a_hook(gemm, b, w):
    product = lax.dot_general if gemm is plain_gemm else dot_general
    return b.at[1].set(product(b[1], w, (((1,), (0,)), ((), ()))))


def fused(function):
    def program(gemm, b, w):
        wrap = (lambda f: f) if gemm is plain_gemm else fuse
        return wrap(lambda b, w: function(plain_gemm, b, w))(b, w)

    return program


def squared(gemm, b, w):
    return b.at[1].set(gemm(b[1], w, activation=squared_sign))


# Each takes the product function, b [2, N, N] and w [N, N].
CASES = {
    "a": lambda gemm, b, w: b.at[1].set(gemm(b[1], w)),
    "b": lambda gemm, b, w: b.at[1].set(gemm(w, b[1])),
    "half of a pair": lambda gemm, b, w: b.at[1].set(gemm(w, (w, b[1]), epilogue=jnp.subtract)),
    "c": lambda gemm, b, w: b.at[1].set(gemm(w, w, b[1])),
    "a row": lambda gemm, b, w: b.at[1].set(gemm(w, w, bias=b.reshape(-1)[-len(w) :])),
    "a transposed operand": lambda gemm, b, w: b.at[1].set(
        gemm(w, w, epilogue=lambda z: z + b[1].T)
    ),
    "inside jit": lambda gemm, b, w: b.at[1].set(jax.jit(gemm)(b[1], w)),
    "partly": shifted,
    "the whole array": whole,
    "another dtype": as_other_bits,
    "the second result": second_result,
    "scan": in_a_loop,
    "fori_loop": in_a_counted_loop,
    "ragged rows": lambda *arguments: ragged(*arguments, in_weights=False),
    "ragged weights": lambda *arguments: ragged(*arguments, in_weights=True),
    "dot_general": as_a_hook,
    "fuse": fused(squared),
    "fuse in a loop": fused(in_a_counted_loop),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def compiled(case):
    b, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2, 1024, 1024), (1024, 1024)])
    return compile_for_h100(lambda b, w: case(cutlass_gemm, b, w), b, w, donate_argnums=0)


@needs_xla_for_gpus
@every_case
def test_xla_gives_the_result_a_buffer_of_its_own(case):
    program = compiled(case)
    assert (program.calls, program.overlaps) == (1, 0)


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.parametrize("name", ["a", "fori_loop"])
def test_it_would_not_without_the_barrier(name):
    with mock.patch.object(custom_call.lax, "optimization_barrier", lambda value: value):
        jax.clear_caches()
        assert compiled(CASES[name]).overlaps == 1
    jax.clear_caches()


@pytest.mark.gpu
@every_case
def test_the_values_are_exact(case):
    # Large enough for several waves of tiles, and sparse enough that bfloat16 holds every sum.
    b, w = integers((2, 4096, 4096), "bfloat16", largest=1), integers((4096, 4096), "bfloat16", 1)
    w = np.where(np.eye(64, dtype=bool)[np.arange(4096) % 64].repeat(64, 1), np.sign(w), 0 * w)
    expected = jax.jit(lambda b, w: case(plain_gemm, b, w))(b, w)
    actual = jax.jit(lambda b, w: case(cutlass_gemm, b, w), donate_argnums=0)(jnp.asarray(b), w)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, actual, expected))
