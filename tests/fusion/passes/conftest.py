import pytest

from tests.statistics.conftest import method  # noqa: F401


@pytest.fixture
def way(method, cost_model):  # noqa: F811
    """The `method`, with prices under which `fuse` chooses it too."""
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)
    return method
