"""The kernel of examples/custom_functor.cu, which is written without Python."""

from pathlib import Path

from jax_cutlass._kernels.source import Source

EXAMPLE = Source(
    "dequantizing_gemm", (Path(__file__).parents[2] / "examples/custom_functor.cu").read_text()
)
