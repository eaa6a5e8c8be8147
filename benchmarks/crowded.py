"""Times products while another kernel holds some multiprocessors, as a collective's does."""

import argparse
import ctypes
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
from cuda.bindings import driver

from benchmarks import epilogues, products, timing
from benchmarks.cost_model.launching import checked
from benchmarks.row import Program, Row, key
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime import nvrtc
from jax_cutlass._runtime.devices import attached_device

ROWS = [
    products.product("crowded", 0.97, (8192, 8192, 4096)),
    epilogues.gated(1.0, 16384, 2816, 1024),
    epilogues.gated(1.0, 8192, 6144, 2048),
]
HELD = (0, 8, 16, 32)
# What a kernel may lose beyond the share of the multiprocessors that is held.
_ALLOWANCE = 1.08

_SLEEP_SECONDS = 0.1
_BATCH_SECONDS = 0.015
# No block of a persistent kernel fits beside one of these.
_THREADS = 512
_SHARED_BYTES = 80 << 10
SLEEPER = Source(
    "hold_multiprocessor",
    """
__device__ unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void hold_multiprocessor(unsigned long long nanoseconds) {
  for (const auto end = now() + nanoseconds; now() < end;) __nanosleep(20000);
}
""",
)

HEADER = """\
| Work | Held | Ours, µs | XLA, µs | Ours over alone | XLA over alone | Target |
|---|--:|--:|--:|--:|--:|--:|"""


class Crowd:
    """A kernel that sleeps on a stream of its own."""

    def __init__(self, device: Device) -> None:
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
        cubin = nvrtc.compile_source(SLEEPER, device.architecture).cubin
        module = checked(driver.cuModuleLoadData(cubin))
        self._kernel = checked(driver.cuModuleGetFunction(module, SLEEPER.kernel_name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._kernel, limit, _SHARED_BYTES))
        self._stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def hold(self, multiprocessors: int) -> float:
        """Starts the kernel, and returns a reading of `perf_counter` at which it still runs."""
        checked(driver.cuStreamSynchronize(self._stream))
        end = time.perf_counter() + _SLEEP_SECONDS
        if multiprocessors:
            shape = (multiprocessors, 1, 1, _THREADS, 1, 1, _SHARED_BYTES)
            parameters = ((round(1e9 * _SLEEP_SECONDS),), (ctypes.c_ulonglong,))
            checked(driver.cuLaunchKernel(self._kernel, *shape, self._stream, parameters, 0))
        return end

    def seconds(self, program: Program, arguments: Sequence[Any], held: int) -> float:
        """The median of the batches of calls that end in time. The card stays busy throughout."""
        calls = max(3, round(_BATCH_SECONDS / timing.wall_seconds(program, arguments, 4)))
        end, times = self.hold(held), []
        while time.perf_counter() < end:
            times.append(timing.wall_seconds(program, arguments, calls))
        if len(times) < 2:
            raise RuntimeError("The program waited for the sleeping kernel to end.")
        return statistics.median(times[:-1])


def measure(
    crowd: Crowd, programs: Sequence[Program], arguments: Sequence[Any], rounds: int
) -> dict[int, list[float]]:
    """Each program's seconds, by how many are held. All take turns, to meet the same clocks."""
    for program in programs:
        timing.wall_seconds(program, arguments, 20)
    times = [
        {held: [crowd.seconds(program, arguments, held) for program in programs] for held in HELD}
        for _ in range(rounds)
    ]
    return {
        held: list(map(statistics.median, zip(*(own[held] for own in times), strict=True)))
        for held in HELD
    }


def table_lines(row: Row, times: dict[int, list[float]], multiprocessors: int) -> list[str]:
    """`times` has ours and then XLA's."""
    lines = []
    for held, (ours, xla) in times.items():
        slowdown, target = ours / times[0][0], _ALLOWANCE / (1 - held / multiprocessors)
        cells = [row.name, str(held), f"{1e6 * ours:.1f}", f"{1e6 * xla:.1f}"]
        cells += [f"{slowdown:.3f}", f"{xla / times[0][1]:.3f}"]
        cells.append(f"{target:.3f}{', missed' * (slowdown > target)}" if held else "")
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.crowded", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, but must be at least 1")
    device = attached_device()
    if device is None:
        parser.error(f"it needs a GPU, and JAX's backend is {jax.default_backend()}")

    crowd = Crowd(device)
    print(HEADER)
    for row in ROWS:
        programs = [row.compile(row.ours), row.compile(row.xla)]
        times = measure(crowd, programs, jax.jit(row.arguments)(key()), options.rounds)
        print(*table_lines(row, times, device.multiprocessors), sep="\n", flush=True)


if __name__ == "__main__":
    main()
