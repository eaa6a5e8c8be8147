import jax
import pytest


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
def always(cost_model):
    """Takes the largest epilogue, whatever it costs."""
    cost_model.price(saved=lambda epilogue: 1 + len(epilogue.reductions), lost=lambda _: 0)
