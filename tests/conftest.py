"""Eight CPU devices, the markers that skip, and the fixtures that choose where kernels run."""

import gc
import importlib.util
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from jax_cutlass._runtime.devices import attached_device
from tests.cost_model import cost_model  # noqa: F401
from tests.emulator import emulating
from tests.sampling import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

# Many workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# What NVRTC finds in the driver's cache comes without the assembler's report, which tests read.
os.environ["CUDA_CACHE_DISABLE"] = "1"
jax.config.update("jax_num_cpu_devices", 8)
# JAX's caches keep most of what tracing makes, so frequent collections find little to free.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and attached_device() is None:
        pytest.skip("needs an NVIDIA GPU")
    plugins = (importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    if item.get_closest_marker("xla_gpu") and not any(plugins):
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture
def emulator():
    """The CPU is the default device, and runs the kernels in the emulator."""
    with emulating():
        yield


@pytest.fixture
def kernels(request):
    """Our kernels run on the default device: the GPU if there is one, and else the emulator."""
    if attached_device() is None:
        request.getfixturevalue("emulator")


@pytest.fixture
def chains(kernels):
    """The chain kernel runs on the default device."""
    if (device := attached_device()) and not device.has_wgmma:
        pytest.skip("needs a GPU with wgmma")
