// The twin of arch/barrier.h. runtime/barrier.cc defines it.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

void barrier_init(SharedAddress barrier, int arrivals);
void fence_barrier_init();
void barrier_arrive(SharedAddress barrier);
void barrier_arrive_at(SharedAddress barrier, int rank);
void barrier_arrive_expecting(SharedAddress barrier, int bytes);
void barrier_arrive_when_copied(SharedAddress barrier);
void barrier_send(SharedAddress barrier, int rank, SharedAddress address, uint32 word);
void barrier_deliver(SharedAddress barrier, int rank, SharedAddress address, Words<16> data);
void barrier_wait(SharedAddress barrier, uint32 parity);
bool barrier_test(SharedAddress barrier, uint32 parity);

}  // namespace jax_cutlass::arch
