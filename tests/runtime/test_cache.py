"""The cache of compiled kernels: shared, damaged and unwritable."""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime import cache, nvrtc
from jax_cutlass._runtime.storage import CACHE_VARIABLE
from tests.emulator.compiler import ROOT
from tests.kernels.compilation import needs_nvrtc

pytestmark = needs_nvrtc
SOURCE = Source("store", 'extern "C" __global__ void store(int* place) { *place = 1; }')


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    with mock.patch.object(nvrtc, "compile_source", wraps=nvrtc.compile_source) as counted:
        yield counted


def as_a_new_process(source=SOURCE, architecture="sm_80"):
    cache.cubin_for.cache_clear()
    return cache.cubin_for(source, architecture)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_kernel_is_compiled_once(compilations):
    assert as_a_new_process() == as_a_new_process()
    assert compilations.call_count == 1


def test_whatever_changes_the_kernel_misses(compilations, monkeypatch):
    first = as_a_new_process()
    assert as_a_new_process(replace(SOURCE, text=SOURCE.text.replace("1", "2"))) != first
    assert as_a_new_process(architecture="sm_89") != first
    as_a_new_process(replace(SOURCE, headers=(("printed.h", ""),)))
    monkeypatch.setattr(cache, "headers_digest", lambda: "of another release")
    as_a_new_process()
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    as_a_new_process()
    assert compilations.call_count == 6


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-100], lambda entry: entry[:99] + b"?" + entry[100:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(compilations, tmp_path, damage):
    cubin = as_a_new_process()
    (entry,) = files_in(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert as_a_new_process() == as_a_new_process() == cubin
    assert compilations.call_count == 2


def test_an_unwritable_folder_costs_one_warning(tmp_path, monkeypatch):
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match=CACHE_VARIABLE) as warnings:
        cubins = [as_a_new_process(architecture=name) for name in ("sm_80", "sm_89")]
    assert len(warnings) == 1
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


_RACE = f"""
import multiprocessing
from jax_cutlass._runtime.cache import Source, cubin_for

forking = multiprocessing.get_context("fork")
start = forking.Barrier(8)
with forking.Pool(8, start.wait) as pool:
    cubins = pool.starmap(cubin_for, [({SOURCE!r}, "sm_80")] * 8)
assert len(set(cubins)) == 1
"""


def test_eight_processes_share_an_empty_cache(compilations, tmp_path):
    subprocess.run([sys.executable, "-c", _RACE], cwd=ROOT, check=True, timeout=300)
    assert len(files_in(tmp_path)) == 1
    assert as_a_new_process().startswith(b"\x7fELF")
    assert compilations.call_count == 0


def test_a_failed_compilation_shows_its_log_and_is_not_kept(compilations, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile store.*nonsense"):
        as_a_new_process(replace(SOURCE, text="nonsense here;"))
    assert not files_in(tmp_path)
