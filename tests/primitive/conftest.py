import jax
import pytest
from jax.sharding import AxisType

from tests.primitive.meshes import make_mesh


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    return make_mesh(request.param)


@pytest.fixture
def emulated_float32(emulator):
    with jax.default_matmul_precision("highest"):
        yield
