"""What cannot be fused raises EpilogueError, naming the operation and the user's line."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import EpilogueError, cutlass_gemm
from jax_cutlass._epilogue.errors import MAX_OPERANDS, MAX_OPERATIONS, MAX_RESULTS
from tests.oracle import arrays, check, check_with_gradients

pytestmark = pytest.mark.every_jax

A = jnp.ones((2, 8, 8))


@jax.custom_jvp
def running_total(x):
    return jnp.cumsum(x, -1)


running_total.defjvps(lambda dot, result, x: dot)

UNFUSABLE = [
    ("softmax", lambda z: jax.nn.softmax(z)),
    ("reduce_max", lambda z: jax.nn.log_softmax(z)),
    ("reduce_max", lambda z: (jax.nn.log_softmax(z) ** 2).sum(-1)),
    ("reduce_sum", lambda z: ((z - z.mean()) * (z - z.mean())).sum()),
    ("reduce_sum", lambda z: z - z.mean()),
    ("reduce_sum", lambda z: z.var(-1)),
    ("reduce_sum.*batch", lambda z: z.sum(0)),
    ("cumsum", lambda z: jnp.cumsum(z, -1)),
    ("slice.*single position", lambda z: z[..., :1]),
    ("mul.*different elements", lambda z: jax.nn.glu(z)),
    ("reduce_sum.*part of an axis", lambda z: z.reshape(2, 8, 2, 4).sum(-1)),
    ("argmax.*counts positions", lambda z: z[..., 1:].argmax(-1)),
    ("pad", lambda z: jnp.pad(z, 1)),
    ("rev", lambda z: z[..., ::-1]),
    ("sort", lambda z: jnp.sort(z)),
    ("gather", lambda z: jnp.take_along_axis(z, jnp.zeros((2, 8, 2), int), -1)),
    ("argmax.*batch", lambda z: z.argmax(0)),
    ("reduce_prod", lambda z: z.prod(-1)),
    ("dot_general", lambda z: z @ z),
    ("cutlass_gemm", lambda z: cutlass_gemm(z, A)),
    ("concatenate", lambda z: jnp.concatenate([z, z])),
    ("add.*different elements", lambda z: z + z.mT),
    ("enlarges", lambda z: z * jnp.ones((3, 1, 1, 1))),
    ("complex64", lambda z: z * 1j),
    ("running_total.*cumsum", lambda z: running_total(z)),
    ("cond", lambda z: lax.cond(A[0, 0, 0] > 0, jnp.sin, jnp.cos, z)),
    ("side effect", lambda z: jax.debug.print("{}", z) or z),
]


@pytest.mark.parametrize(("message", "epilogue"), UNFUSABLE, ids=[case[0] for case in UNFUSABLE])
def test_the_error_names_the_operation_and_the_line(message, epilogue):
    with pytest.raises(EpilogueError, match=message) as caught:
        cutlass_gemm(A, A, epilogue=epilogue)
    assert isinstance(caught.value, ValueError)
    assert f"{__file__}:{epilogue.__code__.co_firstlineno}:" in str(caught.value)


def test_a_library_function_is_reported_at_the_call():
    with pytest.raises(EpilogueError, match=r"test_refusals\.py:\d+"):
        cutlass_gemm(A, A, epilogue=jax.nn.softmax)


def test_unused_work_is_not_refused():
    def layer(gemm, a):
        return gemm(a, a, epilogue=lambda z: (jnp.cumsum(z), z + 1)[1])

    check(layer, *arrays((4, 4)))


def chain(length):
    def epilogue(z):
        for _ in range(length):
            z = lax.neg(z)
        return z

    return epilogue


@pytest.mark.parametrize(
    ("message", "epilogue"),
    [
        (f"operations.*{MAX_OPERATIONS}", chain(3 * MAX_OPERATIONS)),
        (f"operands.*{MAX_OPERANDS}", lambda z: sum(arrays(*[(8,)] * (MAX_OPERANDS + 1)), z)),
        (f"results.*{MAX_RESULTS}", lambda z: [z + i for i in range(MAX_RESULTS + 1)]),
    ],
)
def test_limits(message, epilogue):
    with pytest.raises(EpilogueError, match=message):
        cutlass_gemm(A, A, epilogue=epilogue)


def test_an_epilogue_at_the_limits_has_gradients():
    def layer(gemm, a, rows):
        def epilogue(z):
            return [jnp.sin(z * rows[i] + sum(rows[i::MAX_RESULTS])) for i in range(MAX_RESULTS)]

        return gemm(a, a, epilogue=epilogue)

    check_with_gradients(layer, *arrays((8, 8)), arrays(*[(8,)] * MAX_OPERANDS))


def test_a_long_epilogue_needs_no_deep_recursion():
    layer = jax.grad(lambda a: cutlass_gemm(a, A, epilogue=chain(MAX_OPERATIONS - 8)).sum())
    assert jax.eval_shape(layer, A).shape == A.shape
