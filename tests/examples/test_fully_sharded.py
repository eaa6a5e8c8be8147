"""The example of training under FSDP, on a tiny model."""

import functools
import importlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jax_cutlass import fuse
from tests.processes import ROOT


@pytest.mark.slow
def test_both_runs_learn_alike_and_keep_the_weights_sharded(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = importlib.import_module("fully_sharded")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    config = script.Config(32, 1, 32, 48, 2, 2)
    batches = np.resize(np.arange(7, dtype=np.int32), (8, 4, 17))
    _, expected = script.train(config, lambda step: step, mesh, batches)
    fused = functools.partial(fuse, take=lambda gemm: True)
    parameters, losses = script.train(config, fused, mesh, batches)
    assert losses[-1] < 0.95 * losses[0]
    assert losses == pytest.approx(expected, rel=0.01)
    assert parameters["words"].addressable_shards[0].data.shape == (32, 8)
