"""A matrix product and whatever follows it, as one GPU kernel, in JAX."""

from jax_cutlass._autotune import autotune
from jax_cutlass._base.version import VERSION as _VERSION
from jax_cutlass._cross_entropy import linear_cross_entropy
from jax_cutlass._dot_general import dot_general
from jax_cutlass._epilogue.errors import EpilogueError
from jax_cutlass._explain import explain
from jax_cutlass._fuse import fuse
from jax_cutlass._gemm import cutlass_gemm
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._layouts import ColumnMajor, ColumnMajorInterleaved
from jax_cutlass._load_checkpoint import load_checkpoint
from jax_cutlass._quantize import quantize
from jax_cutlass._quantized import QuantizedArray, dequantize
from jax_cutlass._ragged_dot import ragged_dot

__version__ = _VERSION

__all__ = [
    "ColumnMajor",
    "ColumnMajorInterleaved",
    "EpilogueError",
    "GemmConfig",
    "QuantizedArray",
    "autotune",
    "cutlass_gemm",
    "dequantize",
    "dot_general",
    "explain",
    "fuse",
    "linear_cross_entropy",
    "load_checkpoint",
    "quantize",
    "ragged_dot",
]
