"""Over Auto axes, kernels are chosen after the key of JAX's persistent cache is made."""

import re
import shutil

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import GemmConfig, cutlass_gemm, fuse
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._primitive.lowering import custom_call
from jax_cutlass._runtime import installation, target, tuning
from tests.emulator import compiler
from tests.primitive.meshes import EVERY, make_mesh

pytestmark = pytest.mark.usefixtures("emulator")

WINNER = GemmConfig(kernel="warp", tile_m=16, tile_n=64, split_k=1)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_CACHE_DIR", str(tmp_path))


def lower(function=cutlass_gemm):
    rows = NamedSharding(make_mesh(AxisType.Auto), jax.P(EVERY))
    x = jax.ShapeDtypeStruct((1024, 128), jnp.bfloat16, sharding=rows)
    w = jax.ShapeDtypeStruct((128, 64), jnp.bfloat16)
    return jax.jit(lambda x, w: function(x, w)).lower(x, w)


def digests(lowered):
    found = set(re.findall(r'jax_cutlass = "(\w+)"', lowered.as_text()))
    assert found
    return found


def test_tuning_makes_a_new_key_and_each_key_keeps_its_kernel(monkeypatch):
    before, chosen = lower(), []

    def select(*arguments):
        chosen.append(arguments)
        return tuning.select(*arguments)

    monkeypatch.setattr(custom_call, "select", select)
    assert digests(lower()) == digests(before)
    lower().compile()
    problem, config, device, _ = chosen[0]
    tuning.remember(problem, config, device, choose(problem, WINNER, device))
    after = lower()
    assert digests(after).isdisjoint(digests(before))
    assert "warp_16x64" in after.compile().as_text()
    assert "warp_16x64" not in before.compile().as_text()


@pytest.mark.parametrize(
    "function", [cutlass_gemm, fuse(jnp.matmul, float8=lambda _: True)], ids=["product", "float8"]
)
@pytest.mark.parametrize(
    ("module", "name"), [(target, "sources_digest"), (compiler, "compiler_version")]
)
def test_other_sources_or_another_compiler_make_a_new_key(function, module, name, monkeypatch):
    before = digests(lower(function))
    monkeypatch.setattr(module, name, lambda: "another")
    assert digests(lower(function)).isdisjoint(before)


@pytest.mark.parametrize("name", ["_kernels/heuristic.py", "_kernels/profiles/h100.json"])
def test_any_edit_makes_other_sources(name, tmp_path, monkeypatch):
    copy = tmp_path / "elsewhere"
    shutil.copytree(installation._PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    digest = installation.sources_digest.__wrapped__
    before = digest()
    monkeypatch.setattr(installation, "_PACKAGE", copy)
    assert digest() == before
    with (copy / name).open("a") as file:
        file.write("\n")
    assert digest() != before
