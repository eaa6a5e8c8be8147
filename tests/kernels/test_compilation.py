"""NVRTC compiles every kernel family for every GPU, and default kernels come out well."""

import ctypes
import functools
import re
from unittest import mock

import jax
import pytest

from jax_cutlass import GemmConfig
from jax_cutlass._kernels.device import KNOWN_DEVICES
from jax_cutlass._runtime import nvrtc, target
from jax_cutlass._runtime.devices import ARCH_VARIABLE
from tests.kernels.compilation import ATTENTION, FAMILIES, HOPPER, REALISTIC, needs_nvrtc
from tests.kernels.example import EXAMPLE
from tests.processes import call_in_fresh_process

pytestmark = needs_nvrtc
ARCHITECTURES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]


def compiled_for(architecture, function, *arguments):
    """What NVRTC makes of each kernel that a function launches."""
    kernels = []

    def compile_source(source, architecture):
        kernels.append(nvrtc.compile_source(source, architecture))
        return kernels[-1].cubin

    with (
        mock.patch.dict("os.environ", {ARCH_VARIABLE: architecture}),
        mock.patch.object(target, "cubin_for", compile_source),
        mock.patch.object(target, "check_extension"),
        jax.enable_x64(any(array.dtype == "float64" for array in arguments)),
    ):
        jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert kernels
    return kernels


@pytest.mark.parametrize(
    ("architecture", "case"),
    [pytest.param(a, FAMILIES[name], id=f"{a}-{name}") for a in ARCHITECTURES for name in FAMILIES]
    + [pytest.param("sm_90", case, id=f"sm_90-hopper-{name}") for name, case in HOPPER.items()],
)
@pytest.mark.sweep
def test_families_compile_without_warnings(architecture, case):
    for kernel in compiled_for(architecture, *case):
        assert kernel.cubin.startswith(b"\x7fELF")
        assert f"for '{KNOWN_DEVICES[architecture].architecture}'" in kernel.log
        assert "warning" not in kernel.log.lower(), kernel.log
        # With fewer registers in the block, its consumers would wait for theirs for ever.
        assert "hopper" not in kernel.log or "Used 168 registers" in kernel.log, kernel.log


def test_the_example_compiles():
    assert EXAMPLE.kernel_name in nvrtc.compile_source(EXAMPLE, "sm_80").log


def assert_none_spills_or_serialises(kernels):
    for kernel in kernels:
        in_local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill)", kernel.log)
        assert set(in_local_memory) == {"0"}, kernel.log
        assert not re.search("Performance Loss|serialized|setmaxnreg", kernel.log), kernel.log


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("sm_90", name) for name in REALISTIC]
    + [("sm_80", "gelu"), ("sm_86", "gated"), ("sm_121", "residual"), ("sm_80", "float64-nt")]
    + [("sm_89", "float8"), ("sm_120", "float8"), ("sm_120", "float32")],
)
@pytest.mark.sweep
def test_default_kernels_neither_spill_nor_serialise(architecture, name):
    assert_none_spills_or_serialises(compiled_for(architecture, *REALISTIC[name]))


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_not_serialised_and_hardly_spills(name):
    """The widest tile of the keys' gradient is the fastest, even with four registers spilled."""
    for kernel in compiled_for("sm_90", *ATTENTION[name]):
        assert int(re.search(r"(\d+) bytes spill stores", kernel.log)[1]) <= 32, kernel.log
        assert not re.search("Performance Loss|serialized|setmaxnreg", kernel.log), kernel.log


@pytest.mark.parametrize(("name", "loop"), [("float8", "warp"), ("float32", "simt")])
@pytest.mark.sweep
def test_kernels_for_sm_100_neither_spill_nor_serialise(name, loop):
    """Products this large go to XLA there, unless a config asks for our kernel."""
    gemm, *arguments = REALISTIC[name]
    on_our_kernel = functools.partial(gemm, config=GemmConfig(kernel=loop))
    assert_none_spills_or_serialises(compiled_for("sm_100", on_our_kernel, *arguments))


def test_nvrtc_that_something_else_loaded_first():
    """As JAX's CUDA plugin does. NVRTC 13.0 then misses its builtins, unless we load them."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    assert call_in_fresh_process(compile_after_loading, load_nvidia_dynamic_lib("nvrtc").abs_path)


def compile_after_loading(library):
    ctypes.CDLL(library)
    return len(nvrtc.compile_source(EXAMPLE, "sm_80").cubin)
