"""Random graphs of dots, elementwise work, moves and reductions keep their values under fuse."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, fuse
from tests.fusion.checks import check_fused, ours
from tests.oracle import arrays, assert_close, loss

# All axes are equally long, so that a mixed-up axis gives wrong values and no error.
SIZE = 4
SHAPES = [(SIZE,) * 3] * 2 + [(SIZE,) * 2] * 3 + [(SIZE,), ()]


def _positions(x, axis):
    return lax.broadcasted_iota(jnp.int32, x.shape, axis)


def _gated(x, w):
    first, second = jnp.split(x @ jnp.concatenate([w[0], w[1]], axis=1) + 0.5, 2, axis=-1)
    return jax.nn.silu(first) * second


# Each takes two earlier values, the weights, and a vector.
PRODUCTS = [
    lambda x, y, w, v: x @ w[0],
    lambda x, y, w, v: x @ w[1].T + v,
    lambda x, y, w, v: x @ y / 2,
    lambda x, y, w, v: jnp.einsum("bij,bkj->kbi", x, y),
    lambda x, y, w, v: jnp.einsum("ij,bik->bjk", w[0], x),
    lambda x, y, w, v: jnp.einsum("bij,bik->jk", x, y) / 4 + x,
    lambda x, y, w, v: (x @ v)[..., None] * y,
    lambda x, y, w, v: jnp.tanh(x @ w[0]) * (x @ w[2]),
    lambda x, y, w, v: (x.reshape(-1, SIZE) @ w[2] + v).reshape(x.shape),
    lambda x, y, w, v: _gated(x, w),
    lambda x, y, w, v: cutlass_gemm(x, w[1], bias=v, epilogue=lambda z: jnp.sin(z) * y),
    lambda x, y, w, v: sum(cutlass_gemm(x, w[0], epilogue=lambda z: (z, z.sum(-1)))),
]
OTHERS = [
    lambda x, y, w, v: jnp.tanh(x),
    lambda x, y, w, v: jax.nn.gelu(x),
    lambda x, y, w, v: jax.nn.relu(x),
    lambda x, y, w, v: jax.nn.softplus(x),
    lambda x, y, w, v: x + y,
    lambda x, y, w, v: x * y,
    lambda x, y, w, v: x * v[:, None] - w[1],
    lambda x, y, w, v: x * lax.stop_gradient(jnp.cos(y)),
    lambda x, y, w, v: jnp.where(_positions(x, 1) >= _positions(x, 2), x, y),
    lambda x, y, w, v: x.mT,
    lambda x, y, w, v: x.transpose(1, 2, 0),
    lambda x, y, w, v: jnp.sin(x[:, None])[:, 0],
    lambda x, y, w, v: x - x.mean(-1, keepdims=True),
    lambda x, y, w, v: y + x.mean((0, 1)),
    lambda x, y, w, v: y * x.mean(),
    lambda x, y, w, v: y + (x + v).max(1),
    lambda x, y, w, v: jax.nn.softmax(x),
    lambda x, y, w, v: jnp.flip(x, 1),
    lambda x, y, w, v: jnp.cumsum(x, 0) / 2,
    lambda x, y, w, v: jax.checkpoint(lambda x: jnp.sin(x @ w[2]))(x),
]


def random_program(seed):
    def program(x, y, *rest):
        generator = random.Random(seed)
        *weights, vector, scale = rest
        values = [x, y * scale]
        for step in range(generator.randint(4, 10)):
            choices = PRODUCTS if step == 0 or generator.random() < 0.35 else OTHERS
            first, second = generator.choice(values[-2:]), generator.choice(values)
            values.append(generator.choice(choices)(first, second, weights, vector))
        return [values[-1], *generator.sample(values[2:], generator.randint(0, 2))]

    return program


@pytest.fixture
def random_choices(cost_model, seed):
    """Any choice of kernels must be right, not only those that the estimates favor."""
    generator = random.Random(seed)
    cost_model.price(
        saved=lambda _: generator.uniform(0.1, 1), lost=lambda _: generator.choice([0, 0, 0, 1])
    )


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep
def test_values_and_gradients(seed, random_choices):
    program, arguments = random_program(seed), arrays(*SHAPES, seed=seed)

    def with_gradients(function):
        def scalar(arguments):
            results = function(*arguments)
            return loss(results), results

        return jax.grad(scalar, has_aux=True)

    inner = [program, fuse(program)][seed % 2]
    gradients, results = check_fused(with_gradients(inner), arguments, tolerance=1e-4)
    if inner is not program:
        expected = jax.jit(with_gradients(program))(arguments)
        assert_close((gradients, results), expected, 1e-4)


def test_the_programs_exercise_fusion():
    arguments = arrays(*SHAPES)
    programs = [random_program(seed) for seed in range(8)]
    before, after = (
        sum(
            len(gemm.operations) for program in programs for gemm in ours(wrap(program), *arguments)
        )
        for wrap in (lambda program: program, fuse)
    )
    assert after > before + 10
