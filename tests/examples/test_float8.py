"""The example of training in float8, on a tiny model."""

import importlib

import pytest

from tests.processes import ROOT


@pytest.mark.slow
def test_both_runs_learn_alike(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = importlib.import_module("float8")
    config, text = script.Config(256, 1, 32, 48, 2, 2), b"float8 trains " * 500
    curves = {name: script.train(config, wrap, text, 2, 20) for name, wrap in script.RUNS.items()}
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0", "20"]
    assert curves["float8"][20] < 0.9 * curves["float8"][1]
    assert curves["float8"][20] == pytest.approx(curves["bfloat16"][20], rel=0.02)
    script.plot(curves, tmp_path / "losses.png")
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
