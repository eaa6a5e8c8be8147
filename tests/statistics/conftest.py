import math

import pytest

from jax_cutlass import _cross_entropy


@pytest.fixture(params=["recomputed", "stored"])
def method(request, cost_model):
    """How the backward pass gets a softmax, which otherwise depends on the product's size."""
    least = 0 if request.param == "stored" else math.inf
    cost_model.assume("softmax", least_work_to_store=least)
    yield request.param
    _cross_entropy._loss.clear_cache()


@pytest.fixture
def small_chunks(cost_model):
    cost_model.assume("softmax", chunk_tokens=8, chunk_logits=0)
    yield
    _cross_entropy._loss.clear_cache()
