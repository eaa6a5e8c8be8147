"""NVRTC compiles every kernel family for every GPU, and default kernels come out well."""

import ctypes
import functools
import importlib.util
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import (
    ColumnMajorInterleaved,
    GemmConfig,
    QuantizedArray,
    cutlass_gemm,
    fuse,
    quantize,
)
from jax_cutlass._kernels.device import KNOWN_DEVICES
from jax_cutlass._runtime import nvrtc, target
from jax_cutlass._runtime.devices import ARCH_VARIABLE
from tests.kernels.harness import E4M3, E5M2
from tests.kernels.test_example import EXAMPLE
from tests.processes import call_in_fresh_process

needs_nvrtc = pytest.mark.skipif(
    not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")),
    reason="needs cuda-bindings and NVRTC",
)
pytestmark = needs_nvrtc
ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def factors(m, n, k, a="bfloat16", b=None):
    return shaped(m, k, dtype=a), shaped(k, n, dtype=b or a)


def compiled_for(architecture, function, *arguments):
    """What NVRTC makes of each kernel that a function launches."""
    kernels = []

    def compile_source(source, architecture):
        kernels.append(nvrtc.compile_source(source, architecture))
        return kernels[-1].cubin

    with (
        mock.patch.dict("os.environ", {ARCH_VARIABLE: architecture}),
        mock.patch.object(target, "cubin_for", compile_source),
        mock.patch.object(target, "check_extension"),
        jax.enable_x64(any(array.dtype == "float64" for array in arguments)),
    ):
        jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert kernels
    return kernels


def on(loop, **options):
    tile = {"tile_m": 64 if loop == "hopper" else 32, "tile_n": 32}
    config = GemmConfig(kernel=loop, split_k=options.pop("split_k", 1), **tile)
    return functools.partial(cutlass_gemm, config=config, **options)


def every_port(loop):
    def function(a, b, matrix):
        def epilogue(z):
            z = jax.nn.gelu(z * matrix[0, 0] + matrix[0] + matrix[:, :1]) + matrix
            z = jnp.where(jnp.arange(64) > 3, jax.nn.silu(z), jnp.log1p(z) / jnp.sqrt(z))
            return z, z.sum(0), z.max(1)

        return on(loop, epilogue=epilogue)(a, b)

    return function, *factors(64, 64, 64), shaped(64, 64)


def quantised(gemm, of_b, of_a=None):
    """`of_b` and `of_a` are a dtype and a block. Unsigned values get zero points."""

    def narrow(x, dtype, block):
        return quantize(x, dtype, block, symmetric=dtype != "uint4")

    return lambda a, *b: gemm(narrow(a, *of_a) if of_a else a, *(narrow(own, *of_b) for own in b))


GROUPS, BLOCKS = ("uint4", (128, 1)), ((E4M3, (128, 128)), (E4M3, (1, 128)))
FAMILIES = {
    "quantizer": (fuse(on("warp"), float8=lambda _: True), *factors(64, 64, 64)),
    "warp-groups": (quantised(on("warp"), GROUPS), *factors(64, 64, 256)),
    "warp": every_port("warp"),
    "warp-odd": (on("warp", out_layout=ColumnMajorInterleaved(3)), *factors(33, 33, 33, "float16")),
    "warp-tf32-split": (on("warp", split_k=2), *factors(64, 64, 256, "float32")),
    "warp-int8": (on("warp"), *factors(64, 64, 64, "int8")),
    "warp-float8": (on("warp"), *factors(64, 64, 64, E4M3, E5M2)),
    "warp-float64": (on("warp"), *factors(64, 64, 64, "float64")),
    "warp-int4": (on("warp"), *factors(64, 64, 64, "bfloat16", "int4")),
    "simt": (on("simt", precision="highest"), *factors(64, 64, 64, "float32")),
}
HOPPER = {"ports": every_port("hopper")} | {
    f"{a}-{b}": (on("hopper"), *factors(64, 64, 64, a, b))
    for a, b in [("float16", None), ("float32", None), ("int8", None), (E5M2, E4M3)]
}


@pytest.mark.parametrize(
    ("architecture", "case"),
    [pytest.param(a, FAMILIES[name], id=f"{a}-{name}") for a in ARCHITECTURES for name in FAMILIES]
    + [pytest.param("sm_90", case, id=f"sm_90-hopper-{name}") for name, case in HOPPER.items()],
)
@pytest.mark.sweep
def test_families_compile_without_warnings(architecture, case):
    for kernel in compiled_for(architecture, *case):
        assert kernel.cubin.startswith(b"\x7fELF")
        assert f"for '{KNOWN_DEVICES[architecture].architecture}'" in kernel.log
        assert "warning" not in kernel.log.lower(), kernel.log
        # With fewer registers in the block, its consumers would wait for theirs for ever.
        assert "hopper" not in kernel.log or "Used 168 registers" in kernel.log, kernel.log


def test_the_example_compiles():
    assert EXAMPLE.kernel_name in nvrtc.compile_source(EXAMPLE, "sm_80").log


def with_bias(activation):
    return lambda x, w, bias: cutlass_gemm(x, w, bias=bias, activation=activation)


def gradient(function):
    return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1, 2))


def gated(x, gate, up):
    return cutlass_gemm(x, (gate, up), epilogue=lambda g, u: jax.nn.silu(g) * u)


def gates_gradient(dy, down, gate, up):
    def epilogue(dh):
        pull_back = jax.vjp(lambda g, u: jax.nn.gelu(g) * u, gate, up)[1]
        return pull_back(dh.astype(dy.dtype))

    return cutlass_gemm(dy, down, epilogue=epilogue)


def with_statistics(x, w):
    return cutlass_gemm(x, w, epilogue=lambda z: (z, z.sum(0), z.max(1)))


LAYER = (*factors(16384, 3072, 768), shaped(3072))
LARGE = functools.partial(factors, 10240, 4096, 4096)
REALISTIC = {
    "plain": (cutlass_gemm, *LARGE()),
    "gelu": (with_bias("gelu"), *LAYER),
    "exact-gelu": (with_bias(functools.partial(jax.nn.gelu, approximate=False)), *LAYER),
    "gelu-training": (gradient(with_bias("gelu")), *LAYER),
    "residual": (cutlass_gemm, *factors(16384, 768, 3072), shaped(16384, 768)),
    "gated": (gated, *factors(8192, 14336, 4096), shaped(4096, 14336)),
    "gated-training": (gradient(gated), *factors(16384, 2816, 1024), shaped(1024, 2816)),
    "gates-gradient": (gates_gradient, *factors(8192, 8192, 2048), *[shaped(8192, 8192)] * 2),
    "statistics": (with_statistics, *factors(16384, 2816, 1024)),
    "vocabulary": (cutlass_gemm, *factors(8192, 50257, 768)),
    "steps-of-eight": (
        functools.partial(cutlass_gemm, config=GemmConfig(tile_n=152, swap_operands=True)),
        *factors(304, 7168, 9408),
    ),
    "long-k": (cutlass_gemm, *factors(256, 256, 65536)),
    "decoding": (cutlass_gemm, *factors(16, 14336, 4096)),
    "int8-weights": (cutlass_gemm, *factors(16, 14336, 4096, "bfloat16", "int8")),
    "column-scales": (
        lambda x, values, scale: cutlass_gemm(
            x, QuantizedArray(values, scale, (4096, 1)), config=GemmConfig(kernel="mixed")
        ),
        *factors(4096, 14336, 4096, "bfloat16", "int8"),
        shaped(1, 14336),
    ),
    "int4-weights": (cutlass_gemm, *factors(16, 14336, 4096, "bfloat16", "int4")),
    "groups-decoding": (quantised(cutlass_gemm, GROUPS), *factors(16, 14336, 4096)),
    "groups-gated": (quantised(gated, GROUPS), *factors(8, 14336, 4096), shaped(4096, 14336)),
    "groups-256": (quantised(cutlass_gemm, GROUPS), *factors(256, 14336, 4096)),
    "groups-prefill": (quantised(cutlass_gemm, GROUPS), *LARGE()),
    "float8-weights": (quantised(cutlass_gemm, BLOCKS[0]), *factors(8, 14336, 4096)),
    "float8-blocks": (
        quantised(functools.partial(cutlass_gemm, transpose_b=True), *BLOCKS),
        *LARGE(),
    ),
    "float8-inference": (
        fuse(lambda x, g, u: jax.nn.silu(x @ g) * (x @ u) @ u.T, float8=True),
        *factors(8192, 14336, 4096),
        shaped(4096, 14336),
    ),
    "float8-training": (
        fuse(gradient(lambda x, g, u: jax.nn.silu(x @ g) * (x @ u) @ u.T), float8=True),
        *factors(8192, 14336, 4096),
        shaped(4096, 14336),
    ),
    "tf32": (cutlass_gemm, *LARGE("float32")),
    "float32": (functools.partial(cutlass_gemm, precision="highest"), *LARGE("float32")),
    "float64": (cutlass_gemm, *LARGE("float64")),
    "float64-nt": (functools.partial(cutlass_gemm, transpose_b=True), *LARGE("float64")),
    "int8": (cutlass_gemm, *LARGE("int8")),
    "float8": (cutlass_gemm, *LARGE(E4M3)),
}


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("sm_90", name) for name in REALISTIC]
    + [("sm_80", "gelu"), ("sm_86", "gated"), ("sm_121", "residual"), ("sm_80", "float64-nt")]
    + [(a, "float8") for a in ("sm_89", "sm_100", "sm_120")]
    + [(a, "float32") for a in ("sm_100", "sm_120")],
)
@pytest.mark.sweep
def test_default_kernels_neither_spill_nor_serialise(architecture, name):
    for kernel in compiled_for(architecture, *REALISTIC[name]):
        in_local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill)", kernel.log)
        assert set(in_local_memory) == {"0"}, kernel.log
        assert not re.search("Performance Loss|serialized|setmaxnreg", kernel.log), kernel.log


def test_nvrtc_that_something_else_loaded_first():
    """As JAX's CUDA plugin does. NVRTC 13.0 then misses its builtins, unless we load them."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    assert call_in_fresh_process(compile_after_loading, load_nvidia_dynamic_lib("nvrtc").abs_path)


def compile_after_loading(library):
    ctypes.CDLL(library)
    return len(nvrtc.compile_source(EXAMPLE, "sm_80").cubin)
