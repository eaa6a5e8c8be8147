"""Calls that tests compile with NVRTC and never run. Each is a function and its arguments."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest

from benchmarks import attention
from jax_cutlass import (
    ColumnMajorInterleaved,
    GemmConfig,
    QuantizedArray,
    cutlass_gemm,
    fuse,
    quantize,
)
from tests.kernels.harness import E4M3, E5M2
from tests.quantized.formats import MXFP4, NF4, NVFP4

needs_nvrtc = pytest.mark.skipif(
    not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")),
    reason="needs cuda-bindings and NVRTC",
)


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def factors(m, n, k, a="bfloat16", b=None):
    return shaped(m, k, dtype=a), shaped(k, n, dtype=b or a)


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


def published(gemm, kind, m, n, k):
    """A product with weights in one of `formats`, as a function of their leaves."""
    like = jax.eval_shape(lambda: kind.draw((2 * kind.block[0], 2)))
    counts = {"values": (n, k), "scale": (n, k // kind.block[0])}
    paths, structure = jax.tree.flatten_with_path(like)
    leaves = [shaped(*counts.get(path.name, x.shape), dtype=x.dtype) for (path,), x in paths]
    return lambda x, *own: gemm(x, structure.unflatten(own)), shaped(m, k), *leaves


PUBLISHED = {"mxfp4": MXFP4, "nvfp4": NVFP4, "nf4": NF4}
GROUPS, BLOCKS = ("uint4", (128, 1)), ((E4M3, (128, 128)), (E4M3, (1, 128)))
FAMILIES = {
    "quantizer": (fuse(on("warp"), float8=lambda _: True), *factors(64, 64, 64)),
    "warp-groups": (quantised(on("warp"), GROUPS), *factors(64, 64, 256)),
    **{f"warp-{name}": published(on("warp"), own, 64, 64, 256) for name, own in PUBLISHED.items()},
    "warp": every_port("warp"),
    "warp-odd": (on("warp", out_layout=ColumnMajorInterleaved(3)), *factors(33, 33, 33, "float16")),
    "warp-tf32-split": (on("warp", split_k=2), *factors(64, 64, 256, "float32")),
    "warp-int8": (on("warp"), *factors(64, 64, 64, "int8")),
    "warp-float8": (on("warp"), *factors(64, 64, 64, E4M3, E5M2)),
    "warp-float64": (on("warp"), *factors(64, 64, 64, "float64")),
    "warp-int4": (on("warp"), *factors(64, 64, 64, "bfloat16", "int4")),
    "simt": (on("simt", precision="highest"), *factors(64, 64, 64, "float32")),
}


def chain_with_every_port(q, k, v, matrix):
    def loss(q, k, v, matrix):
        def epilogue(z):
            z = z * matrix[0, 0] + matrix[0] + matrix[:, :1] + matrix
            return jax.nn.softmax(z, where=(matrix > 0) & jnp.tri(64, dtype=bool)) @ v

        return cutlass_gemm(q, k, transpose_b=True, epilogue=epilogue).sum()

    return jax.grad(loss, (0, 1, 2, 3))(q, k, v, matrix)


HOPPER = {"ports": every_port("hopper")} | {
    f"chain-{dtype}": (chain_with_every_port, *[shaped(64, 64, dtype=dtype)] * 4)
    for dtype in ("bfloat16", "float32")
}
HOPPER |= {
    f"{a}-{b}": (on("hopper"), *factors(64, 64, 64, a, b))
    for a, b in [("float16", None), ("float32", None), ("int8", None), (E5M2, E4M3)]
}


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
    **{
        f"{name}-{m}": published(cutlass_gemm, kind, m, 14336, 4096)
        for name, kind in PUBLISHED.items()
        for m in (8, 128)
    },
    "int8-scales": (
        quantised(functools.partial(cutlass_gemm, transpose_b=True), *[("int8", (1, 4096))] * 2),
        *LARGE(),
    ),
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
ATTENTION = {
    row.name: (row.ours, *jax.eval_shape(row.arguments, jax.random.key(0)))
    for row in attention.ROWS
    if row.group == "attention" and row.name.endswith("training")
}
