"""Holds the model of XLA's GEMM calls to what XLA's compiler emits for an H100."""

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import fuse
from jax_cutlass._base.compat.equations import open_jaxpr
from jax_cutlass._fusion.analysis.outer_program import OuterProgram
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.pricing.absorption import Absorption, is_merged
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime.xla_flags import uses_triton_gemms
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import halves, ours

NO_TRITON = {"xla_gpu_enable_triton_gemm": False}
M, N, K = 4096, 3072, 768

# Each takes the product, a value for each column and for each row, and a matrix.
FOLLOWERS = {
    "constant scale": lambda z, column, row, matrix: 2 * z,
    "traced scale": lambda z, column, row, matrix: z * column[0],
    "column scale": lambda z, column, row, matrix: z * column,
    "bias": lambda z, column, row, matrix: z + column,
    "row bias": lambda z, column, row, matrix: z + row,
    "residual": lambda z, column, row, matrix: matrix + z,
    "difference": lambda z, column, row, matrix: matrix - z,
    "relu": lambda z, column, row, matrix: jax.nn.relu(z + column),
    "gelu": lambda z, column, row, matrix: jax.nn.gelu(z + column),
    "exact gelu": lambda z, column, row, matrix: jax.nn.gelu(z + column, approximate=False),
    "silu": lambda z, column, row, matrix: jax.nn.silu(z),
    "tanh": lambda z, column, row, matrix: jnp.tanh(z),
}


def flow_of(function, *arguments):
    jaxpr = open_jaxpr(jax.make_jaxpr(function)(*arguments))
    return inline_calls(Body(jaxpr.eqns, jaxpr.outvars, OuterProgram(), Policy(H100))).flow


@needs_xla_for_gpus
@pytest.mark.parametrize("has_triton", [False, True], ids=["cublas", "triton"])
@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_a_product(name, has_triton):
    def function(x, w, *operands):
        return FOLLOWERS[name](x @ w, *operands)

    arguments = halves((M, K), (K, N), (N,), (M, 1), (M, N))
    flow = flow_of(function, *arguments)
    absorption = Absorption(flow, Residency(flow), *flow.regions)
    calls = [
        absorption.by_cublas(has_triton),
        *[absorption.by_triton(H100.profile.xla)] * has_triton,
    ]
    options = {} if has_triton else NO_TRITON
    compiled = compile_for_h100(function, *arguments, compiler_options=options)
    assert any(call.results == flow.outputs for call in calls) == (compiled.kernels(M * N) == 1)


@needs_xla_for_gpus
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its XLA has other limits")
@pytest.mark.parametrize(
    ("rows", "widths"),
    [
        (8, (4096, 1024)),
        (8, (14336, 14336)),
        (8, (4096, 16)),
        (8192, (1024, 1024)),
        (8192, (4096, 4096)),
    ],
)
def test_which_dots_are_merged(rows, widths):
    def function(x, first, second):
        return x @ first, x @ second

    arguments = halves((rows, 4096), *((4096, width) for width in widths))
    flow = flow_of(function, *arguments)
    compiled = compile_for_h100(function, *arguments, compiler_options=NO_TRITON)
    assert {is_merged(flow, region, H100.profile.xla) for region in flow.regions} == {
        compiled.cublas_calls == 1
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", True),
        ("--xla_gpu_enable_triton_gemm", True),
        ("--xla_dump_to=a --xla_gpu_enable_triton_gemm=false", False),
        ("--xla_gpu_enable_triton_gemm=False --xla_gpu_enable_triton_gemm=true", True),
        ("--xla_gpu_enable_triton_gemm_int4=false", True),
    ],
)
def test_the_flag_is_read_as_xla_reads_it(flags, expected, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert uses_triton_gemms() == expected


def test_a_gelu_is_left_to_cublaslt_without_triton(monkeypatch):
    def layer(x, w, bias):
        return jax.nn.gelu(x @ w + bias)

    arguments = halves((M, K), (K, N), (N,))
    assert ours(fuse(layer), *arguments)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    assert not ours(fuse(layer), *arguments)
