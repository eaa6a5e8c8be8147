// The tensor memory accelerator. Loads fill what lies outside the tensor with zeros, and stores
// drop it.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

JC_DEVICE void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Brings a box into L2.
JC_DEVICE void tma_prefetch(const TensorMap& map, TmaCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.inner), "r"(at.outer), "r"(at.plane));
}

JC_DEVICE void tma_load(SharedAddress destination, const TensorMap& map, TmaCoord at,
                        SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.plane), "r"(barrier)
      : "memory");
}

// Loads into, and signals, the same addresses in every block of the mask.
JC_DEVICE void tma_load_multicast(SharedAddress destination, const TensorMap& map, TmaCoord at,
                                  SharedAddress barrier, uint16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.inner), "r"(at.outer), "r"(at.plane), "r"(barrier), "h"(blocks)
      : "memory");
}

JC_DEVICE void tma_store(const TensorMap& map, TmaCoord at, SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.inner), "r"(at.outer), "r"(at.plane), "r"(source)
      : "memory");
}

// As tma_store, but L2 gives up these lines before any others.
JC_DEVICE void tma_store_passing(const TensorMap& map, TmaCoord at, SharedAddress source) {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(at.inner), "r"(at.outer), "r"(at.plane), "r"(source), "l"(policy)
      : "memory");
}

JC_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;"); }

// Waits until at most `Pending` of this thread's committed groups still read shared memory.
template <int Pending>
JC_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Orders this thread's reads and writes of shared memory before those of TMA and wgmma.
JC_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stands where fence_async_proxy() would, if the thread has only read what TMA will overwrite, and
// has seen each of those reads end. The emulator cannot tell that by itself.
JC_DEVICE void shared_reads_have_ended() {}

}  // namespace jax_cutlass::arch
