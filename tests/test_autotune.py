import itertools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, _autotune, autotune, cutlass_gemm, explain
from jax_cutlass._kernels.device import H100
from jax_cutlass._primitive.trial import Trial, agree
from jax_cutlass._runtime.devices import attached_device

X, W, BIAS = (np.ones(shape, jnp.bfloat16) for shape in [(72, 64), (64, 48), (48,)])


def layer(x, w, bias):
    return cutlass_gemm(x, w, bias=bias, activation="relu")


def chosen():
    (gemm,) = explain(layer, X, W, BIAS)
    return gemm.config


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def third_is_fastest(kernels, monkeypatch):
    """The candidates really run, but the clock is ours."""

    def seconds(trial, programs):
        return [{0: 3.0, 1: 2.0, 2: 1.0}.get(place, 4.0) for place in range(len(programs))]

    if attached_device() is None:
        monkeypatch.setattr(_autotune, "attached_device", lambda: H100)
        monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    monkeypatch.setattr(Trial, "seconds", seconds)


def test_the_winner_is_stored_and_used(third_is_fastest, folder, capsys):
    before = chosen()
    (tuned,) = autotune(lambda *a: (layer(*a), layer(*a)), X, W, BIAS)
    assert (tuned.shape, tuned.seconds, tuned.default_seconds) == ((72, 48, 64), 1.0, 3.0)
    assert chosen() == tuned.config != before
    assert "Tuning" in capsys.readouterr().err
    (path,) = folder.iterdir()
    assert json.loads(path.read_text())["version"] == 1
    program = jax.jit(layer).lower(X, W, BIAS).as_text()
    assert f"{tuned.config.kernel}_{tuned.config.tile_m}x{tuned.config.tile_n}" in program
    np.testing.assert_array_equal(layer(X, W, BIAS).astype(np.float32), 65)


def test_a_wrong_candidate_cannot_win(third_is_fastest, monkeypatch):
    """Only the first two candidates are right."""
    errors, results = itertools.chain([0, 0], itertools.repeat(1)), Trial.results
    monkeypatch.setattr(Trial, "results", lambda *a: [results(*a)[0] + next(errors)])
    with pytest.warns(UserWarning, match="whose result differs"):
        (tuned,) = autotune(layer, X, W, BIAS)
    assert tuned.seconds == 2.0


@pytest.mark.gpu
def test_tuning_a_gradient_keeps_its_value():
    step = jax.grad(lambda *a: layer(*a).astype(jnp.float32).sum(), (0, 1))
    tuned = autotune(step, X, W, BIAS)
    assert len(tuned) == 3
    assert all(0 < each.seconds <= each.default_seconds for each in tuned)
    for gradient, expected in zip(step(X, W, BIAS), (48, 72), strict=True):
        np.testing.assert_array_equal(gradient.astype(np.float32), expected)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(_autotune, "attached_device", lambda: None)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        autotune(layer, X, W, BIAS)


@pytest.fixture
def stored(folder, monkeypatch):
    """A file as version 1 of the format wrote it."""
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    shutil.copytree(Path(__file__).parent / "stored" / "tuning", folder)
    (path,) = folder.iterdir()
    return path


def test_version_1_still_opens(stored, monkeypatch):
    assert chosen() == GemmConfig(
        kernel="simt", split_k=1, tile_m=64, tile_n=32, stages=2, cluster=(1, 1)
    )
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_80")
    assert chosen().kernel == "warp"


def test_version_1_holds_swapped_operands_and_a_split_last_wave(folder, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    shutil.copytree(Path(__file__).parent / "stored" / "tuning_swapped", folder)
    a, b = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1280, 8192), (8192, 4352)])
    (gemm,) = explain(cutlass_gemm, a, b)
    assert gemm.config == GemmConfig(
        kernel="hopper",
        split_k=3,
        tile_m=256,
        tile_n=128,
        stages=3,
        cluster=(1, 2),
        schedule="cooperative",
        swap_operands=True,
        split_last_wave=True,
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"version": 1, "winner": {"ker',
        "[]",
        '{"version": 2, "winner": {}}',
        '{"version": 1, "winner": {"kernel": "simt", "stages": 7}}',
    ],
)
def test_an_unusable_file_is_ignored_and_kept(stored, text):
    stored.write_text(text)
    with pytest.warns(UserWarning, match="ignores the tuning result"):
        assert chosen().kernel != "simt"
    assert stored.read_text() == text


def test_agreement_allows_one_rounding_and_no_more():
    expected = jnp.array([1, 100, jnp.nan, jnp.inf], jnp.bfloat16)
    assert agree(expected.at[1].add(0.5), expected)
    assert not agree(expected.at[0].add(0.125), expected)
    assert not agree(expected.at[2].set(0), expected)
    assert not agree(jnp.array([1 << 30]), jnp.array([(1 << 30) + 1]))
