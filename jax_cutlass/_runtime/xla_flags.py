"""Reads the one flag of XLA's that changes what `fuse` is up against."""

import os
import re

from jax_cutlass._runtime.agreement import agreed

_TRITON_GEMM = re.compile(r"--xla_gpu_enable_triton_gemm(?:=(\S*))?(?!\S)")


def uses_triton_gemms() -> bool:
    """Going by XLA_FLAGS. The `compiler_options` of a `jit` cannot be seen while it traces."""
    return agreed("Triton", lambda: bytes([_own_flag()])) == bytes([True])


def _own_flag() -> bool:
    values = _TRITON_GEMM.findall(os.environ.get("XLA_FLAGS", ""))
    return not values or values[-1].strip("'\"").lower() not in ("false", "0")
