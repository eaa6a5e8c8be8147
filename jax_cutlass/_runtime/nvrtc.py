"""Compiles CUDA C++ to a cubin with NVRTC."""

import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime.headers import INCLUDE_FOLDER

OPTIONS = ("--std=c++20", "--diag-suppress=177,550", "--ptxas-options=--verbose")

_CURE = "Install jax_cutlass with its cuda13 or cuda12 extra, whichever matches your JAX."


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    # Includes the assembler's report of registers and spills.
    log: str


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        _, *found = nvrtc.nvrtcVersion()
        if found == [13, 0]:
            _load_builtins("13.0")
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"jax_cutlass cannot load NVRTC ({error}). {_CURE}") from error
    return nvrtc


def _load_builtins(version: str) -> None:
    """NVRTC 13.0 does not look beside itself for them, and JAX's plugin loads only NVRTC."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    folder = Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent
    for path in folder.glob(f"libnvrtc-builtins.so.{version}"):
        ctypes.CDLL(str(path))


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def compile_source(source: Source, architecture: str) -> Compiled:
    nvrtc = _library()
    names = [name.encode() for name, _ in source.headers]
    texts = [text.encode() for _, text in source.headers]
    options = [*OPTIONS, f"--gpu-architecture={architecture}", f"--include-path={INCLUDE_FOLDER}"]
    _, program = nvrtc.nvrtcCreateProgram(
        source.text.encode(), b"kernel.cu", len(names), texts, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f"NVRTC {'.'.join(map(str, version()))} could not compile {source.kernel_name} for "
                f"{architecture}. If it is older than the GPU, upgrade it. {_CURE} Otherwise this "
                f"is a fault in jax_cutlass: please report it with this log.\n{report}"
            )
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Compiled(bytes(cubin), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
