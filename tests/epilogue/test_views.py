"""An epilogue may reshape, slice and transpose the product, and means what it does in plain JAX."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import ColumnMajor, EpilogueError, cutlass_gemm, explain, ragged_dot
from tests.oracle import (
    arrays,
    assert_close,
    check,
    check_with_gradients,
    in_float64,
    plain_ragged_dot,
)
from tests.statistics import losses

LAYER = arrays((6, 4, 8), (8, 20))


@jax.custom_vjp
def clipping_its_cotangent(z, limit):
    return z


clipping_its_cotangent.defvjp(
    lambda z, limit: (z, limit), lambda limit, g: (jnp.clip(g, -limit, limit), None)
)


def with_bias(z, bias):
    """The bias runs along the view's first axis."""
    return z + jnp.resize(bias, len(z)).reshape(-1, *[1] * (z.ndim - 1))


def next_token_loss(z, bias):
    logits = z[:, :-1].reshape(-1, 20) + bias
    return losses.with_integer_labels(logits, losses.labels_for(len(logits), 20))


EPILOGUES = {
    "merged rows": lambda z, b: jax.nn.gelu(with_bias(z.reshape(-1, 20), b)),
    "heads": lambda z, b: jnp.tanh(z.reshape(6, 4, 5, 4) * b[:4]).transpose(0, 2, 1, 3),
    "regrouped rows": lambda z, b: jnp.sin(with_bias(z.reshape(8, -1, 20), b)),
    "no axis kept": lambda z, b: jnp.sin(with_bias(z.reshape(15, -1), b)),
    "there and back": lambda z, b: jnp.sin(z.reshape(-1, 20)).reshape(z.shape) * z,
    "a custom_jvp": lambda z, b: jax.nn.relu(with_bias(z.reshape(-1, 20), b)),
    "a custom_vjp": lambda z, b: clipping_its_cotangent(z.reshape(3, -1, 20)[:, 1:], abs(b) / 8),
    "positions": lambda z, b: jnp.tril(z.reshape(-1, 20)[2:]),
    "a slice": lambda z, b: jnp.exp(z[1:, :, 2:-3]),
    "every other column": lambda z, b: (jnp.sin(z[..., ::2]), jnp.cos(z[..., 1::2])),
    "a split": lambda z, b: [jnp.sin(part) for part in jnp.split(z, [8], -1)],
    "a slice that is padded again": lambda z, b: z * jnp.pad(z[:, 1:], [(0, 0), (1, 0), (0, 0)]),
    "logsumexp": lambda z, b: jax.nn.logsumexp(with_bias(z.reshape(8, -1, 20), b), -1),
    "a sum down merged rows": lambda z, b: jnp.square(z.reshape(-1, 20)).sum(0),
    "a sum over heads": lambda z, b: jnp.square(z.reshape(6, 4, 2, 2, 5)).sum((2, 3, 4)),
    "extremes of a slice": lambda z, b: (z[..., 3:].max(-1), z[:, 1:, ::2].min(1)),
    "an argmax of a prefix": lambda z, b: (z[..., :-3].argmax(-1), z.sum(-1)),
    "a padded vocabulary": lambda z, b: losses.taken(z[..., :17], losses.labels_for((6, 4), 17)),
    "the next token's loss": next_token_loss,
}


@pytest.mark.parametrize("name", list(EPILOGUES))
def test_a_view_and_its_gradients(name):
    def layer(gemm, x, w, bias):
        return gemm(x, w, epilogue=lambda z: EPILOGUES[name](z, bias))

    arguments = *LAYER, *arrays((20,))
    check_with_gradients(layer, *arguments)
    assert len(explain(functools.partial(layer, cutlass_gemm), *arguments)) == 1


@pytest.mark.parametrize("name", ["heads", "a custom_jvp", "extremes of a slice", "logsumexp"])
def test_views_on_kernels_under_vmap(name, kernels):
    def layer(gemm, x, w, biases):
        return jax.vmap(lambda b: gemm(x, w, epilogue=lambda z: EPILOGUES[name](z, b)))(biases)

    check(layer, *LAYER, *arrays((2, 20)))


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.sum(-1), lambda y: y.sum(0)])
def test_what_a_slice_leaves_out_reaches_no_gradient(finish):
    """The square root is NaN in the last row and in the last column."""
    x, w = (abs(array).at[-1].multiply(-1) for array in map(jnp.asarray, arrays((5, 8), (7, 8))))

    def layer(gemm, x, w, scale):
        return gemm(x, w.T, epilogue=lambda z: finish(jnp.sqrt(z[:-1, :-1] * scale)))

    check_with_gradients(layer, x, w, np.ones(6, np.float32))


def random_view(generator, shape):
    """Returns a function that applies a few random reshapes, transposes and slices."""
    steps = []
    for kind in generator.choice(["reshape", "transpose", "slice"], 3):
        if kind == "reshape":
            left, shape = math.prod(shape), []
            while left > 1:
                shape.append(
                    int(generator.choice([n for n in range(2, left + 1) if left % n == 0]))
                )
                left //= shape[-1]
            steps.append(functools.partial(jnp.reshape, shape=tuple(shape)))
        elif kind == "transpose":
            order = generator.permutation(len(shape)).tolist()
            steps.append(functools.partial(jnp.transpose, axes=order))
        elif shape:
            axis, start, stride = (int(generator.integers(n)) for n in (len(shape), 2, 2))
            limits = {"start_index": start, "limit_index": None, "stride": 1 + stride}
            steps.append(functools.partial(lax.slice_in_dim, axis=axis, **limits))
        view = functools.partial(functools.reduce, lambda z, step: step(z), steps)
        shape = view(np.zeros((6, 4, 20))).shape
    return view, shape


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sweep
def test_a_random_view_is_right_or_refused(seed):
    generator = np.random.default_rng(seed)
    view, shape = random_view(generator, (6, 4, 20))
    bias_shape = tuple(size if generator.random() < 0.5 else 1 for size in shape)

    def layer(gemm, x, w, bias):
        def epilogue(z):
            y = jnp.sin(view(z) + bias)
            return y, y.sum()

        return gemm(x, w, epilogue=epilogue)

    # About one in five has no strides, as a reshape after a transpose often has not.
    with contextlib.suppress(EpilogueError):
        check_with_gradients(layer, *LAYER, *arrays(bias_shape))


def test_a_view_of_the_products_shape_is_laid_out_as_itself():
    x, w = arrays((6, 8), (8, 20))

    def epilogue(z):
        return z.reshape(20, 6).T

    actual = cutlass_gemm(x, w, epilogue=epilogue, out_layout=ColumnMajor(), precision="highest")
    assert_close(actual, epilogue(x @ w).T)


def test_a_view_of_ragged_rows():
    x, w = arrays((12, 8), (3, 8, 20))
    sizes = np.array([5, 0, 7])

    def epilogue(z):
        return jnp.tanh(z.reshape(3, 4, 4, 5)), jax.nn.logsumexp(z.reshape(3, 4, 20), -1)

    actual = ragged_dot(x, w, sizes, epilogue=epilogue, precision="highest")
    expected = in_float64(functools.partial(plain_ragged_dot, epilogue=epilogue), x, w, sizes)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["merged rows", "a custom_jvp", "the next token's loss"])
def test_views_of_rows_over_an_explicit_axis(name):
    mesh = jax.make_mesh((3,), ("data",), devices=jax.devices("cpu")[:3])

    def layer(gemm, x, w, bias):
        return gemm(x, w, epilogue=lambda z: EPILOGUES[name](z, bias))

    def step(x, w, bias):
        own = functools.partial(layer, functools.partial(cutlass_gemm, precision="highest"))
        return jax.value_and_grad(lambda x, w: own(x, w, bias).sum(), (0, 1))(x, w)

    (x, w), (bias,) = LAYER, arrays((20,))
    expected = step(x, w, bias)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(step)(jax.device_put(x, jax.P("data")), w, bias), expected)
