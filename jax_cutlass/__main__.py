"""Prints versions, the GPU, NVRTC and the cache folder, runs one GEMM, and says what to fix."""

import argparse
import ctypes
import platform
import sys
from collections.abc import Callable
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass
from jax_cutlass._kernels.device import TOO_OLD
from jax_cutlass._runtime import nvrtc
from jax_cutlass._runtime.devices import attached_device
from jax_cutlass._runtime.storage import cache_folder
from jax_cutlass._runtime.target import check_extension


def _driver() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise RuntimeError(
            "libcuda.so.1 is missing. Install NVIDIA's driver, or start the container with "
            "--gpus all."
        ) from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return f"supports CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _gpu() -> str:
    device = attached_device()
    if device is None:
        raise RuntimeError(
            "JAX finds no NVIDIA GPU. If there is one, install jax_cutlass with its cuda13 or "
            "cuda12 extra, and check CUDA_VISIBLE_DEVICES and JAX_PLATFORMS."
        )
    if not device.has_kernels:
        raise RuntimeError(f"{device.name} is {device.architecture}, and {TOO_OLD}.")
    return f"{device.name}, {device.architecture}, {device.multiprocessors} multiprocessors"


def _nvrtc() -> str:
    return ".".join(map(str, nvrtc.version()))


def _extension() -> str:
    check_extension()
    return "loaded"


def _gemm() -> str:
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256))
    factors = [jnp.asarray(matrix, jnp.bfloat16) for matrix in (a, b)]
    result = jax_cutlass.cutlass_gemm(*factors, bias=1, activation="relu", out_dtype=jnp.float32)
    if not np.array_equal(result, np.maximum(a @ b + 1, 0)):
        raise RuntimeError("the result is wrong. Please report this, with the lines above.")
    device = attached_device()
    runner = "our kernel" if device and device.has_kernels else "XLA's own operations"
    return f"right, by {runner} on {result.device}"


_CHECKS: dict[str, Callable[[], object]] = {
    "jax_cutlass": lambda: jax_cutlass.__version__,
    "Python": platform.python_version,
    "JAX": lambda: f"{jax.__version__}, jaxlib {metadata.version('jaxlib')}",
    "Driver": _driver,
    "GPU": _gpu,
    "NVRTC": _nvrtc,
    "Extension": _extension,
    "Cache": cache_folder,
    "GEMM": _gemm,
}


def main() -> int:
    """Returns 1 if anything keeps the kernels from running."""
    argparse.ArgumentParser("python -m jax_cutlass", description=__doc__).parse_args()
    status = 0
    for name, check in _CHECKS.items():
        try:
            finding = check()
        except (RuntimeError, ValueError) as error:
            finding, status = f"FAILED: {error}", 1
        print(f"{name:12} {finding}")
    return status


if __name__ == "__main__":
    sys.exit(main())
