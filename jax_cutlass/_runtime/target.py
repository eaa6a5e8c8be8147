"""Where kernels run: a device description, a compiler and a custom call."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax

from jax_cutlass._kernels.device import KNOWN_DEVICES, Device
from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime import nvrtc
from jax_cutlass._runtime.agreement import agreed, is_one_of_several
from jax_cutlass._runtime.cache import cubin_for
from jax_cutlass._runtime.devices import ARCH_VARIABLE, target_device
from jax_cutlass._runtime.installation import sources_digest
from jax_cutlass._runtime.tuning import Entries, current_entries

CUDA_CALL_NAME = "jax_cutlass_launch"


@dataclass(frozen=True)
class Target:
    device: Device
    compile: Callable[[Source], bytes]
    call_name: str
    # Names the compiler and its options.
    describe_compiler: Callable[[], str]
    # The tuning results to go by. None takes those that are stored when a kernel is chosen.
    tuning: Entries | None = None
    # The positions of the call's inputs that may be misaligned slices.
    suspects: frozenset[int] = frozenset()

    def pinned(self) -> tuple["Target", str]:
        """For kernels that are chosen later than their module's cache key is made.

        Returns a target whose choices no longer change, and all that they depend on, as text.
        """
        tuning = current_entries()
        facts = (self.device, sources_digest(), self.describe_compiler(), sorted(tuning.items()))
        return replace(self, tuning=tuning), repr(facts)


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
    _check_sources()
    compile_source = functools.partial(_compile, device.architecture)
    return Target(device, compile_source, CUDA_CALL_NAME, _describe_compiler)


def _check_sources() -> None:
    if is_one_of_several():
        own = sources_digest().encode()
        if agreed("sources", lambda: own) != own:
            raise RuntimeError(
                "Another process of this run has other sources of jax_cutlass, so the two would "
                "compile different programs and wait for each other. Install one version on all."
            )


def _compile(architecture: str, source: Source) -> bytes:
    """Hosts with different releases of NVRTC all get the first one's cubin."""
    return agreed(f"{architecture} {source}", lambda: cubin_for(source, architecture))


def _describe_compiler() -> str:
    return agreed("NVRTC", lambda: repr((nvrtc.version(), nvrtc.OPTIONS)).encode()).decode()
