// The twin of arch/tma.h. runtime/tma.cc defines it.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::emulator {

void tma_store_wait(int pending);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

void tma_prefetch_map(const TensorMap& map);
void tma_prefetch(const TensorMap& map, TmaCoord at);
void tma_load(SharedAddress destination, const TensorMap& map, TmaCoord at, SharedAddress barrier);
void tma_load_multicast(SharedAddress destination, const TensorMap& map, TmaCoord at,
                        SharedAddress barrier, uint16 blocks);
void tma_store(const TensorMap& map, TmaCoord at, SharedAddress source);
inline void tma_store_passing(const TensorMap& map, TmaCoord at, SharedAddress source) {
  tma_store(map, at, source);
}
void tma_store_commit();

template <int Pending>
void tma_store_wait() {
  emulator::tma_store_wait(Pending);
}

void fence_async_proxy();
inline void shared_reads_have_ended() { fence_async_proxy(); }

}  // namespace jax_cutlass::arch
