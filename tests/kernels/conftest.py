"""Every test here runs our kernels: on the GPU if there is one, and else in the emulator."""

import pytest

from tests.kernels.harness import recording


@pytest.fixture(autouse=True)
def _on_kernels(kernels):
    pass


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with recording():
        return (yield)
