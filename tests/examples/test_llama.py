"""The Llama example, on small random weights."""

import functools
import importlib

import jax
import numpy as np
import pytest

from tests.processes import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("llama")


def test_fuse_keeps_its_predictions_and_its_loss(script, capsys):
    config = script.Config(vocabulary=56, layers=2, width=32, hidden=48, heads=4, key_value_heads=2)
    parameters = jax.jit(functools.partial(script.random_parameters, config))(jax.random.key(0))
    tokens = np.random.default_rng(0).integers(0, config.vocabulary, (4, 16))
    predictions = script.compare_predictions(config, parameters, tokens)
    assert np.mean(predictions["fuse"] == predictions["float32"]) > 0.9

    script.compare_training(config, parameters, (2, 16), steps=2)
    plain, fused = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (plain[0], fused[0]) == ("XLA", "fuse")
    assert float(fused[1]) == pytest.approx(float(plain[1]), rel=0.01)
