import re

from examples import mixture_of_experts


def test_the_layer_learns(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["mixture_of_experts.py", "--steps", "40"])
    mixture_of_experts.main()
    output = capsys.readouterr().out
    assert "7 on jax_cutlass" in output
    assert float(re.search(r"([\d.]+)%", output)[1]) > 88
