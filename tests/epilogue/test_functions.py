"""Every elementwise function, in values and gradients. Several share each call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

from jax_cutlass._arguments import ACTIVATIONS
from tests.oracle import arrays, check, in_float64, plain_gemm


def named(module, names, adapt=lambda function: function):
    return {name: adapt(getattr(module, name)) for name in names.split()}


def of_positive(function):
    return lambda z, y: function(jnp.abs(z) + 1.25)


def of_fraction(function):
    return lambda z, y: function(0.9 * jnp.tanh(z))


def of_probability(function):
    return lambda z, y: function(jax.nn.sigmoid(z))


def unary(function):
    return lambda z, y: function(z)


FLOATING = {
    **named(jax.nn, " ".join(ACTIVATIONS), lambda f: lambda z, y: f(3 * z)),
    **named(jax.nn, "log1mexp", of_positive),
    "exact_gelu": lambda z, y: jax.nn.gelu(z, approximate=False),
    "leaky_relu_with_slopes": jax.nn.leaky_relu,
    **named(jnp, "abs negative sign square exp exp2 expm1 sin cos sinh cosh arctan", unary),
    **named(jnp, "arcsinh floor ceil round rint trunc sinc deg2rad nan_to_num real conj", unary),
    **named(jnp, "isnan isinf isfinite signbit", unary),
    **named(jnp, "log log2 log10 log1p sqrt cbrt reciprocal arccosh", of_positive),
    **named(jnp, "tan arcsin arccos arctanh", of_fraction),
    **named(jnp, "maximum minimum fmax fmin arctan2 hypot logaddexp logaddexp2 copysign"),
    **named(jnp, "heaviside remainder fmod floor_divide divide less greater_equal isclose"),
    **named(lax, "erf erfc logistic round", unary),
    **named(lax, "rsqrt lgamma", of_positive),
    **named(lax, "erf_inv", of_fraction),
    **named(special, "ndtr expit", unary),
    **named(special, "logit entr", of_probability),
    "xlogy": lambda z, y: special.xlogy(y, jnp.abs(z) + 1),
    "clip": lambda z, y: jnp.clip(z, -0.5, jnp.abs(y)),
    "clamp": lambda z, y: lax.clamp(-0.5, z, 0.5),
    "power": lambda z, y: (jnp.abs(z) + 1) ** y + 2**z + (jnp.abs(z) + 1) ** 1.5,
    "integer_power": lambda z, y: z**3 + (jnp.abs(z) + 1) ** -2 + z**0,
    "select_n": lambda z, y: lax.select_n((z > 0) + 1 * (z > 1), z, 2 * z, 3 * z),
    "filled": lambda z, y: jnp.where(z < 0, jnp.zeros_like(z), jnp.full_like(z, 2) * z),
    "rounded": lambda z, y: lax.reduce_precision(jnp.round(z), 5, 10),
    "ldexp": lambda z, y: jnp.ldexp(z, 3),
    "frexp": lambda z, y: jnp.frexp(z)[0],
    "one_hot": lambda z, y: z * jax.nn.one_hot(jnp.arange(6) % 4, 8),
    "stop_gradient": lambda z, y: z * lax.stop_gradient(z * y),
    "mapped": lambda z, y: jax.vmap(lambda row: jnp.sin(row) * y)(z),
    "vectorized": lambda z, y: jnp.vectorize(lambda p, q: p * jnp.cos(q))(z, y),
    "jitted": jax.jit(lambda z, y: jnp.sin(z) * y),
    "checkpointed": jax.checkpoint(lambda z, y: jnp.sin(z) * y),
    "named": lambda z, y: jax.ad_checkpoint.checkpoint_name(z * y, "scaled"),
}

INTEGRAL = {
    **named(jnp, "add subtract multiply floor_divide remainder maximum minimum equal less"),
    **named(jnp, "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
    **named(jnp, "logical_and logical_or logical_xor"),
    **named(jnp, "abs negative sign square invert logical_not bitwise_count", unary),
    **named(lax, "clz", unary),
    "shift_right_logical": lambda z, y: lax.shift_right_logical(z, y[None]),
    "cube": lambda z, y: z**3,
    "power": lambda z, y: z ** (y % 3),
    "wrapped": lambda z, y: z.astype("int8") * y.astype("int8"),
    "unsigned": lambda z, y: z.astype("uint32") // 3,
    "requantized": lambda z, y: jnp.clip(jnp.round(z * 0.25), -8, 7).astype("int8"),
    "bits": lambda z, y: lax.bitcast_convert_type(z.astype("float32"), "int32"),
}


def in_groups(functions):
    names = list(functions)
    groups = [names[start : start + 8] for start in range(0, len(names), 8)]
    return [pytest.param({n: functions[n] for n in own}, id="-".join(own)) for own in groups]


def apply_all(functions, gemm, a, b, y):
    return gemm(a, b, epilogue=lambda z: {name: f(z, y) for name, f in functions.items()})


@pytest.mark.parametrize("functions", in_groups(FLOATING))
def test_floating_functions_and_their_tangents(functions):
    def with_tangents(gemm, primals, tangents):
        values, dots = jax.jvp(functools.partial(apply_all, functions, gemm), primals, tangents)
        return values, {name: dot for name, dot in dots.items() if dot.dtype != jax.float0}

    shapes = [(6, 16), (16, 8), (8,)]
    check(with_tangents, arrays(*shapes), arrays(*shapes, seed=1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_has_the_derivative_that_jax_gives_it(activation):
    """The points include those where a derivative jumps."""

    def derivative(gemm, a):
        return jax.grad(lambda a: gemm(a, np.eye(1, dtype="f4"), activation=activation).sum())(a)

    points = np.float32([0.25, 1, 3, 6, 30] + [-30, -3, -1, 0] * (activation != "log1mexp"))
    check(derivative, points[:, None])


@pytest.mark.parametrize("functions", in_groups(INTEGRAL))
def test_integer_functions(functions):
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-5, 6, shape, dtype=np.int8) for shape in [(6, 16), (16, 8)])

    def results(gemm, a, b, y):
        if gemm is plain_gemm:
            a, b = a.astype("int32"), b.astype("int32")
        return apply_all(functions, gemm, a, b, y)

    check(results, a, b, np.arange(1, 9, dtype=np.int32))


@pytest.mark.every_jax
def test_the_names_are_all_of_the_elementwise_functions_in_jax_nn():
    def is_elementwise(function):
        try:
            jacobian = jax.eval_shape(jax.jacfwd(function), jnp.ones(4))
        except (TypeError, ValueError, AttributeError):
            return False
        if jacobian.shape != (4, 4):
            return False
        values = in_float64(jax.jacfwd(function), np.arange(1.0, 5.0))
        return (values == np.diag(np.diag(values))).all()

    others = [name for name in dir(jax.nn) if name[0] != "_" and name not in ACTIVATIONS]
    assert not [name for name in others if is_elementwise(getattr(jax.nn, name))]
