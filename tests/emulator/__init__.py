"""Runs the real kernels on the CPU. docs/contributing.md describes how."""

import contextlib
import ctypes
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax

from jax_cutlass._kernels.device import KNOWN_DEVICES
from jax_cutlass._primitive.lowering.dispatch import register_target
from jax_cutlass._runtime.target import Target
from tests.emulator import compiler

CALL_NAME = "jax_cutlass_emulate"
# The same, but every buffer starts one element after an aligned address.
CALL_NAME_ON_SLICES = "jax_cutlass_emulate_on_slices"
# So few that a persistent kernel takes several tiles of a small problem.
MULTIPROCESSORS = 4

# JAX's caches depend on this, so they never mix emulated programs with XLA's own.
_device = jax.make_user_context(None)


@functools.cache
def load():
    """Registers the custom call, which is all that a cached or exported program needs."""
    runtime = [f"runtime/{file.name}" for file in sorted(compiler.HERE.glob("runtime/*.cc"))]
    with ThreadPoolExecutor() as pool:
        libraries = [
            pool.submit(compiler.host_library, "runtime", runtime, "-O2"),
            pool.submit(compiler.host_library, "custom_call", ["custom_call.cc"]),
        ]
    machine = ctypes.CDLL(libraries[0].result(), mode=ctypes.RTLD_GLOBAL)
    handlers = ctypes.CDLL(libraries[1].result())
    for name in (CALL_NAME, CALL_NAME_ON_SLICES):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handlers[name]), platform="cpu")
    return machine


def target():
    """The target that the CPU now lowers to, or None for XLA's own operations."""
    device = _device.value
    if device is None:
        return None

    def compile_source(source):
        return bytes(compiler.kernel_library(source.text, device.capability))

    return Target(device, compile_source, CALL_NAME, compiler.compiler_version)


def enable(architecture="sm_90"):
    """From now on, in every thread, the primitive lowers on the CPU to emulated kernels."""
    load()
    _device.set_global(replace(KNOWN_DEVICES[architecture], multiprocessors=MULTIPROCESSORS))


@contextlib.contextmanager
def emulating(architecture="sm_90"):
    """Enables the emulator for a while, and makes the CPU the default device."""
    previous = _device.get_global()
    enable(architecture)
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            yield
    finally:
        _device.set_global(previous)


@contextlib.contextmanager
def crowded(held, seed=0):
    """Another kernel holds so many multiprocessors. With a seed, clusters start in any order."""
    load().jax_cutlass_crowd(MULTIPROCESSORS - held, seed)
    try:
        yield
    finally:
        load().jax_cutlass_crowd(MULTIPROCESSORS, 0)


def claimed_units():
    """How many units each cluster got, in the last kernel that claimed them from a counter."""
    claims = map(load().jax_cutlass_claims, itertools.count())
    # A cluster's last claim finds nothing.
    return [count - 1 for count in itertools.takewhile(lambda count: count >= 0, claims)]


register_target("cpu", target)
