"""Every reader of a value sees the same number: a guard, its body, and the backward pass."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_cutlass import explain, fuse
from tests.fusion.checks import halves, ours, with_pullback
from tests.oracle import arrays

X, W, BIAS = arrays((256, 16), (16, 128), (128,), dtype=jnp.bfloat16)


@pytest.fixture(params=["xla", "kernels"])
def backend(request, always):
    """Our kernels, or the definition that other backends run."""
    if request.param == "kernels":
        request.getfixturevalue("emulator")


def has_nan(tree):
    return [bool(jnp.isnan(leaf).any()) for leaf in jax.tree.leaves(tree)]


def circle(x, w):
    z = x @ w
    return jnp.where(abs(z) <= 1, jnp.sqrt(1 - z * z), 0)


def circle_with_an_inner_where(x, w):
    z = x @ w
    inside = abs(z) <= 1
    return jnp.where(inside, jnp.sqrt(jnp.where(inside, 1 - z * z, 1)), 0)


def circle_of_two_equal_products(x, w):
    return jnp.where(abs(x @ w) <= 1, jnp.sqrt(1 - jnp.square(x @ w)), 0)


def guard_in_a_call(x, w):
    z = x @ w
    return jnp.where(jax.checkpoint(lambda z: z * z <= 2)(z), jnp.sqrt(2 - z * z), 0)


def above_its_own_source(x, w):
    z = x @ w
    rectified = jnp.maximum(z, 0)
    return rectified, jnp.sqrt(rectified - z)


def after_a_cast(x, w):
    z = x @ w
    return jnp.sqrt(abs(z.astype(jnp.float32)).astype(z.dtype) - z)


@pytest.mark.parametrize(
    "function",
    [
        circle,
        circle_with_an_inner_where,
        circle_of_two_equal_products,
        guard_in_a_call,
        above_its_own_source,
        after_a_cast,
    ],
)
def test_a_guard_and_its_body(function, backend):
    assert ours(fuse(function), X, W)
    assert not any(has_nan(function(jnp.asarray(X), W)))
    assert not any(has_nan(jax.jit(fuse(function))(X, W)))


# Each takes a value and a positive constant.
TERMS = [
    lambda z, c: z * c,
    lambda z, c: z + BIAS,
    lambda z, c: z - c,
    lambda z, c: z * z,
    lambda z, c: z / c,
    lambda z, c: jnp.tanh(z),
    lambda z, c: jax.nn.sigmoid(z * 4) * 2,
    lambda z, c: jax.nn.relu(z) - z / 4,
    lambda z, c: (z.astype(jnp.float32) * c).astype(z.dtype),
]
# Each gives a guard, a function that needs it, and that function's argument.
GUARDS = [
    lambda z, c: (abs(z) <= 1, jnp.sqrt, 1 - z * z),
    lambda z, c: (z > c, jnp.log, z - c),
    lambda z, c: (z**2 < c, lax.rsqrt, c - z * z),
    lambda z, c: (abs(z) < c, jnp.arctanh, z / (c + 0.25)),
    lambda z, c: (z * c >= 1, jnp.arccosh, c * z),
    lambda z, c: (jnp.floor(z) >= 1, jnp.sqrt, z - 1),
    lambda z, c: (z.astype(jnp.int32) == 0, jnp.arcsin, z),
    lambda z, c: (jnp.sign(z - c) > 0, jnp.log1p, z - c - 1),
    lambda z, c: (z != c, lambda d: d / d, z - c),
]


def guarded_program(seed):
    def program(x, w):
        generator = random.Random(seed)

        def constant():
            return generator.choice([0.3, 0.5, 0.7, 1, 1.3, 2])

        values = [x @ w]
        for _ in range(generator.randint(0, 3)):
            values.append(generator.choice(TERMS)(values[-1], constant()))
        guard, function, argument = generator.choice(GUARDS)(values[-1], constant())
        safe = jnp.where(guard, argument, 0.5) if generator.random() < 0.5 else argument
        result = jnp.where(guard, function(safe), 0)
        # Further results change what the kernel stores, and what XLA computes from that.
        extras = generator.sample([*values, guard], generator.randint(0, 2))
        return result, [generator.choice([extra, jnp.flip(extra)]) for extra in extras]

    return program


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sweep
def test_random_guards_yield_no_nan_that_plain_jax_does_not(seed, always, request):
    if seed % 2:
        request.getfixturevalue("emulator")
    program = guarded_program(seed)

    def step(x, w):
        def total(shift):
            result, extras = program(x, w + shift)
            return result.astype(jnp.float32).sum(), (result, extras)

        return jax.grad(total, has_aux=True)(jnp.zeros_like(w))

    for function in (program, step):
        assert ours(fuse(function), X, W)
        # Operation by operation, JAX rounds exactly as the program is written.
        plain = jax.tree.leaves(function(jnp.asarray(X), jnp.asarray(W)))
        fused = jax.tree.leaves(jax.jit(fuse(function))(X, W))
        for ours_, theirs in zip(fused, plain, strict=True):
            assert not (jnp.isnan(ours_) & jnp.isfinite(theirs)).any()


@pytest.mark.parametrize(
    "policy",
    [
        None,
        jax.checkpoint_policies.save_only_these_names("z"),
        jax.checkpoint_policies.dots_saveable,
    ],
    ids=["nothing", "name", "dots"],
)
@pytest.mark.parametrize("prevent_cse", [True, False])
def test_both_passes_of_a_checkpoint(policy, prevent_cse, backend):
    def loss(b, w, x):
        y = jnp.square(checkpoint_name(x @ w, "z") + b)
        return y.sum(), y

    x, w = jnp.ones((64, 16), jnp.bfloat16), jnp.zeros((16, 32), jnp.bfloat16)
    arguments = jnp.full(32, -256, jnp.bfloat16), w.at[0].set(256).at[1].set(1), x
    function = jax.checkpoint(loss, policy=policy, prevent_cse=prevent_cse)
    step = fuse(jax.grad(function, (0, 1), has_aux=True))
    assert ours(step, *arguments)
    (db, _), y = jax.jit(step)(*arguments)
    assert (float(y[0, 0]), float(db[0])) in [(0, 0), (1, 128)]


def test_a_value_that_xla_recomputes_is_rounded_in_the_kernel_too(backend):
    def function(x, w):
        z = x @ w
        shifted = z + 256
        return z, (shifted - 256) * 3, jnp.flip(shifted).astype(jnp.float32)

    _, small, large = jax.jit(fuse(function))(X, W)
    np.testing.assert_array_equal(small, 3 * (np.flip(large) - 256))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_router_under_checkpoint_picks_the_same_experts_in_both_passes(dtype, always):
    @jax.checkpoint
    def layer(x, router, w):
        gates, _ = lax.top_k(jax.nn.sigmoid(x @ router), 2)
        return jnp.tanh(x @ w) * gates.sum(-1, keepdims=True)

    shapes = [
        jax.ShapeDtypeStruct(x.shape, dtype) for x in halves((64, 32), (64, 16), (16, 8), (16, 32))
    ]
    report = explain(fuse(with_pullback(layer)), *shapes)
    routers = [gemm for gemm in report if (gemm.m, gemm.n, gemm.k) == (64, 8, 16)]
    assert [gemm.reason[:18] for gemm in routers] == ["a checkpoint ranks"] * 2
    assert any(gemm.kernel != "xla" for gemm in report)
