import pytest

from jax_cutlass._runtime.devices import attached_device


@pytest.fixture
def chains(kernels):
    """The chain kernel runs on the default device."""
    if (device := attached_device()) and not device.has_wgmma:
        pytest.skip("needs a GPU with wgmma")
