import re

import pytest

from examples import digits


@pytest.mark.slow
def test_the_classifier_learns_and_says_what_ran(capsys):
    digits.train_and_report()
    accuracy, runner = capsys.readouterr().out.splitlines()
    assert float(re.search(r"([\d.]+)%", accuracy)[1]) > 95
    on_gpu = digits.jax.default_backend() == "gpu"
    assert ("ran 5 GEMMs as jax_cutlass kernels" if on_gpu else "XLA's own operations") in runner
