"""The example of quantised weights, on a small random GPT-2."""

import importlib

import jax
import numpy as np
import pytest

from tests.processes import ROOT

pytest.importorskip("flax")


def test_it_decodes_as_the_flax_model_predicts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    script, flax_model = map(importlib.import_module, ["quantized_gpt2", "gpt2_model"])
    config = script.Config(vocabulary=56, context=8, width=32, heads=2, layers=1)
    parameters = script.random_parameters(config, jax.random.key(0))
    model = script.converted(parameters, script.FORMATS["int8 columns"])
    first = np.arange(4, dtype=np.int32)
    tokens = np.column_stack([first, script.decode(config, model, first, 7)])

    logits = jax.jit(flax_model.GPT2(config).apply)(parameters, tokens[:, :-1])
    chosen = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), tokens[:, 1:, None], -1)
    np.testing.assert_allclose(chosen[..., 0], jax.nn.log_softmax(logits).max(-1), atol=0.1)
    assert script.perplexity(config, model, tokens) == pytest.approx(np.exp(-chosen.mean()), 0.02)
