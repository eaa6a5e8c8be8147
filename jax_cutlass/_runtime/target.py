"""Where kernels run: a device description, a compiler and a custom call."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import jax

from jax_cutlass._kernels.device import KNOWN_DEVICES, Device
from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime.cache import cubin_for
from jax_cutlass._runtime.devices import ARCH_VARIABLE, target_device

CUDA_CALL_NAME = "jax_cutlass_launch"


@dataclass(frozen=True)
class Target:
    device: Device
    compile: Callable[[Source], bytes]
    call_name: str


def _register_handler() -> ImportError | None:
    try:
        extension = importlib.import_module("jax_cutlass._ffi")
    except ImportError as error:
        return error
    jax.ffi.register_ffi_target(CUDA_CALL_NAME, extension.handlers(), platform="CUDA")
    return None


# At import, since an exported or cached program runs without being lowered again.
_MISSING_EXTENSION = _register_handler()


def check_extension() -> None:
    if _MISSING_EXTENSION is not None:
        raise RuntimeError(
            f"jax_cutlass's compiled extension did not load ({_MISSING_EXTENSION}). Install the "
            "package with pip. Inside a checkout, the source folder hides an installed package: "
            "use `pip install -e .` there, or work from another folder."
        )


def cuda_target() -> Target | None:
    """None for a GPU that is too old for our kernels."""
    device = target_device()
    if device is None:
        raise RuntimeError(
            f"Lowering jax_cutlass for CUDA needs a GPU, or {ARCH_VARIABLE} set to one of "
            f"{', '.join(KNOWN_DEVICES)}."
        )
    if not device.has_kernels:
        return None
    check_extension()
    return Target(device, lambda source: cubin_for(source, device.architecture), CUDA_CALL_NAME)
