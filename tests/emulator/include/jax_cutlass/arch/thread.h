// The twin of arch/thread.h. runtime/thread.cc defines it.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::emulator {

void set_registers(int registers);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

int thread_index();
uint32 block_index();
uint32 block_count();
int lane_index();
int warp_index();
SharedAddress shared_base();

void sync_warp();
void sync_block();
uint32 shuffle_xor(uint32 value, int lane_mask);
uint32 shuffle(uint32 value, int lane);
bool all_lanes(bool holds);
uint32 or_of_lanes(uint32 bits);
void named_barrier_sync(int barrier, int threads);
void named_barrier_arrive(int barrier, int threads);
bool elect_one();
void cluster_arrive();
void cluster_wait();

template <int Registers>
void shrink_registers() {
  emulator::set_registers(Registers);
}

template <int Registers>
void grow_registers() {
  emulator::set_registers(Registers);
}

}  // namespace jax_cutlass::arch
