"""The reducers that need a companion, on every main loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm, ragged_dot
from tests.kernels.harness import Product, assert_matches, check, integers, run
from tests.oracle import assert_close, in_float64, plain_ragged_dot

pytestmark = pytest.mark.usefixtures("kernels")

CONFIGS = {
    "hopper": GemmConfig(kernel="hopper"),
    "swapped": GemmConfig(kernel="hopper", swap_operands=True),
    "warp": GemmConfig(kernel="warp"),
    "simt": GemmConfig(kernel="simt"),
    "split": GemmConfig(kernel="hopper", split_k=2),
    "thin": GemmConfig(kernel="thin"),
}


def product_for(name, **options):
    return Product(300, 7, 5, **options) if name == "thin" else Product(150, 300, 136, **options)


def positions(z):
    return z.argmax(-1), z.argmin(-1), z.argmax(-2), z.argmin(-2)


@pytest.mark.parametrize("name", list(CONFIGS))
def test_positions_take_the_first_of_equals(name):
    check(product_for(name), CONFIGS[name], lambda z: positions(z // 16), uses=["ArgMaximum"])


@pytest.mark.parametrize("name", list(CONFIGS))
def test_statistics_along_both_axes(name):
    product = product_for(name)
    labels = np.arange(product.m) * 7 % product.n

    def statistics(z):
        picked = jnp.take_along_axis(z, labels[:, None], -1)
        return jax.nn.logsumexp(z, -1), jax.nn.logsumexp(z / 8, -2), picked, jax.nn.logsumexp(z)

    def function(a, b):
        return cutlass_gemm(
            a, b, epilogue=lambda z: statistics(z * np.float32(1)), config=CONFIGS[name]
        )

    assert_close(run(function, *product.stored()), in_float64(statistics, *product.exact()), 1e-6)


def special_rows(n):
    rows = np.zeros((9, n), np.float32)
    rows[1] = np.arange(n) - n
    rows[2, [7, 900]] = np.nan
    rows[3, [600, 900]] = 5
    rows[4] = -np.inf
    rows[5, [300, 800]] = np.inf
    rows[6, :-1] = -np.inf
    rows[7] = 2.0**24
    rows[8, 1:] = -0.0
    rows[8, 990] = np.nan
    return rows


@pytest.mark.parametrize("name", ["hopper", "warp", "simt", "split"])
@pytest.mark.parametrize("axis", [0, 1])
def test_ties_infinities_and_nan(name, axis):
    values = np.ascontiguousarray(np.moveaxis(special_rows(1001), 1, axis))

    def statistics(z):
        return z.argmax(axis), (-z).argmin(axis), jax.nn.logsumexp(z, axis)

    def function(a, b, values):
        return cutlass_gemm(a, b, epilogue=lambda z: statistics(values - z), config=CONFIGS[name])

    m, n = values.shape
    zeros = [np.zeros(shape, jnp.bfloat16) for shape in [(m, 128), (128, n)]]
    highest, lowest, totals = run(function, *zeros, values)
    assert list(highest) == list(lowest) == [0, 1000, 7, 600, 0, 300, 1000, 0, 990]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches(totals, np.asarray(jax.nn.logsumexp(values, axis)), 1e-5)


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_positions_in_other_accumulators(dtype):
    check(Product(40, 72, 64, dtype), GemmConfig(), lambda z: (*positions(z), (z > 20).argmax(-1)))


def test_logsumexp_in_float64():
    product = Product(40, 72, 16, "float64")
    with jax.enable_x64():
        totals = run(lambda a, b: cutlass_gemm(a, b, epilogue=jax.nn.logsumexp), *product.stored())
    assert_close(totals, in_float64(jax.nn.logsumexp, *product.exact()))


@pytest.mark.parametrize("shape", [(2, 3, 40), (3, 5, 1), (1, 1, 40), (40, 2, 24)], ids=str)
def test_batches_and_short_axes(shape):
    """The kernel's M is the longest axis, so it may not be the one that is reduced."""
    a, b = integers((*shape[:2], 16), "float32"), integers((16, shape[2]), "float32")

    def statistics(z):
        return z.argmax(-1), z.argmin(-2), jax.nn.logsumexp(z, -2), jax.nn.logsumexp(z, (0, 1))

    actual = run(lambda a, b: cutlass_gemm(a, b, epilogue=statistics), a, b)
    assert_close(actual, in_float64(statistics, a @ b), 1e-6)


def test_ragged_rows():
    x, w, sizes = (
        integers((150, 32), "float32"),
        integers((3, 32, 40), "float32"),
        np.array([70, 0, 61]),
    )

    def statistics(z):
        return *positions(z), jax.nn.logsumexp(z, -1), jax.nn.logsumexp(z, 0)

    actual = run(lambda *own: ragged_dot(*own, epilogue=statistics), x, w, sizes)
    expected = in_float64(lambda *own: plain_ragged_dot(*own, epilogue=statistics), x, w, sizes)
    assert_close(actual, expected, 1e-6)


def smoothed(z):
    rows, columns = jnp.arange(z.shape[-2])[:, None] % 3 / 4, jnp.arange(z.shape[-1]) % 5 / 8
    along_rows = jnp.where(columns < 0.5, jax.nn.log_softmax(z) * columns, 0).sum(-1)
    return along_rows, (jax.nn.log_softmax(z, -2) * rows).sum(-2)


@pytest.mark.parametrize("name", list(CONFIGS))
def test_weighted_sums_of_large_values_do_not_cancel(name):
    product = product_for(name)

    def function(a, b):
        return cutlass_gemm(
            a, b, epilogue=lambda z: smoothed(z + np.float32(2**22)), config=CONFIGS[name]
        )

    assert_close(run(function, *product.stored()), in_float64(smoothed, *product.exact()), 2e-6)


def test_a_weighted_sum_along_an_axis_that_is_not_the_kernels():
    a, b = integers((40, 2, 16), "float32"), integers((16, 24), "float32")
    actual = run(lambda a, b: cutlass_gemm(a, b, epilogue=smoothed), a, b)
    assert_close(actual, in_float64(smoothed, a @ b), 1e-6)


def entropies(z):
    logs = {axis: jax.nn.log_softmax(z, axis) for axis in (-1, -2)}
    return [-(jnp.exp(own) * own).sum(axis) for axis, own in logs.items()]


@pytest.mark.parametrize("name", list(CONFIGS))
def test_entropies_of_large_values_do_not_cancel(name):
    product = product_for(name)

    def function(a, b):
        return cutlass_gemm(
            a, b, epilogue=lambda z: entropies(z + np.float32(2**22)), config=CONFIGS[name]
        )

    assert_close(run(function, *product.stored()), in_float64(entropies, *product.exact()), 2e-6)
