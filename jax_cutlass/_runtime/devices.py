"""Finds out which GPU the kernels are for."""

import functools
import os
import re
from dataclasses import replace

import jax

from jax_cutlass._kernels.device import KNOWN_DEVICES, Device
from jax_cutlass._runtime.agreement import agreed, is_one_of_several
from jax_cutlass._runtime.clusters import count_clusters

ARCH_VARIABLE = "JAX_CUTLASS_ARCH"
# As nvcc, nvidia-smi, CMake and PyTorch spell it: sm_90a, compute_90, 9.0, 90, 9.0+PTX.
_ARCHITECTURE = re.compile(
    r"(?:(?:sm|compute)[_-]?)?(?P<major>\d+)\.?(?P<minor>\d)[af]?(?:\+ptx)?", re.IGNORECASE
)


def target_device() -> Device | None:
    """The GPU that JAX_CUTLASS_ARCH names, or else the attached one.

    Kernels that are planned for one GPU run on any of its architecture. So the processes of a run
    plan for the same one, however their own differ in multiprocessors, clocks or clusters.
    """
    own = _own_device()
    if own is None or not is_one_of_several():
        return own
    return _agreed_device(agreed(f"GPU of {own.architecture}", lambda: own.to_json().encode()))


@functools.cache
def _agreed_device(text: bytes) -> Device:
    return Device.from_json(text)


def _own_device() -> Device | None:
    name = os.environ.get(ARCH_VARIABLE)
    if not name:
        return attached_device()
    spelled = _ARCHITECTURE.fullmatch(name.strip())
    key = spelled and f"sm_{spelled['major']}{spelled['minor']}"
    if not key or key not in KNOWN_DEVICES:
        raise ValueError(
            f"{ARCH_VARIABLE} is {name!r}. Use one of {', '.join(KNOWN_DEVICES)}, or unset it to "
            "use the attached GPU."
        )
    return KNOWN_DEVICES[key]


@functools.cache
def attached_device() -> Device | None:
    try:
        gpu, *others = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError(
            "jax_cutlass needs cuda-bindings to run on a GPU. Install jax_cutlass with its cuda13 "
            "or cuda12 extra, whichever matches your JAX."
        ) from error

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = driver.cuDeviceGetAttribute(key, gpu.local_hardware_id)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"The NVIDIA driver did not report {name}: {status.name}.")
        return int(value)

    device = Device(
        name=gpu.device_kind,
        capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR")
        + attribute("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        # Two transfers a clock, which is in kHz, over a bus whose width is in bits.
        memory_bytes_per_second=250.0
        * attribute("MEMORY_CLOCK_RATE")
        * attribute("GLOBAL_MEMORY_BUS_WIDTH"),
    )
    if device.has_wgmma:
        # One cluster too many would wait for a second wave, so the least of the GPUs' counts holds.
        counts = [
            count_clusters(driver, each.local_hardware_id, device.shared_bytes)
            for each in (gpu, *others)
        ]
        least = {
            size: min(own.get(size, count) for own in counts) for size, count in counts[0].items()
        }
        device = replace(device, cluster_counts=tuple(least.items()))
    # A GPU that shares the host's memory reports no clock.
    return (
        device if device.memory_bytes_per_second else replace(device, memory_bytes_per_second=2e11)
    )
