#include <jax_cutlass/arch/thread.h>

#include "machine.h"

namespace jax_cutlass::emulator {
namespace {

void arrive(CountingBarrier& barrier, int expected) {
  if (barrier.arrived > 0 && barrier.expected != expected) {
    fault("it counts %d threads at a barrier where others count %d", expected, barrier.expected);
  }
  barrier.expected = expected;
  barrier.arrived += kWarpSize;
  if (barrier.arrived == expected) {
    barrier.arrived = 0;
    barrier.end();
  }
}

// Returns the parity of the phase that the warp arrives in.
uint32 arrive_at_named(int number, int threads) {
  if (number < 0 || number >= 16 || threads % kWarpSize != 0) {
    fault("there is no barrier %d of %d threads", number, threads);
  }
  CountingBarrier& barrier = self->block->named_barriers[number];
  uint32 parity;
  if (converge("bar", &parity)) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const_cast<uint32&>(operands_of<uint32>(lane)) = barrier.ended % 2;
    }
    barrier.release();
    arrive(barrier, threads);
  }
  return parity;
}

}  // namespace

void set_registers(int registers) {
  if (!converge("setmaxnreg")) return;
  self->warp->registers = registers;
  int total = 0;
  for (const Thread& thread : cluster->threads) {
    if (thread.block == self->block) total += thread.warp->registers;
  }
  if (registers % 8 != 0 || registers < 24 || registers > 256 || total > 65536) {
    fault("setmaxnreg cannot give %d registers, which makes %d in the block", registers, total);
  }
}

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

using namespace emulator;

int thread_index() { return self->index; }
uint32 block_index() { return self->block->index; }
uint32 block_count() { return cluster->launch.blocks; }
int lane_index() { return self->lane(); }
SharedAddress shared_base() { return SharedMemory::kBase; }

int warp_index() {
  converge("shfl.idx");
  return self->index / kWarpSize;
}

void sync_warp() {
  if (converge("__syncwarp")) ++self->clock();
}

void sync_block() { named_barrier_sync(0, cluster->launch.threads); }

uint32 shuffle_xor(uint32 value, int lane_mask) { return shuffle(value, self->lane() ^ lane_mask); }

uint32 shuffle(uint32 value, int source) {
  struct Shuffle {
    uint32 value;
    int source;
    mutable uint32 result;
  };
  const Shuffle own{value, source % kWarpSize, 0};
  if (converge("shfl", &own)) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto& shuffle = operands_of<Shuffle>(lane);
      shuffle.result = operands_of<Shuffle>(shuffle.source).value;
    }
  }
  return own.result;
}

bool all_lanes(bool holds) {
  struct Vote {
    mutable bool holds;
  };
  const Vote own{holds};
  if (converge("vote.all", &own)) {
    bool all = true;
    for (int lane = 0; lane < kWarpSize; ++lane) all &= operands_of<Vote>(lane).holds;
    for (int lane = 0; lane < kWarpSize; ++lane) operands_of<Vote>(lane).holds = all;
  }
  return own.holds;
}

uint32 or_of_lanes(uint32 bits) {
  struct Reduction {
    mutable uint32 bits;
  };
  const Reduction own{bits};
  if (converge("redux.or", &own)) {
    for (int lane = 0; lane < kWarpSize; ++lane) bits |= operands_of<Reduction>(lane).bits;
    for (int lane = 0; lane < kWarpSize; ++lane) operands_of<Reduction>(lane).bits = bits;
  }
  return own.bits;
}

void named_barrier_sync(int barrier, int threads) {
  const uint32 parity = arrive_at_named(barrier, threads);
  self->block->named_barriers[barrier].wait(parity, "bar.sync", barrier);
}

void named_barrier_arrive(int barrier, int threads) { arrive_at_named(barrier, threads); }

bool elect_one() {
  converge("elect.sync");
  return self->lane() == 0;
}

// It is relaxed, so it orders no accesses.
void cluster_arrive() {
  ++self->cluster_arrivals;
  if (converge("barrier.cluster.arrive")) arrive(cluster->barrier, cluster->threads.size());
}

void cluster_wait() {
  cluster->barrier.wait(self->cluster_waits++ % 2, "barrier.cluster.wait", -1);
}

}  // namespace jax_cutlass::arch
