"""The GPT-2 example, on small random weights, and the kernels of its full-size step."""

import dataclasses
import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.gpt2_model import Config, loss, random_parameters
from jax_cutlass import explain, fuse
from tests.fusion.checks import error

SMALL = Config(vocabulary=51, context=16, width=32, heads=2, layers=1)
TOKENS = np.random.default_rng(0).integers(0, SMALL.vocabulary, (4, 17))


@pytest.fixture(scope="module")
def parameters():
    shapes = jax.eval_shape(functools.partial(random_parameters, SMALL), jax.random.key(0))
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: generator.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes
    )


def test_gradients_are_as_close_to_float32_as_xlas(parameters):
    def gradient(config, wrap):
        step = jax.jit(wrap(jax.grad(functools.partial(loss, config))))
        return step(parameters, TOKENS[:, :-1], TOKENS[:, 1:])

    exact = gradient(dataclasses.replace(SMALL, dtype=jnp.float32), lambda f: f)
    assert error(gradient(SMALL, fuse), exact) <= error(gradient(SMALL, lambda f: f), exact) < 0.05


def test_the_script_compares_explains_and_times(parameters, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    script = importlib.import_module("gpt2")
    predictions = script.compare_predictions(SMALL, parameters, TOKENS[:, :-1])
    assert np.mean(predictions["fuse"] == predictions["float32"]) > 0.9
    script.time_training(SMALL, parameters, (2, 16), repeats=1)
    printed = capsys.readouterr().out
    assert "tanh" in printed
    assert "speed-up" in printed


def test_at_full_size_each_gelu_and_the_odd_vocabulary_are_ours():
    config = Config(layers=2)
    shapes = jax.eval_shape(functools.partial(random_parameters, config), jax.random.key(0))
    tokens = jax.ShapeDtypeStruct((16, 1024), jnp.int32)
    report = explain(
        fuse(jax.value_and_grad(functools.partial(loss, config))), shapes, tokens, tokens
    )
    gelus = [gemm.result_dtypes for gemm in report if "tanh" in gemm.operations]
    assert gelus == [("bfloat16", "bfloat16")] * 2 + [("bfloat16", "float32")] * 2
    odd = [gemm.kernel for gemm in report if config.vocabulary in (gemm.m, gemm.n, gemm.k)]
    assert odd == ["hopper"] * 3
