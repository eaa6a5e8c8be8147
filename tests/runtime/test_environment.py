"""The environment variables as people type them, and GPUs that get no kernels."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm, explain, ragged_dot
from jax_cutlass._runtime.devices import ARCH_VARIABLE, target_device
from jax_cutlass._runtime.storage import CACHE_VARIABLE, cache_folder


@pytest.mark.parametrize(
    ("capability", "spellings"),
    [
        (90, ["sm_90", "SM_90", "sm_90a", "sm90", "9.0", "90", "9.0a", "compute_90", " 9.0+PTX "]),
        (87, ["sm_87", "8.7"]),
        (103, ["sm_103", "sm_103f", "10.3"]),
        (121, ["sm_121", "121"]),
    ],
)
def test_architectures(capability, spellings, monkeypatch):
    for spelling in spellings:
        monkeypatch.setenv(ARCH_VARIABLE, spelling)
        assert target_device().capability == capability


@pytest.mark.parametrize("spelling", ["hopper", "sm_9", "sm_91", "8.0;9.0"])
def test_an_unknown_architecture_lists_the_known_ones(spelling, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, spelling)
    with pytest.raises(ValueError, match=f"{ARCH_VARIABLE} is '{spelling}'. Use one of .*sm_90"):
        target_device()


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, "~/kernels")
    assert cache_folder() == Path.home() / "kernels"


def test_an_older_gpu_runs_xlas_operations(monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, "sm_75")

    def function(x):
        y = cutlass_gemm(x, x, activation="relu", config=GemmConfig(tile_m=64))
        return ragged_dot(y, x[None], jnp.array([64]))

    x = jax.ShapeDtypeStruct((64, 64), jnp.float16)
    text = jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text
    assert "jax_cutlass_launch" not in text
    assert [gemm.reason for gemm in explain(function, x)] == ["our kernels need sm_80 or later"] * 2
