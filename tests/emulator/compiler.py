"""Compiles the emulator and its kernels with the host's compiler, and keeps them on disk."""

import fcntl
import functools
import os
import re
import runpy
import subprocess
from hashlib import sha256
from pathlib import Path

import jax

from jax_cutlass._runtime.headers import INCLUDE_FOLDER

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".emulator_cache"

_COMPILER = os.environ.get("CXX", "g++")
# The twin comes first, and so hides the real arch/.
_FOLDERS = (HERE / "include", INCLUDE_FOLDER, HERE, ROOT / "cuda")
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-pipe", "-fcf-protection=none", "-ffp-contract=off")
_KERNEL_FLAGS = (
    *("-O0", "-w", "-nostdinc", "-nostdlib", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables", "-fno-weak", "-s"),
)
_HOST_FLAGS = ("-Wl,-Bsymbolic", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE")
_INCLUDE = re.compile(r'^#include(?:_next)? [<"](.+)[>"]', re.MULTILINE)


@functools.cache
def compiler_version():
    return subprocess.check_output([_COMPILER, "--version"], text=True)


def _included(text):
    """The texts of our own files that a source includes, however indirectly."""
    found, waiting = {}, [(HERE, text)]
    while waiting:
        home, source = waiting.pop()
        for name in _INCLUDE.findall(source):
            for path in (folder / name for folder in (home, *_FOLDERS)):
                if path not in found and path.is_file():
                    found[path] = path.read_text()
                    waiting.append((path.parent, found[path]))
    return list(found.values())


def _library(name, text, flags):
    """Builds a shared library, unless this or another process already has."""
    flags = [*_FLAGS, *flags]
    digest = sha256(repr((text, _included(text), flags, compiler_version())).encode()).hexdigest()
    path = CACHE / f"{name}-{digest[:24]}.so"
    if path.exists():
        return path
    CACHE.mkdir(exist_ok=True)
    source, draft = path.with_suffix(".cc"), path.with_suffix(".draft")
    with source.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            source.write_text(text)
            command = [_COMPILER, *flags, *(f"-I{folder}" for folder in _FOLDERS), source]
            done = subprocess.run([*command, "-o", draft], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{_COMPILER} could not compile {source}:\n{done.stderr[:6000]}")
            draft.replace(path)
    return path


def kernel_library(text, capability):
    flags = [*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={10 * capability}"]
    return _library("kernel", f"#include <device_library.h>\n{text}", flags)


def host_library(name, files, *flags):
    """Compiles files as one unit, against XLA's headers and cuda.h."""
    folder_holding = runpy.run_path(str(ROOT / "build/include_folders.py"))["folder_holding"]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    folders = ["nvidia/cu13/include", "nvidia/cuda_runtime/include", toolkit]
    cuda = folder_holding("cuda.h", folders, "nvidia-cuda-runtime")
    text = f"// For JAX {jax.__version__}.\n" + "".join(f'#include "{file}"\n' for file in files)
    headers = [f"-isystem{jax.ffi.include_dir()}", f"-isystem{cuda}"]
    return _library(name, text, [*_HOST_FLAGS, *headers, *flags])
