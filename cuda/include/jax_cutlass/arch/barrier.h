// Shared-memory barriers (mbarrier) that count both arrivals and bytes. They take 8 bytes each.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

JC_DEVICE void barrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

// Publishes this thread's barrier initialisations to the cluster.
JC_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

JC_DEVICE void barrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier with this address in the cluster's block `rank`.
JC_DEVICE void barrier_arrive_at(SharedAddress barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Arrives, and keeps the phase open until TMA has delivered `bytes`.
JC_DEVICE void barrier_arrive_expecting(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once all of this thread's earlier cp.async have landed.
JC_DEVICE void barrier_arrive_when_copied(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Stores a word in another block of the cluster, and arrives at that block's barrier. The phase
// stays open until the word has landed, so neither side needs a fence.
JC_DEVICE void barrier_send(SharedAddress barrier, int rank, SharedAddress address, uint32 word) {
  asm volatile(
      "{ .reg .b32 remote, place;"
      "  mapa.shared::cluster.u32 remote, %0, %1; mapa.shared::cluster.u32 place, %2, %1;"
      "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [remote], 4;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %3, [remote]; }" ::
          "r"(barrier),
      "r"(rank), "r"(address), "r"(word)
      : "memory");
}

// Stores a vector in another block of the cluster. That block's barrier must expect its bytes.
JC_DEVICE void barrier_deliver(SharedAddress barrier, int rank, SharedAddress address,
                               Words<16> data) {
  asm volatile(
      "{ .reg .b32 remote, place;"
      "  mapa.shared::cluster.u32 remote, %0, %1; mapa.shared::cluster.u32 place, %2, %1;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32"
      "    [place], {%3, %4, %5, %6}, [remote]; }" ::"r"(barrier),
      "r"(rank), "r"(address), "r"(data.word[0]), "r"(data.word[1]), "r"(data.word[2]),
      "r"(data.word[3])
      : "memory");
}

// Waits for the end of the phase with this parity. On a fresh barrier, parity 1 has ended.
JC_DEVICE void barrier_wait(SharedAddress barrier, uint32 parity) {
  asm volatile(
      "{ .reg .pred done;"
      "  retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Whether that wait would return at once. If so, it orders memory as the wait does.
JC_DEVICE bool barrier_test(SharedAddress barrier, uint32 parity) {
  uint32 ended;
  asm volatile(
      "{ .reg .pred done;"
      "  mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
      "  selp.u32 %0, 1, 0, done; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return ended;
}

}  // namespace jax_cutlass::arch
