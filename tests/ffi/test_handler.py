"""The custom call's handler and launcher, on the emulator's driver."""

import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._kernels import plan
from jax_cutlass._kernels.parameter import Pointer, TensorMap
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.source import Source
from tests import emulator
from tests.ffi.plans import with_checksum
from tests.kernels.harness import Product, assert_matches, recording

pytestmark = pytest.mark.usefixtures("emulator")

ADD = Source(
    "add",
    """
#include <jax_cutlass/arch/memory.h>
using namespace jax_cutlass;

struct Arguments { GlobalAddress input, output; int64 term; };

JC_KERNEL(add, Arguments, 32, 1) {
  auto value = arch::load_global<4>(arguments.input, true);
  value.word[0] += arguments.term;
  arch::store_global(arguments.output, value, true);
}
""",
)
STEP = Launch(ADD, 1, 32, 1, 0, (Pointer(0), Pointer(1), 5))
MAP = TensorMap(0, 4, False, (4, 4, 1), (16, 64), (4, 4))
BUFFERS = [(64, 16), (64, 16)]


def encode(steps=(STEP,), buffers=BUFFERS, compile_source=None):
    return plan.encode(steps, buffers, compile_source or emulator.target().compile)


def call(steps, images):
    function = jax.ffi.ffi_call(emulator.CALL_NAME, jax.ShapeDtypeStruct((16,), np.int32))
    return np.asarray(function(np.full(16, 100, np.int32), plan=steps, images=images))[0]


def refused(message):
    return pytest.raises(jax.errors.JaxRuntimeError, match=f"jax_cutlass: .*{message}")


def test_steps_run_in_order():
    again = replace(STEP, fields=(Pointer(0), Pointer(1), 7))
    assert call(*encode([STEP])) == 105
    assert call(*encode([STEP, again])) == 107


def test_a_pointer_may_start_inside_its_buffer():
    function = jax.ffi.ffi_call(emulator.CALL_NAME, jax.ShapeDtypeStruct((16,), np.int32))
    steps, images = encode([replace(STEP, fields=(Pointer(0, 32), Pointer(1, 16), 5))])
    assert function(np.arange(16, dtype=np.int32), plan=steps, images=images)[4] == 8 + 5


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (Pointer(0, 64), "an offset is out of range"),
        (Pointer(0, -16), "an offset is out of range"),
        (Pointer(0, 4), "an offset is not aligned"),
        (replace(MAP, offset_bytes=16), "a tensor map reaches beyond its buffer"),
    ],
)
def test_a_bad_offset_is_refused(field, message):
    with refused(message):
        call(*encode([replace(STEP, fields=(field, Pointer(1), 5))]))


@pytest.mark.parametrize("version", [0, plan.PLAN_VERSION + 1, -1])
def test_an_unknown_version_says_what_to_do(version):
    steps, images = encode()
    with refused(f"has version {version}, .* Upgrade jax_cutlass"):
        call(struct.pack("<q", version) + steps[8:], images)


def test_a_damaged_plan_is_refused():
    steps, images = encode()
    with refused("checksum does not match"):
        call(steps[:-1] + b"\1", images)
    with refused("ends early"):
        call(steps[:4], images)
    with refused("goes on after its last step"):
        call(with_checksum(steps[16:] + bytes(8)), images)


def test_a_damaged_kernel_is_not_loaded():
    steps, images = encode(compile_source=lambda source: b"never loaded")
    with refused("kernel in this launch plan is damaged"):
        call(steps, images.upper())
    with refused("kernel's size is out of range"):
        call(steps, images[:-1])


@pytest.mark.parametrize(
    ("buffers", "message"),
    [
        ([*BUFFERS, (64, 16)], "is for 3 buffers, but the call has 2"),
        ([(64, 16), (128, 16)], "needs 128 bytes in buffer 1, which has 64"),
        ([(32, 16), (64, 16)], "needs 32 bytes in buffer 0, which has 64"),
        (BUFFERS[:1], "pointer's buffer is out of range"),
    ],
)
def test_buffers_that_do_not_fit(buffers, message):
    with refused(message):
        call(*encode(buffers=buffers))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": 3, "cluster": 2}, "whole clusters"),
        ({"blocks": 2**31}, "grid is out of range"),
        ({"fields": (replace(MAP, sizes=(4, 5, 1)),)}, "reaches beyond its buffer"),
        ({"fields": (0, MAP)}, "tensor map is not aligned"),
        ({"fields": (replace(MAP, stride_bytes=(16, 72)),)}, "encoding a tensor map failed"),
        ({"threads": 64}, "launching a kernel failed: the block is too large"),
        ({"shared_bytes": 300_000}, "raising the shared-memory limit failed"),
    ],
)
def test_launches_that_cannot_run(changes, message):
    with refused(message):
        call(*encode([replace(STEP, **changes)]))
    assert call(*encode()) == 105


def test_a_kernel_that_the_driver_cannot_load():
    with refused("loading a kernel failed"):
        call(*encode(compile_source=lambda source: b"/no/such/kernel.so"))


def test_the_shared_memory_limit_rises_when_a_kernel_needs_more():
    for shared_bytes in (50_000, 100_000, 60_000):
        assert call(*encode([replace(STEP, shared_bytes=shared_bytes)])) == 105


def test_every_device_and_thread_gets_its_product():
    """The emulator's driver, like the real one, keeps a shared-memory limit for each device."""
    product = Product(72, 136, 64)
    config = GemmConfig(kernel="hopper", tile_m=64, tile_n=112, stages=5)
    function = jax.jit(lambda a, b: cutlass_gemm(a, b, config=config))

    def on(device):
        a, b = product.factors()
        return np.asarray(function(*jax.device_put((a * a.dtype.type(device.id), b), device)))

    devices = jax.devices("cpu") * 3
    with recording() as launches, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(on, devices))
    assert launches[0].shared_bytes > 48 << 10
    assert_matches(results, [device.id * product.exact()[0] for device in devices])
