"""Every operation that the printer knows, against NumPy in float64 or JAX's own integers."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._epilogue import printer
from tests.kernels.harness import E4M3, E5M2, assert_matches, run, widen

INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
FLOATS = ["float32", "float64", "float16", "bfloat16"]


def in_kernel(functions, *columns):
    """Row i of the result is `functions[i](*columns)`. They all share one kernel."""
    rows = max(2, len(functions))

    def epilogue(z, columns):
        # The product is positive, and ties the operands to the kernel.
        inputs = [jnp.where(z > 0, column, jnp.zeros((), column.dtype)) for column in columns]
        results = [function(*inputs) for function in functions]
        row = jnp.broadcast_to(jnp.arange(rows, dtype=np.int32)[:, None], z.shape)
        return lax.select_n(row, *results)

    def gemm(a, b, columns):
        config = GemmConfig(kernel="warp", tile_m=16, tile_n=16)
        return cutlass_gemm(a, b, epilogue=lambda z: epilogue(z, columns), config=config)

    a, b = np.ones((rows, 16), np.int8), np.ones((len(columns[0]), 16), np.int8)
    with jax.enable_x64():
        return run(lambda a, b, columns: gemm(a, b.T, columns), a, b, columns)[: len(functions)]


def on_the_cpu(functions, *columns):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(lambda *x: [f(*x) for f in functions])(*columns))


def notable(dtype):
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 100, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
        return np.array(values + [-1, -2, -7, limits.min + 1, limits.min] * (limits.min < 0), dtype)
    values = np.array([0, 1e-3, 0.03, 0.3, 0.5, 0.9, 1, 1.5, 2, 2.5, 3.75, 9, 77, 300, np.inf])
    return np.concatenate([values, -values, [np.nan]]).astype(dtype)


def all_pairs(dtype):
    values = notable(dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def by_name(names, actual, expected):
    return dict(zip(names, actual, strict=True)), dict(zip(names, expected, strict=True))


UNARY = {
    name: getattr(np, name)
    for name in """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh exp exp2 expm1 floor log
        log1p log2 sign sin sinh sqrt tan tanh""".split()  # noqa: SIM905
} | {
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "pow": np.power,
    "atan2": np.arctan2,
    "max": np.maximum,
    "min": np.minimum,
}
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
SHIFTS = ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
BITWISE = ["and", "or", "xor", "not"]
ON_INTEGERS = ["add", "sub", "mul", "div", "rem", "max", "min", *SHIFTS, *BITWISE]
ON_ONE = ["not", "neg", "abs", "sign", "population_count", "clz", "is_finite", *UNARY]


def primitive(name):
    """As a function of two arrays, of which it may ignore the second."""
    function = jnp.log2 if name == "log2" else getattr(lax, "bitwise_" * (name in BITWISE) + name)
    return (lambda x, y: function(x)) if name in ON_ONE else function


def test_every_printed_operation_is_listed_here():
    listed = {*BINARY, *COMPARISONS, *ON_INTEGERS, *ON_ONE, "clamp"}
    assert listed == {*printer._ANY, *printer._FLOAT, *printer._INTEGER}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group", range(4))
def test_floating_functions(dtype, group):
    """Within 8 units in the last place, or one of a 16-bit result."""
    oracles = list((UNARY | BINARY).items())[group::4]
    x, y = all_pairs(dtype)
    actual = in_kernel([primitive(name) for name, _ in oracles], x, y)
    limits = jnp.finfo(dtype)
    for (name, oracle), found in zip(oracles, actual, strict=True):
        with np.errstate(all="ignore"):
            expected = oracle(widen(x)) if name in UNARY else oracle(widen(x), widen(y))
        # SciPy's lgamma has only an absolute bound near its zeros.
        scale = np.maximum(abs(expected), name == "lgamma")
        tolerance = (8 if limits.bits > 16 else 1) * float(limits.eps) * scale + float(limits.tiny)
        assert_matches({name: found}, {name: expected}, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_floating_operations(dtype):
    functions = {
        "round to even": lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
        "round away": lambda x, y: lax.round(x),
        "clamp": lambda x, y: lax.clamp(-abs(y), x, jnp.full_like(x, 2)),
        "square": lambda x, y: x**2,
        "to the zeroth": lambda x, y: x**0 + y,
        "reduce mantissa": lambda x, y: lax.reduce_precision(x, 5, 2),
        "reduce exponent": lambda x, y: lax.reduce_precision(x, 3, 6),
        "constants": lambda x, y: jnp.where(
            x > 1, -np.inf, jnp.where(y > 1, np.nan, 0.1 * (x < y))
        ).astype(dtype),
        "sign bit": lambda x, y: jnp.where(jnp.signbit(x), y, -y),
    }
    columns = all_pairs(dtype)
    results = [how(list(functions.values()), *columns) for how in (in_kernel, on_the_cpu)]
    assert_matches(*by_name(functions, *results))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_powers(dtype):
    powers = [-3, -1, 3, 4, 7]
    x = np.array([-2, -0.5, 0, 0.25, 1, 4, np.inf, np.nan], jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        expected = np.stack([widen(x) ** power for power in powers])
    assert_matches(
        in_kernel([functools.partial(lax.integer_pow, y=y) for y in powers], x), expected
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "uint32", "int64"])
def test_comparisons(dtype):
    names = COMPARISONS + ["is_finite"] * (dtype in FLOATS)
    functions, columns = list(map(primitive, names)), all_pairs(dtype)
    assert_matches(*by_name(names, in_kernel(functions, *columns), on_the_cpu(functions, *columns)))


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integer_operations(dtype):
    names = [*ON_INTEGERS, "neg", "sign", "population_count", "clz", *["abs"] * (dtype[0] == "i")]
    names = [*BITWISE, "max", "min"] if dtype == "bool" else names
    functions, columns = list(map(primitive, names)), all_pairs(dtype)
    assert_matches(*by_name(names, in_kernel(functions, *columns), on_the_cpu(functions, *columns)))


@pytest.mark.parametrize("source", [*FLOATS, E4M3, "int8", "int32", "uint32", "int64", "bool"])
def test_casts(source):
    """Each cast is followed by one to float64, which hides nothing but the last bits of 2^63."""
    targets = [*FLOATS, E4M3, E5M2, *INTEGERS, "bool"]
    values = notable(source)
    if source in FLOATS:
        with np.errstate(over="ignore"):
            large = np.array([464, 7e4, 2**31, -(2**31), 2**32, 1e19, 2e19, -1e19]).astype(source)
        values = np.concatenate([values, large])
    functions = [lambda x, to=to: x.astype(to).astype(np.float64) for to in targets]
    expected = on_the_cpu([lambda x, to=to: x.astype(to) for to in targets], values)
    expected = [array.astype(np.float64) for array in expected]
    assert_matches(*by_name(targets, in_kernel(functions, values), expected))


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "int32"), ("float64", "uint64"), ("bfloat16", "int16"), ("float16", "uint16")],
    ids="+".join,
)
def test_bitcasts(dtypes):
    for source, to in itertools.permutations(dtypes):
        values = notable(dtypes[0])[:-1].view(source)
        function = functools.partial(lax.bitcast_convert_type, new_dtype=to)
        assert_matches(in_kernel([function] * 2, values)[0], values.view(to))
