"""What reaches the GPU: how many kernels, and which copies around them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, cutlass_gemm
from jax_cutlass._runtime import target
from tests.lowered import lower_for_cuda

pytestmark = pytest.mark.every_jax

M, K, N = 512, 128, 256


def types(*shapes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def rows():
    return jnp.arange(M)[:, None]


CALLS = {
    "terms": lambda a, b, u, v, c: cutlass_gemm(a, b, c, alpha=v[0], beta=2, bias=v),
    "broadcast c": lambda a, b, u, v, c: cutlass_gemm(a, b, u[:, None], activation="gelu"),
    "column-major": lambda a, b, u, v, c: cutlass_gemm(a, b, c, out_layout=ColumnMajor()),
    "panels": lambda a, b, u, v, c: cutlass_gemm(a, b, c, out_layout=ColumnMajorInterleaved(32)),
    "pair": lambda a, b, u, v, c: cutlass_gemm(a, (b, b), epilogue=lambda g, u: jax.nn.silu(g) * u),
}
EPILOGUES = {
    "residual": lambda z, u, v, c: jax.nn.gelu(z + v) + c,
    "outer sum": lambda z, u, v, c: z * (u[:, None] + v),
    "causal mask": lambda z, u, v, c: jnp.where(rows() >= jnp.arange(N), z, -jnp.inf),
    "triangle": lambda z, u, v, c: jnp.tril(z),
    "cast operand": lambda z, u, v, c: z * jnp.exp(c.astype("float32")),
    "one-hot": lambda z, u, v, c: (z * jax.nn.one_hot(u.astype(int), N)).sum(-1),
    "reductions": lambda z, u, v, c: (z, jnp.square(z - c).mean(), z.max(-1), z.sum(0)),
}
CALLS |= {
    name: lambda a, b, *others, own=own: cutlass_gemm(a, b, epilogue=lambda z: own(z, *others))
    for name, own in EPILOGUES.items()
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_kernel_and_no_full_size_temporary(call):
    lowered = lower_for_cuda(call, *types((M, K), (K, N), (M,), (N,), (M, N)))
    assert lowered.calls == 1
    assert not lowered.others_with(K * N)


def layer(a, b, bias):
    return cutlass_gemm(a, b, bias=bias, activation="gelu")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jax.vmap(layer), [(3, M, K), (3, K, N), (3, N)]),
        (jax.vmap(layer, (None, 0, None)), [(M, K), (3, K, N), (N,)]),
        (jax.vmap(layer, (None, None, 0)), [(M, K), (K, N), (3, N)]),
        (jax.vmap(layer, (1, 1, 1)), [(M, 3, K), (K, 3, N), (N, 3)]),
        (jax.vmap(jax.vmap(layer, (None, 0, None)), (0, None, None)), [(3, M, K), (5, K, N), (N,)]),
        (layer, [(3, 1, M, K), (5, K, N), (5, 1, N)]),
    ],
)
def test_vmap_is_one_call_with_no_loop_or_copy(function, shapes):
    lowered = lower_for_cuda(function, *types(*shapes))
    assert lowered.calls == 1
    assert not lowered.others_with(K * N)


def test_vmap_over_a_last_axis_copies_only_the_mapped_operand():
    lowered = lower_for_cuda(jax.vmap(layer, (-1, None, None)), *types((M, K, 3), (K, N), (N,)))
    assert lowered.calls == 1
    assert lowered.others_with(K * N) in ([], ["transpose"])
    assert not lowered.others_with(3 * M * K + 1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jax.vmap(layer, (0, None, None)), [(4, M // 4, K), (K, N), (N,)]),
        (jax.vmap(lambda x, w: cutlass_gemm(w, x), (0, None)), [(M, K), (N, K)]),
    ],
)
def test_a_batch_that_shares_its_weights_is_one_plain_product(function, shapes):
    (problem,) = lower_for_cuda(function, *types(*shapes)).problems
    assert (problem.m, problem.n, problem.k, problem.batch) == (M, N, K, (1,))


def with_pull_back(function):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, pull_back(result)

    return both


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_is_one_forward_kernel_and_two_products(batch, transposed):
    def function(a, b, bias):
        return cutlass_gemm(a, b, bias=bias, activation="gelu", transpose_b=transposed)

    shapes = types((*batch, M, K), (N, K) if transposed else (K, N), (N,))
    lowered = lower_for_cuda(with_pull_back(function), *shapes)
    assert lowered.calls == 3
    assert not {"transpose", "dot_general", "tanh"} & set(lowered.others_with(K * N))
    assert [[result.dtype for result in problem.results] for problem in lowered.problems] == [
        ["bfloat16"] * count for count in (2, 1, 1)
    ]


def test_the_gradient_of_a_bare_product_is_only_products():
    lowered = lower_for_cuda(with_pull_back(cutlass_gemm), *types((M, K), (K, N)))
    assert lowered.calls == 3
    assert not lowered.others_with(1)


@pytest.mark.parametrize(
    ("epilogue", "saved"),
    [
        (lambda z, bias, c: z + bias + c, []),
        (lambda z, bias, c: jax.nn.gelu(z + bias) + c, ["bf16"]),
        (lambda z, bias, c: z.max(-1), ["f32"]),
    ],
)
def test_what_reverse_mode_saves(epilogue, saved, capsys):
    def function(a, b, bias, c):
        return cutlass_gemm(a, b, epilogue=lambda z: epilogue(z, bias, c))

    print_saved_residuals(function, *types((M, K), (K, N), (N,), (M, N)))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("[")[0] for line in lines if f"[{M},{N}]" in line] == saved


@pytest.mark.parametrize(
    ("policy", "calls"),
    [("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3), ("nothing_saveable", 4)],
)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_checkpoint_policies_see_a_dot(policy, calls, activation):
    def value(a, b):
        return jnp.sin(cutlass_gemm(a, b, activation=activation)).sum()

    saving = jax.checkpoint(value, policy=getattr(jax.checkpoint_policies, policy))
    assert lower_for_cuda(jax.value_and_grad(saving, (0, 1)), *types((M, K), (K, N))).calls == calls


def test_unused_results_and_their_operands_are_dropped():
    def function(a, b, c):
        return cutlass_gemm(a, b, epilogue=lambda z: (z * c, z.sum(-1)))[1]

    (problem,) = lower_for_cuda(function, *types((M, K), (K, N), (M, N))).problems
    assert (len(problem.operands), len(problem.results)) == (0, 1)


@pytest.mark.parametrize(("precision", "tf32"), [(None, True), ("high", True), ("highest", False)])
def test_precision_reaches_every_derivative(precision, tf32):
    def value(a):
        return cutlass_gemm(a, a, activation="tanh", precision=precision).sum()

    second = jax.grad(lambda a: jnp.square(jax.grad(value)(a)).sum())
    problems = lower_for_cuda(second, *types((K, K), dtype="float32")).problems
    assert {problem.allows_tf32 for problem in problems} == {tf32}


def test_lowering_for_cuda_with_no_target_says_what_to_set(monkeypatch):
    monkeypatch.setattr(target, "target_device", lambda: None)
    traced = jax.jit(cutlass_gemm).trace(*types((3, 5), (5, 7)))
    with pytest.raises(RuntimeError, match="JAX_CUTLASS_ARCH"):
        traced.lower(lowering_platforms=("cuda",))


def test_other_backends_get_xlas_own_operations():
    traced = jax.jit(layer).trace(*types((M, K), (K, N), (N,)))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "dot_general" in text
    assert "custom_call" not in text


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        jax.nn.leaky_relu,
        jax.nn.relu6,
        lambda z: jnp.maximum(z, 0),
        lambda z: z.clip(0, 1),
    ],
)
def test_a_slope_that_only_steps_is_saved_as_a_mask(activation, dtype):
    def step(x, w):
        result, pull_back = jax.vjp(functools.partial(cutlass_gemm, activation=activation), x, w)
        return result, pull_back(result)

    x = jax.ShapeDtypeStruct((64, 64), dtype)
    forward, *_ = lower_for_cuda(step, x, x).problems
    assert [result.dtype.itemsize for result in forward.results] == [x.dtype.itemsize, 1]


@pytest.mark.parametrize("beta", [0, 0.0, np.float32(0), np.zeros(())])
def test_a_beta_of_zero_that_is_not_traced_leaves_c_unread(beta):
    x = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
    function = functools.partial(cutlass_gemm, beta=beta, activation="relu")
    (problem,) = lower_for_cuda(function, x, x, x).problems
    assert not any(operand.is_dense for operand in problem.operands)
