"""custom_jvp, custom_vjp and stop_gradient keep their meaning inside an epilogue."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm
from tests.oracle import arrays, check, check_with_gradients, loss

pytestmark = pytest.mark.every_jax


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def scaled_gradient(factor, x, y):
    return x * y


@scaled_gradient.defjvp
def _(factor, primals, tangents):
    (x, y), (x_dot, y_dot) = primals, tangents
    return scaled_gradient(factor, x, y), factor * x_dot * y + jnp.sin(x) * y_dot


@jax.custom_jvp
def centred_gradient(x):
    return x


centred_gradient.defjvp(lambda primals, dots: (primals[0], dots[0] - dots[0].mean(-1)[..., None]))


@jax.custom_vjp
def clipped_gradient(x, limit):
    return x


clipped_gradient.defvjp(
    lambda x, limit: (x, jnp.abs(limit)), lambda limit, g: (jnp.clip(g, -limit, limit), None)
)


@jax.custom_vjp
def sine_and_cosine(x):
    return jnp.sin(x), jnp.cos(x)


sine_and_cosine.defvjp(lambda x: (sine_and_cosine(x), x), lambda x, g: (g[0] * x - 2 * g[1],))


@jax.custom_vjp
def fake_quantize(x, step):
    return jnp.round(x / step) * step


fake_quantize.defvjp(
    lambda x, step: (fake_quantize(x, step), x),
    lambda x, g: (g, (g * x).sum(tuple(range(x.ndim - 1)))),
)

EPILOGUES = {
    "round": lambda z, y: jnp.round(z) * y,
    "straight_through": lambda z, y: straight_through(z) * y,
    "stop_gradient": lambda z, y: (z + lax.stop_gradient(jnp.round(z) - z)) * y,
    "rounded_gradient": lambda z, y: z + lax.reduce_precision(z - lax.stop_gradient(z), 5, 2) * y,
    "two_arguments": lambda z, y: scaled_gradient(3.0, z, y),
    "on_an_operand": lambda z, y: z * straight_through(4 * y),
    "rule_across_elements": lambda z, y: jnp.sin(centred_gradient(z * y)),
    "nonlinear_backward": lambda z, y: 3 * clipped_gradient(z, y),
    "nonlinear_backward_of_an_operand": lambda z, y: z * clipped_gradient(y, 0.5),
    "nonlinear_backward_used_twice": lambda z, y: (lambda c: (c * y, c * c))(
        clipped_gradient(z, 0.5)
    ),
    "two_outputs": lambda z, y: jnp.multiply(*sine_and_cosine(z + y)),
    "summed_gradient": lambda z, y: fake_quantize(z, jnp.abs(y) + 0.1).sum(0),
    "after_a_reduction": lambda z, y: clipped_gradient(z.sum(0), y),
}


@pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=EPILOGUES)
def test_gradients(epilogue):
    def layer(gemm, a, b, y):
        return gemm(a, b, epilogue=lambda z: epilogue(z, y))

    check_with_gradients(layer, *arrays((6, 16), (16, 8), (8,)))


@pytest.mark.parametrize("name", ["two_arguments", "rule_across_elements", "summed_gradient"])
def test_gradients_of_a_mapped_call(name):
    def layer(gemm, a, b, y):
        return jax.vmap(lambda a: gemm(a, b, epilogue=lambda z: EPILOGUES[name](z, y)))(a)

    check_with_gradients(layer, *arrays((3, 6, 16), (16, 8), (8,)))


def test_a_rule_holds_at_second_order():
    def second(gemm, a, b, y):
        def value(y):
            return loss(gemm(a, b, epilogue=lambda z: scaled_gradient(3.0, z * y, z) ** 2))

        return jax.hessian(value)(y)

    check(second, *arrays((6, 16), (16, 8), (8,)))


def test_equal_values_with_different_rules_keep_their_own_gradients_eagerly():
    a = jnp.ones((4, 4))

    def gradient(function):
        return jax.grad(lambda a: cutlass_gemm(a, jnp.eye(4), epilogue=function).sum())(a)

    assert (gradient(jnp.round) == 0).all()
    assert (gradient(straight_through) == 1).all()


def test_forward_mode_refuses_a_custom_vjp_as_jax_does():
    a = jnp.ones((4, 4))
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda a: cutlass_gemm(a, a, epilogue=lambda z: clipped_gradient(z, 1.0)), [a], [a])


def test_a_users_rule_may_call_a_linear_epilogue_on_tangents():
    def layer(gemm, a, b, scales):
        @jax.custom_jvp
        def scaled(a, b, scales):
            return gemm(a, b, epilogue=lambda z: z * scales)

        scaled.defjvps(lambda dot, _, a, b, scales: scaled(dot, b, 2 * scales), None, None)
        return scaled(a, b, scales)

    check_with_gradients(layer, *arrays((6, 16), (16, 8), (8,)))


def masked(z):
    return jnp.where(jnp.arange(8) < 5, z * z, 0)


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "after"])
@pytest.mark.parametrize("cut", [jax.nn.relu, masked])
def test_a_select_keeps_a_later_infinite_slope_out_of_the_gradient(cut, inside):
    def layer(gemm, a, b, bias):
        if inside:
            return gemm(a, b, bias=bias, epilogue=lambda z: jnp.sqrt(cut(z)) + z)
        return jnp.sqrt(gemm(a, b, bias=bias, epilogue=cut))

    _, gradients = check_with_gradients(layer, *arrays((6, 16), (16, 8), (8,)))
    assert all(jnp.isfinite(gradient).all() for gradient in gradients)
