"""Seeded random epilogues under random transformations, against plain JAX in float64."""

import random

import jax
import jax.numpy as jnp
import pytest

from tests.oracle import arrays, check, loss

UNARY = [
    *(jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.relu, jax.nn.sigmoid, jax.nn.elu),
    *(jnp.tanh, jnp.sin, jnp.abs, jnp.negative, jax.lax.stop_gradient),
    lambda x: jnp.log1p(x * x),
    lambda x: 0.5 * x + 1,
    lambda x: jnp.where(jnp.arange(x.shape[-1]) % 2 == 0, x, 0.25),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp),
    lambda x, y: x / (1 + y * y),
    lambda x, y: jnp.where(y > 0.125, x, y),
]


def draw_call(draw):
    """A function of `gemm` and a list of arrays, and the arrays' shapes."""
    m, n, k = (draw.choice([1, 3, 8, 17]) for _ in range(3))
    batch = draw.choice([(), (), (2,), (2, 3)])
    transposes = {name: draw.random() < 0.5 for name in ("transpose_a", "transpose_b")}
    products = draw.choice([1, 1, 2])
    a = (*batch, *((k, m) if transposes["transpose_a"] else (m, k)))
    b = (*draw.choice([(), batch[1:], batch]), *((n, k) if transposes["transpose_b"] else (k, n)))
    others = [
        tuple(draw.choice([1, size]) for size in (*batch, m, n))[draw.randint(0, len(batch) + 2) :]
        for _ in range(draw.randint(0, 3))
    ]
    steps = [
        (draw.choice(UNARY + BINARY * 2), draw.randrange(99), draw.randrange(99))
        for _ in range(draw.randint(1, 6))
    ]
    axes = [-1, -2, (-2, -1), tuple(range(len(batch) + 1)), None]
    endings = [
        (draw.choice([None, None, jnp.sum, jnp.mean, jnp.max, jnp.min]), draw.choice(axes))
        for _ in range(draw.randint(1, 3))
    ]

    def call(gemm, inputs):
        def epilogue(*values):
            values = list(values)
            for function, first, second in steps:
                pool = values + inputs[1 + products :]
                arguments = [values[-1 - first % min(2, len(values))], pool[second % len(pool)]]
                values.append(function(*arguments[: 1 + (function in BINARY)]))
            # The ramp breaks ties, which rounding would resolve differently in float64.
            return [
                value if reduce is None else reduce(value + ramp(value), axis)
                for (reduce, axis), value in zip(endings, reversed(values), strict=False)
            ]

        matrices = inputs[1] if products == 1 else tuple(inputs[1:3])
        return gemm(inputs[0], matrices, epilogue=epilogue, **transposes)

    return call, [a, *[b] * products, *others]


def ramp(value):
    return jnp.arange(value.size).reshape(value.shape) / 64


def differentiated(draw, function, shapes):
    chosen = draw.sample(range(len(shapes)), draw.randint(1, len(shapes)))
    forward = draw.random() < 0.4

    def derivative(gemm, inputs):
        def of_chosen(*values):
            moved = dict(zip(chosen, values, strict=True))
            return function(gemm, [moved.get(i, value) for i, value in enumerate(inputs)])

        primals = [inputs[i] for i in chosen]
        if forward:
            return jax.jvp(of_chosen, primals, list(map(jnp.cos, primals)))
        return jax.value_and_grad(lambda values: loss(of_chosen(*values)))(primals)

    return derivative, shapes


def mapped(draw, function, shapes):
    size, certain = draw.choice([1, 2, 3]), draw.randrange(len(shapes))
    axes = [
        draw.randint(0, len(shape)) if index == certain or draw.random() < 0.4 else None
        for index, shape in enumerate(shapes)
    ]
    larger = [
        shape if axis is None else (*shape[:axis], size, *shape[axis:])
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    return lambda gemm, inputs: jax.vmap(lambda x: function(gemm, x), [axes])(inputs), larger


def rematerialized(draw, function, shapes):
    policy = draw.choice([None, jax.checkpoint_policies.dots_saveable])
    return jax.checkpoint(function, policy=policy, static_argnums=0), shapes


def scanned(draw, function, shapes):
    def scan(gemm, inputs):
        return jax.lax.map(lambda first: function(gemm, [first, *inputs[1:]]), inputs[0])

    return scan, [(2, *shapes[0]), *shapes[1:]]


TRANSFORMATIONS = [differentiated, differentiated, mapped, mapped, rematerialized, scanned]


def draw_program(seed):
    draw = random.Random(seed)
    function, shapes = draw_call(draw)
    for transform in draw.sample(TRANSFORMATIONS, draw.randint(1, 3)):
        function, shapes = transform(draw, function, shapes)
    return function, arrays(*shapes, seed=seed)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sweep
def test_a_random_program(seed):
    # Sums of a few thousand terms of either sign cancel, which magnifies float32's rounding.
    check(*draw_program(seed), tolerance=2e-4)
