"""explain's records, and its table."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse
from jax_cutlass._calls.tracing import trace
from jax_cutlass._fusion.pricing import choice
from jax_cutlass._report import table as report
from jax_cutlass._report.products import problems_in
from tests.fusion.checks import halves
from tests.lowered import lower_for_cuda

pytestmark = pytest.mark.every_jax

X, W, B = halves((4, 512, 256), (256, 1024), (1024,))
CONFIG = GemmConfig(kernel="warp", tile_m=128, tile_n=64, stages=3, split_k=1)


def layer(x, w, b, config=None):
    return cutlass_gemm(x, w, bias=b, epilogue=lambda z: (jnp.tanh(z), z.max(-1)), config=config)


def test_a_record():
    (gemm,) = explain(layer, X, W, b=B, config=CONFIG)
    assert (gemm.batch, gemm.m, gemm.n, gemm.k) == (1, 2048, 1024, 256)
    assert gemm.operand_dtypes == ("bfloat16", "bfloat16")
    assert gemm.result_dtypes == ("bfloat16", "float32")
    assert (gemm.kernel, gemm.config.tile_m, gemm.config.tile_n) == ("warp", 128, 64)
    assert (gemm.operations, gemm.reason) == (("add", "tanh", "reduce_max"), None)
    assert "test_explain.py" in gemm.source


def test_the_table_counts_equal_rows():
    def function(x, w, b):
        return [layer(x, w, b, CONFIG) for _ in range(3)], x @ x.mT

    table = explain(function, X, W, B)
    title, heading, first, second = (" ".join(line.split()) for line in str(table).splitlines())
    assert title == "4 GEMMs for H100 (sm_90): 3 on jax_cutlass, 1 on XLA."
    assert heading == "count M x N x K dtypes kernel gain, µs line fused operations, or why not"
    ours, theirs = (f"test_explain.py:{f.__code__.co_firstlineno + 1}" for f in (layer, function))
    kernel = f"{table[0].tiling} {ours}"
    assert first == f"3 2048x1024x256 bf16,bf16 -> bf16,f32 {kernel} add, tanh, reduce_max"
    assert second == f"1 4 of 512x512x256 bf16,bf16 -> bf16 XLA {theirs} it is not under fuse"


def test_the_reported_config_can_be_passed_back():
    (gemm,) = explain(layer, X, W, B)
    assert explain(layer, X, W, B, gemm.config)[0] == gemm


def test_the_problems_are_those_of_the_lowering():
    step = fuse(jax.grad(lambda *values: layer(*values)[0].astype(jnp.float32).sum(), (0, 1, 2)))
    found = {shard.folded.problem for shard in problems_in(trace(step, (X, W, B), {}).jaxpr)}
    assert found == set(lower_for_cuda(step, X, W, B).problems)


def test_a_reason_outlives_other_transformations():
    def function(x, w):
        return lax.map(jax.jit(fuse(lambda rows: rows @ w)), x).astype(jnp.float32).sum()

    reasons = [gemm.reason for gemm in explain(jax.value_and_grad(function), X, W)]
    assert reasons == [choice.NOTHING_TO_FUSE] * 2


def test_an_empty_product_runs_no_kernel():
    (gemm,) = explain(cutlass_gemm, *halves((0, 8), (8, 8)))
    assert (gemm.m, gemm.kernel, gemm.reason) == (0, "xla", "it is empty")


def test_it_says_when_it_assumes_a_gpu(monkeypatch):
    monkeypatch.setattr(report, "target_device", lambda: None)
    assert str(explain(jnp.sin, X)) == "0 GEMMs for an assumed H100 (no GPU found)."


def test_it_follows_the_target(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_80")
    found = explain(layer, X, W, B)
    assert (found.device, found[0].kernel) == ("A100 (sm_80)", "warp")


def test_what_is_not_a_function_is_refused():
    with pytest.raises(TypeError, match=r"f is a ShapeDtypeStruct.*explain\(f, x\)"):
        explain(X, W)


@pytest.mark.parametrize("wrap", [lambda f: f, fuse], ids=["alone", "fuse"])
def test_scaled_products_are_listed(wrap):
    def function(a, b, a_scales, b_scales):
        numbers = (((2,), (2,)), ((0,), (0,)))
        first = jax.lax.scaled_dot(
            a, b, lhs_scale=a_scales, rhs_scale=b_scales, dimension_numbers=numbers
        )
        return jnp.tanh(first), jax.nn.scaled_matmul(a, b, a_scales, b_scales)

    factors = [jax.ShapeDtypeStruct((2, rows, 64), jnp.float8_e4m3fn) for rows in (128, 256)]
    scales = [jax.ShapeDtypeStruct((2, rows, 2), jnp.float8_e8m0fnu) for rows in (128, 256)]
    found = [(g.batch, g.m, g.n, g.k, g.kernel) for g in explain(wrap(function), *factors, *scales)]
    assert found == [(2, 128, 256, 64, "xla")] * 2


@pytest.mark.parametrize(
    ("after", "named"),
    [
        (lambda z: z.cumsum(-1), "cumsum"),
        (lambda z: jnp.sort(z), "sort"),
        (lambda z: z[:, :, :5], "slice"),
        (lambda z: z - z.max(-1, keepdims=True), "reduce_max, whose result sub needs"),
    ],
)
def test_a_reason_names_what_stopped_the_fusion(after, named):
    (gemm,) = explain(fuse(lambda x, w: after(x[:1, :64] @ w)), X, W)
    assert re.search(f"; fusion stops at {named}$", gemm.reason)


def test_the_line_is_the_users_and_not_the_librarys():
    def model(weights, x):
        return nn.Dense(1024, use_bias=False).apply({"params": {"kernel": weights}}, x)

    (gemm,) = explain(fuse(model), W, X)
    assert gemm.source.startswith(f"{__file__}:{model.__code__.co_firstlineno + 1}")
