import pytest


@pytest.fixture
def chaining(cost_model):
    """Small chains then pay, as the products that they replace seem slow."""
    cost_model.assume("xla", operations=1.0)
