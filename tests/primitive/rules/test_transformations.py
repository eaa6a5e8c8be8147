"""JAX's transformations and control flow, alone and stacked."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm
from tests.oracle import arrays, assert_close, check, check_with_gradients, loss, with_gradients

pytestmark = pytest.mark.every_jax

SHAPES = [(4, 8), (8, 8), (8,), (4, 8), ()]


def layer(gemm, a, b, bias, residual, alpha):
    return gemm(a, b, alpha=alpha, epilogue=lambda z: jax.nn.gelu(z + bias) + residual)


def gated(gemm, a, gate, up):
    def epilogue(g, u):
        y = jax.nn.silu(g) * u
        return y, y.sum(-1)

    return gemm(a, (gate, up), epilogue=epilogue)


def eagerly(function):
    return function


@pytest.mark.parametrize("wrap", [jax.jit, eagerly])
def test_jvp_and_vjp(wrap):
    def both(gemm, primals, tangents):
        function = functools.partial(layer, gemm)
        _, tangent = jax.jvp(function, primals, tangents)
        return tangent, jax.vjp(function, *primals)[1](tangent)

    check(both, arrays(*SHAPES), arrays(*SHAPES, seed=1), wrap=wrap)


@pytest.mark.parametrize("argument", range(len(SHAPES)))
def test_a_gradient_in_one_argument(argument):
    def gradient(gemm, *arguments):
        return jax.grad(lambda *arguments: loss(layer(gemm, *arguments)), argument)(*arguments)

    check(gradient, *arrays(*SHAPES))


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2))
)
def test_hessians(outer, inner):
    def hessian(gemm, a, b, bias):
        def value(parameters):
            return loss(gemm(a, parameters[0], bias=parameters[1], activation="tanh"))

        return outer(inner(value))((b, bias))

    check(hessian, *arrays((4, 3), (3, 2), (2,)))


def test_second_derivatives_through_a_pair_and_a_maximum():
    def penalty(gemm, a, gate, up):
        def value(a):
            return loss(gemm(a, (gate, up), epilogue=lambda g, u: (jnp.sin(g) * u).max(-1)))

        return jax.grad(value)(a)

    check_with_gradients(penalty, *arrays((4, 8), (8, 8), (8, 8)))


def test_a_third_derivative():
    def third(gemm, x, a):
        def value(x):
            return gemm(a * x, a, bias=x, epilogue=lambda z: jax.nn.softplus(z).sum())

        return jax.grad(jax.grad(jax.grad(value)))(x)

    check(third, *arrays((), (4, 4)))


@pytest.mark.parametrize(
    "linear",
    [
        lambda gemm, x, y: gemm(x, y),
        lambda gemm, x, y: gemm(y, x, transpose_a=True, transpose_b=True),
        lambda gemm, x, y: gemm(x, y, x, alpha=2, beta=y[0, 0]),
        lambda gemm, x, y: gemm(x, y, epilogue=lambda z: (jnp.tril(z) * y[0], z.sum(0))),
        lambda gemm, x, y: gemm(y, y, epilogue=lambda z: jnp.tanh(z) * x),
        lambda gemm, x, y: gemm(y, (x, y), epilogue=lambda g, u: g * u),
    ],
)
def test_linear_transpose(linear):
    def transposed(gemm, x, y):
        results = linear(gemm, x, y)
        return jax.linear_transpose(lambda x: linear(gemm, x, y), x)(results)

    check(transposed, *arrays((6, 6), (6, 6)))


def stacked(shapes, axes, size=3):
    return [
        shape if axis is None else tuple(np.insert(np.array(shape, int), axis, size))
        for shape, axis in zip(shapes, axes, strict=True)
    ]


@pytest.mark.parametrize(
    "axes",
    [
        *(tuple(0 if i == mapped else None for i in range(5)) for mapped in range(5)),
        (1, 2, 1, 2, 0),
        (2, 1, None, 1, None),
    ],
    ids=str,
)
def test_vmap_over_any_argument_or_closed_over_value(axes):
    def mapped(gemm, *arguments):
        return jax.vmap(functools.partial(layer, gemm), axes, -1)(*arguments)

    check_with_gradients(mapped, *arrays(*stacked(SHAPES, axes)))


@pytest.mark.parametrize("axes", [(None, 0, None), (1, None, 2), (0, 0, 2)], ids=str)
def test_vmap_over_a_pair(axes):
    def mapped(gemm, *arguments):
        return jax.vmap(functools.partial(gated, gemm), axes)(*arguments)

    check_with_gradients(mapped, *arrays(*stacked([(4, 8), (8, 6), (8, 6)], axes)))


@pytest.mark.parametrize("size", [1, 2])
def test_nested_vmaps_around_a_gradient(size):
    def nested(gemm, *arguments):
        function = functools.partial(with_gradients(layer), gemm)
        for axes in [
            (None, 0, None, None, None),
            (None, None, 0, None, 0),
            (0, None, None, 0, None),
        ]:
            function = jax.vmap(function, axes)
        return function(*arguments)

    check(nested, *arrays((size, 4, 8), (3, 8, 8), (2, 8), (size, 4, 8), (2,)))


def test_vmap_leaves_indices_and_reductions_to_each_example():
    def mapped(gemm, a, b, offsets):
        def one(a, offset):
            mask = jnp.arange(4)[:, None] + offset >= jnp.arange(8)
            return gemm(a, b, epilogue=lambda z: (jnp.where(mask, z, 0).mean(), z.max(0)))

        return jax.vmap(one)(a, offsets)

    check(mapped, *arrays((3, 4, 8), (8, 8)), np.arange(3, dtype=np.int32))


def test_a_collective_over_a_vmap_axis_inside_an_epilogue():
    def mapped(gemm, a, b, bias):
        def one(a, bias):
            return gemm(a, b, epilogue=lambda z: z * lax.axis_index("i") + lax.psum(bias, "i"))

        return jax.vmap(one, axis_name="i")(a, bias)

    check_with_gradients(mapped, *arrays((3, 4, 8), (8, 8), (3, 8)))


@pytest.mark.parametrize("wrap", [eagerly, jax.checkpoint])
def test_scan(wrap):
    def stack(gemm, x, weights, bias):
        def step(x, w):
            return gemm(x, w, epilogue=lambda z: (jax.nn.relu(z + bias) + x, z.mean()))

        return lax.scan(wrap(step), x, weights)

    check_with_gradients(stack, *arrays((4, 8), (3, 8, 8), (8,)))


def test_while_loop():
    def tangent(gemm, x, w):
        def run(x, w):
            def step(state):
                count, x = state
                return count + 1, gemm(x, w, epilogue=lambda z: jnp.tanh(z + count))

            return lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

        return jax.jvp(run, (x, w), (x, w))

    check(tangent, *arrays((4, 8), (8, 8)))


def test_cond_mapped_and_not():
    def choose(gemm, x, w):
        def one(x):
            return lax.cond(x[0, 0] > 0, lambda: gemm(x, w, activation="relu"), lambda: gemm(x, w))

        return jax.vmap(one)(x), one(x[0])

    check_with_gradients(choose, *arrays((5, 4, 8), (8, 8)))


@pytest.mark.parametrize("policy", ["nothing_saveable", "dots_saveable", "everything_saveable"])
def test_checkpoint(policy):
    def rematerialized(gemm, *arguments):
        def twice(a, *others):
            return layer(gemm, layer(gemm, a, *others), *others)

        return jax.checkpoint(twice, policy=getattr(jax.checkpoint_policies, policy))(*arguments)

    check_with_gradients(rematerialized, *arrays(*SHAPES))


def test_donation():
    b, c = arrays((8, 8), (8, 8))
    donated = jnp.asarray(c) + 0
    update = jax.jit(lambda c: cutlass_gemm(c, b, c, precision="highest"), donate_argnums=0)
    assert_close(update(donated), np.float64(c) @ b + c)
    assert donated.is_deleted()


def test_no_tracer_leaks():
    with jax.checking_leaks():
        check_with_gradients(layer, *arrays(*SHAPES))


def test_with_jit_disabled():
    with jax.disable_jit():
        check(with_gradients(layer), *arrays(*SHAPES))


def test_jaxprs_are_well_typed_and_printable():
    jaxpr = jax.make_jaxpr(with_gradients(gated), static_argnums=0)(
        cutlass_gemm, *arrays((4, 8), (8, 6), (8, 6), dtype=jnp.bfloat16)
    )
    jax.extend.core.check_jaxpr(jaxpr.jaxpr)
    assert "cutlass_gemm" in str(jaxpr)


@pytest.fixture
def compilations():
    events = []

    def record(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.mark.parametrize("transform", [eagerly, jax.grad, jax.vmap])
def test_fresh_lambdas_and_new_scalars_compile_nothing(transform, compilations):
    def call(seed):
        a, b, bias, scale = map(jnp.asarray, arrays((3, 11), (11, 13), (13,), (), seed=seed))

        def function(a):
            def epilogue(z):
                return (jax.nn.relu(z + bias) * scale).sum()

            return cutlass_gemm(a, b, bias, alpha=seed + 0.5, beta=seed - 1.5, epilogue=epilogue)

        return transform(function)(a)

    call(1)
    assert compilations
    compilations.clear()
    assert not np.array_equal(call(2), call(3))
    assert not compilations
