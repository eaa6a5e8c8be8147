"""The example that generates text, on small random weights."""

import functools
import importlib

import jax
import numpy as np
import pytest

from jax_cutlass import dequantize, explain
from tests.processes import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("generate")


def test_each_token_is_the_likeliest_under_the_model_without_a_cache(script, capsys):
    config = script.Config(vocabulary=56, layers=2, width=32, hidden=64, heads=4, key_value_heads=2)
    parameters = jax.jit(functools.partial(script.random_parameters, config))(jax.random.key(0))
    prompt = [3, 14, 15, 9, 26]
    texts = script.compare(config, parameters, prompt, 14)
    assert all(float(line.split()[-1]) > 0 for line in capsys.readouterr().out.splitlines()[-2:])

    rounded = jax.tree.map(lambda array: array.astype(config.dtype), parameters)
    formats = {"bfloat16": rounded, "4 bits": dequantize(script.in_four_bits(config, rounded))}
    predict = jax.jit(functools.partial(importlib.import_module("llama_model").logits, config))
    for name, tokens in texts.items():
        scores = np.asarray(predict(formats[name], np.array([prompt + tokens])))[0, 4:-1]
        # Two tokens may be within bfloat16's rounding of each other.
        assert (scores.max(-1) - scores[np.arange(14), tokens] < 0.05).all()


def test_the_full_model_reads_its_layers_in_four_bits(script):
    config = script.Config()

    def arguments():
        parameters = script.random_parameters(config, jax.random.key(0))
        parameters = jax.tree.map(lambda array: array.astype(config.dtype), parameters)
        return script.in_four_bits(config, parameters), script.empty_cache(config, 1, 64)

    fused = script.fused_step(config)
    records = explain(fused, *jax.eval_shape(arguments), np.zeros((1, 1), np.int32), 0)
    assert sum(gemm.operand_dtypes.count("uint4") for gemm in records) == len(config.matrices)
