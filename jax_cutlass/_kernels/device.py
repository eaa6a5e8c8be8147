"""What the kernels need to know of a GPU, and how to find it out."""

import functools
import os
import re
from dataclasses import dataclass, replace

import jax

ARCH_VARIABLE = "JAX_CUTLASS_ARCH"
TOO_OLD = "our kernels need sm_80 or later"
# As nvcc, nvidia-smi, CMake and PyTorch spell it: sm_90a, compute_90, 9.0, 90, 9.0+PTX.
_ARCHITECTURE = re.compile(
    r"(?:(?:sm|compute)[_-]?)?(?P<major>\d+)\.?(?P<minor>\d)[af]?(?:\+ptx)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Device:
    name: str
    # The compute capability, as in sm_90.
    capability: int
    multiprocessors: int
    # The most that one block may have.
    shared_bytes: int
    l2_bytes: int
    memory_bytes_per_second: float

    @property
    def has_kernels(self) -> bool:
        """Whether our kernels run on it. On an older GPU, XLA's own operations do."""
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        """Whether `mma.sync` multiplies fp8. On sm_100 to sm_110 the assembler emulates it."""
        return self.capability >= 89 and not 100 <= self.capability < 120

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.has_wgmma else ''}"


H100 = Device("H100", 90, 132, 232448, 50 << 20, 3.35e12)

KNOWN_DEVICES = {
    f"sm_{device.capability}": device
    for device in [
        Device("V100", 70, 80, 98304, 6 << 20, 0.9e12),
        Device("T4", 75, 40, 65536, 4 << 20, 0.32e12),
        Device("A100", 80, 108, 166912, 40 << 20, 2.0e12),
        Device("A10", 86, 72, 101376, 6 << 20, 0.6e12),
        Device("Jetson AGX Orin", 87, 16, 166912, 4 << 20, 0.2e12),
        Device("L40S", 89, 142, 101376, 96 << 20, 0.86e12),
        H100,
        Device("B200", 100, 148, 232448, 126 << 20, 8.0e12),
        Device("B300", 103, 148, 232448, 126 << 20, 8.0e12),
        Device("Jetson Thor", 110, 20, 232448, 32 << 20, 0.27e12),
        Device("RTX 5090", 120, 170, 101376, 96 << 20, 1.79e12),
        Device("GB10", 121, 48, 101376, 24 << 20, 0.27e12),
    ]
}


def target_device() -> Device | None:
    """The GPU that JAX_CUTLASS_ARCH names, or else the attached one."""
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
        gpu = jax.local_devices(backend="cuda")[0]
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
    # A GPU that shares the host's memory reports no clock.
    return (
        device if device.memory_bytes_per_second else replace(device, memory_bytes_per_second=2e11)
    )
