"""The emulator reports each kind of faulty kernel, and passes its corrected twin."""

import jax
import numpy as np
import pytest

from jax_cutlass._kernels.parameter import Pointer, TensorMap
from jax_cutlass._kernels.source import Source
from tests.kernels.harness import launch

pytestmark = pytest.mark.usefixtures("emulator")

SOURCE = """
#include <jax_cutlass/arch/barrier.h>
#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/arch/wgmma.h>
using namespace jax_cutlass;
using namespace arch;

struct Arguments { TensorMap from, to; GlobalAddress input, output; int64 wrong, padding[5]; };

JC_KERNEL(faulty, Arguments, 64, 1) {
  const auto& [from, to, input, output, wrong, padding] = arguments;
  const int thread = thread_index();
  const SharedAddress tile = shared_base(), barrier = tile + 2048;
  const Words<4> word{};
  if (thread == 0) barrier_init(barrier, 1);
  sync_block();
  BODY
}
"""
LOAD = "barrier_arrive_expecting(barrier, 1024); tma_load(tile, from, {}, barrier);"
STORE = "tma_store(to, {}, tile); tma_store_commit();"
MULTIPLY = "Wgmma<Float16, Float16, 8, 0, 0>::multiply(d, tile / 16, tile / 16, 0); wgmma_commit();"

# Each body is at fault only if `wrong` is 1.
FAULTS = [
    ("load_global<4>(input + 1020 + 4 * wrong, true);", "out of bounds, at byte 1024 of buffer 0"),
    ("load_global<8>(input + 4 * wrong, true);", "ld.global of 8 bytes is misaligned"),
    ("store_global(wrong ? input : output, word, true);", "writes to input 0"),
    ("load_shared<4>(tile + 4092 + 4 * wrong);", "shared address 5120 is out of bounds"),
    ("load_matrix<4, false>(tile + 8 * wrong);", "ldmatrix .* is misaligned"),
    (
        "store_shared(tile + 4 * thread, word); if (!wrong) sync_warp();"
        "load_shared<4>(tile + 4 * (thread ^ 1));",
        "races with a",
    ),
    (
        "load_shared<4>(tile + 4 * (thread ^ 32)); wrong ? sync_warp() : sync_block();"
        "store_shared(tile + 4 * thread, word);",
        "races with a",
    ),
    (
        "copy_async<4>(tile + 4 * thread, input, true); copy_async_commit();"
        "wrong ? copy_async_wait<1>() : copy_async_wait<0>(); load_shared<4>(tile + 4 * thread);",
        "races with a copy in flight",
    ),
    (
        f"if (thread == 0) {{ {LOAD} barrier_wait(barrier, wrong); load_shared<4>(tile); }}",
        "races with a copy in flight",
    ),
    (
        f"if (thread == 0) {{ {LOAD} if (!barrier_test(barrier, wrong)) barrier_wait(barrier, 0);"
        "load_shared<4>(tile); }",
        "races with a copy in flight",
    ),
    (
        f"if (thread == 0) {{ {LOAD} if (!wrong) barrier_wait(barrier, 0); }}",
        "exits before the loads",
    ),
    (
        "if (thread == 0) { store_shared(tile, word); if (!wrong) fence_async_proxy();"
        f"{STORE} tma_store_wait<0>(); }}",
        "no fence.proxy.async",
    ),
    (
        "if (thread == 0) { load_shared<4>(tile); if (!wrong) fence_async_proxy();"
        f"{LOAD} barrier_wait(barrier, 0); }}",
        "no fence.proxy.async since reading",
    ),
    (
        f"if (thread == 0) {{ {STORE} if (!wrong) tma_store_wait<0>();store_shared(tile, word); }}",
        "TMA store that still reads it",
    ),
    (
        f"float d[4]; wgmma_fence(); {MULTIPLY} if (!wrong) wgmma_wait<0>(); sync_block();"
        "if (thread == 0) store_shared(tile, word); wgmma_wait<0>();",
        "races with a wgmma",
    ),
    (f"float d[4]; if (!wrong) wgmma_fence(); {MULTIPLY} wgmma_wait<0>();", "needs a wgmma.fence"),
    (
        "if (thread == 0) barrier_init(barrier + 8, 1); if (!wrong) sync_warp();"
        "if (thread == 1) barrier_wait(barrier + 8, 1);",
        "races with the initialisation|is not initialised",
    ),
    ("barrier_wait(barrier + 8 * wrong, 1);", "mbarrier 3080 of block 0 is not initialised"),
    (
        "if (thread == 0 && !wrong) barrier_arrive(barrier); barrier_wait(barrier, 0);",
        "deadlock\n  block 0, from thread 0: a wait for mbarrier 3072",
    ),
    ("if (thread < 32 || !wrong) sync_block();", r"(?s)deadlock.*bar.sync 0.*thread 32: exited"),
    ("if (thread % 2 && wrong) sync_warp(); else shuffle_xor(0, 1);", "other lanes of its warp"),
]


def run_body(body, wrong):
    maps = [TensorMap(buffer, 2, False, (64, 8, 1), (128, 1024), (64, 8)) for buffer in (0, 1)]
    return launch(
        Source("faulty", SOURCE.replace("BODY", body)),
        [np.zeros(512, np.float16)],
        [jax.ShapeDtypeStruct((512,), np.float16)],
        [*maps, Pointer(0), Pointer(1), wrong, *[0] * 5],
        threads=64,
        shared_bytes=4096,
    )


@pytest.mark.parametrize(("body", "message"), FAULTS, ids=range(len(FAULTS)))
def test_fault_is_reported(body, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run_body(body, wrong=1)
    run_body(body, wrong=0)


@pytest.mark.parametrize("body", ["", f"if (thread == 0) {{ {STORE} tma_store_wait<0>(); }}"])
def test_results_and_shared_memory_start_as_nan(body):
    (result,) = run_body(body, wrong=0)
    assert np.isnan(result).all()
