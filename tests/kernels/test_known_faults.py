"""Kinds of fault that other GEMM libraries have shipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from tests.kernels.harness import (
    E4M3,
    LOOPS,
    TRANSPOSES,
    Product,
    assert_matches,
    check,
    current_target,
    integers,
    run,
    widen,
)

every_loop = pytest.mark.parametrize("loop", LOOPS)


def gemm_on(loop, **fields):
    return functools.partial(cutlass_gemm, config=GemmConfig(kernel=loop, **fields))


def ones(*shape, dtype="bfloat16"):
    return np.ones(shape, dtype)


@every_loop
@pytest.mark.parametrize(("m", "n", "k"), [(1, 105, 107), (2, 4, 3)])
def test_odd_sizes_and_their_gradients(loop, m, n, k):
    def loss(a, b, bias):
        result = gemm_on(loop)(a, b, bias=bias, activation="relu")
        return result.sum(), result

    arrays = [ones(*shape, dtype="float16") for shape in [(m, k), (k, n), (n,)]]
    actual = run(jax.grad(loss, (0, 1, 2), has_aux=True), *arrays)
    assert_matches(actual, ((n, m, m), k + 1))


@pytest.mark.parametrize(
    "loop", ["warp", *(pytest.param(loop, marks=pytest.mark.gpu) for loop in ("hopper", "simt"))]
)
@pytest.mark.parametrize(
    "batch", [(65537,), pytest.param((257, 256), marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.sweep
def test_more_products_than_a_grid_dimension_holds(loop, batch):
    a, b = integers((*batch, 8, 16), "float16"), integers((batch[-1], 16, 8), "float16", 1)
    mapped = jax.vmap(gemm_on(loop, **({"tile_m": 16, "tile_n": 16} if loop == "warp" else {})))
    mapped = jax.vmap(mapped, (0, None)) if len(batch) == 2 else mapped
    assert_matches(run(mapped, a, b, whole_gpu=True), widen(a) @ widen(b))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    """One test for all the loops, so that one result of 4 GiB exists at a time."""

    def wrong_elements(gemm, scales):
        a, b = jnp.ones((8193, 512, 8), "bfloat16") * scales, jnp.ones((8193, 8, 512), "bfloat16")
        result = jax.vmap(gemm)(a, b)
        squares = jax.vmap(functools.partial(gemm, epilogue=lambda z: (z * z).max((0, 1))))
        again = squares(result, jnp.ones((8193, 512, 8), "bfloat16"))
        return (result != 8 * scales).sum(), (again != (4096 * scales[:, 0, 0]) ** 2).sum()

    scales = (2.0 ** (np.arange(8193) % 5)).astype("bfloat16")[:, None, None]
    bystander = jnp.arange(2**20)
    for loop in LOOPS if current_target().device.has_wgmma else LOOPS[1:]:
        counts = run(functools.partial(wrong_elements, gemm_on(loop)), scales, whole_gpu=True)
        assert counts == (0, 0), loop
    assert_matches(np.asarray(bystander), np.arange(2**20))


def test_empty_sizes():
    assert_matches(np.asarray(cutlass_gemm(ones(5, 0), ones(0, 7), bias=2)), 2)
    assert cutlass_gemm(ones(0, 8), ones(8, 7)).shape == (0, 7)
    assert cutlass_gemm(ones(5, 8), ones(8, 0)).shape == (5, 0)
    assert jax.vmap(cutlass_gemm)(ones(0, 5, 8), ones(0, 8, 7)).shape == (0, 5, 7)
    gradient = jax.grad(lambda b: cutlass_gemm(ones(0, 8), b).sum())(ones(8, 7))
    assert_matches(np.asarray(gradient), np.zeros((8, 7)))


@every_loop
@pytest.mark.parametrize("k", [33, 40])
def test_nan_stays_out_of_the_tail_of_k(loop, k):
    a, b = (np.full((16, k), np.nan, "bfloat16") for _ in range(2))
    a[0] = b[0] = 1
    expected = np.full((16, 16), np.nan)
    expected[0, 0] = k
    assert_matches(run(functools.partial(gemm_on(loop), transpose_b=True), a, b), expected)


@every_loop
@pytest.mark.parametrize("size", [130, 136])
def test_beta_of_zero_hides_nan(loop, size):
    def three_ways(a, b, c, beta):
        gemm = functools.partial(gemm_on(loop), a, b, c)
        return gemm(beta=0), gemm(beta=beta), gemm(beta=beta, activation="relu")

    c = np.full((size, size), np.nan, "bfloat16")
    assert_matches(run(three_ways, ones(size, 16), ones(16, size), c, np.float32(0)), (16, 16, 16))


@every_loop
def test_alpha_scales_the_product_and_not_the_bias(loop):
    def with_tangent(a, alpha):
        return jax.jvp(lambda alpha: gemm_on(loop)(a, a, alpha=alpha, bias=1), (alpha,), (1.0,))

    assert_matches(run(with_tangent, ones(8, 8), 2.0), (17, 8))


@every_loop
def test_bias_runs_along_n(loop):
    def every_way(zeros, bias):
        gemm = functools.partial(Product.gemm, config=GemmConfig(kernel=loop))
        results = [gemm(Product(transposes=t), zeros, zeros, bias=bias) for t in TRANSPOSES]
        mapped = jax.vmap(lambda bias: gemm_on(loop)(zeros, zeros, bias=bias))
        return jnp.concatenate([jnp.stack(results), mapped(jnp.stack([bias, bias]))])

    actual = run(every_way, 0 * ones(8, 8), np.arange(8).astype("bfloat16"))
    assert_matches(actual, np.broadcast_to(np.arange(8), (6, 8, 8)))


@every_loop
def test_both_forms_of_gelu(loop):
    def both(z):
        return jax.nn.gelu(z), jax.nn.gelu(z, approximate=False)

    a, b = -3 * ones(8, 8, dtype="float32"), np.eye(8, dtype="float32")
    actual = run(functools.partial(gemm_on(loop), epilogue=both), a, b)
    assert_matches(actual, (-0.0036374, -0.0040497), 3e-7)


@every_loop
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_relu_keeps_nan(loop, dtype):
    a, expected = ones(8, 8, dtype=dtype), np.full((8, 8), 8.0)
    a[0, 3] = expected[0] = np.nan
    relu = functools.partial(gemm_on(loop), activation="relu")
    assert_matches(run(relu, a, ones(8, 8, dtype=dtype)), expected)


@every_loop
def test_every_nan_stays_nan_in_tf32(loop):
    """Rounding may carry a NaN into the sign, and truncation may make it an infinity."""
    a = ones(8, 8, dtype="float32")
    a.view(np.uint32)[:4, 0] = [0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7FFFF000]
    expected = np.repeat([[np.nan]] * 4 + [[8]] * 4, 8, axis=1)
    assert_matches(run(gemm_on(loop), a, ones(8, 8, dtype="float32")), expected)


@pytest.mark.parametrize("by_context", [False, True])
def test_highest_precision_reaches_the_kernels(by_context):
    def with_cotangent(a, b):
        gemm = functools.partial(cutlass_gemm, precision=None if by_context else "highest")
        result, pull_back = jax.vjp(lambda a: gemm(a, b), a)
        return result, *pull_back(a)

    a, identity = np.full((32, 32), 1 + 2**-12, "float32"), np.eye(32, dtype="float32")
    with jax.default_matmul_precision("highest" if by_context else None):
        assert_matches(run(with_cotangent, a, identity), (1.000244140625,) * 2)


@every_loop
def test_partial_sums_stay_wide(loop):
    def both(a, b):
        gemm = functools.partial(gemm_on(loop, split_k=8), a, b)
        return gemm(), gemm(bias=1, activation="relu")

    b = 0 * ones(16384, 16)
    b[[0, 1, -1]] = [[4096], [1], [-4096]]
    assert_matches(run(both, ones(16, 16384), b), (1, 2))


@every_loop
def test_float8_sums_do_not_drift(loop):
    a = np.full((16, 8192), 0.5, E4M3)
    a[:, 0] = 256
    gemm = functools.partial(gemm_on(loop, split_k=1), transpose_b=True, out_dtype="float32")
    assert_matches(run(gemm, a, a), 67583.75, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4096, 384])
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("schedule", ["cooperative", "pingpong"])
def test_multicast_is_exact_every_time(m, cluster, schedule):
    """The first product is checked on the host by random vectors, and the rest against it."""
    a, b = integers((m, 4096), "bfloat16", 0, 1), integers((4096, 4096), "bfloat16", 1, 1)
    gemm = functools.partial(
        gemm_on("hopper", cluster=cluster, schedule=schedule, split_k=1), out_dtype="float32"
    )

    def repeated(a, b):
        def step(_, carry):
            a, expected, wrong = carry
            return -a, -expected, wrong + (gemm(a, b) != expected).sum()

        first = gemm(a, b)
        return first, jax.lax.fori_loop(0, 200, step, (a, first, 0))[2]

    first, wrong = run(repeated, a, b, whole_gpu=True)
    probes = integers((4096, 4), "float64", 2, 100)
    assert_matches(first @ probes, widen(a) @ (widen(b) @ probes))
    assert wrong == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "product",
    [
        Product(4000, 3080, 264),
        Product(3000, 2051, 131, transposes="tn"),
        Product(16, 6152, 2048),
        Product(256, 136, 32768, transposes="tn"),
        Product(3000, 3088, 272, E4M3),
        Product(3000, 3088, 272, "int8"),
        Product(3000, 3088, 136, "float32"),
        Product(8, 6144, 2048, "bfloat16", "int4"),
    ],
    ids=lambda p: f"{p.m}x{p.n}x{p.k}-{p.a}",
)
def test_default_kernels_on_the_whole_gpu(product):
    def epilogue(z, bias, residual):
        z = z + bias + residual
        return z, z.max(0), z.sum(1)

    shapes = [(product.n,), (product.m, product.n)]
    check(product, None, epilogue, [integers(shape, "int16") for shape in shapes], whole_gpu=True)


@pytest.mark.parametrize("loop", [None, "warp"])
def test_a_chain_of_products_follows_its_buffers(loop):
    """XLA captures such a chain in a CUDA graph, which must not keep the first call's addresses."""

    @jax.jit
    def chain(x, identity):
        return functools.reduce(gemm_on(loop), [identity] * 20, x)

    inputs = [jnp.asarray(integers((72, 64), "bfloat16", seed)) for seed in range(3)]
    outputs = [chain(x, np.eye(64, dtype="bfloat16")) for x in inputs]
    assert_matches(jax.device_get(outputs), jax.device_get(inputs))
