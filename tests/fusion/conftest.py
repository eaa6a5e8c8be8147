import jax
import pytest

from jax_cutlass._fusion.pricing.gain import Appraiser


@pytest.fixture(autouse=True)
def on_the_cpu_for_an_h100(request, monkeypatch):
    """Unless a test asks for `kernels`, it gets the same rewrite and arithmetic on any machine."""
    if "kernels" in request.fixturenames:
        yield
        return
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def always(monkeypatch):
    """Takes the largest epilogue, whatever it costs."""
    monkeypatch.setattr(Appraiser, "saved_seconds", lambda _, e, __: 1 + len(e.reductions))
    monkeypatch.setattr(Appraiser, "lost_seconds", lambda *_: 0)
