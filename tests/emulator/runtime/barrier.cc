#include <jax_cutlass/arch/barrier.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "machine.h"

namespace jax_cutlass::emulator {
namespace {

constexpr int kCountLimit = 1 << 20;

void end_phase_if_complete(MemoryBarrier& barrier) {
  if (std::abs(barrier.pending_bytes) >= kCountLimit) fault("an mbarrier's byte count overflows");
  if (barrier.arrived == barrier.expected && barrier.pending_bytes == 0) {
    barrier.arrived = 0;
    barrier.end();
  }
}

void arrive_expecting(Block& block, SharedAddress address, int bytes) {
  MemoryBarrier& barrier = find_barrier(block, address);
  if (barrier.arrived == barrier.expected) {
    fault("mbarrier %u gets more than its %d arrivals in one phase", address, barrier.expected);
  }
  barrier.release();
  barrier.pending_bytes += bytes;
  ++barrier.arrived;
  end_phase_if_complete(barrier);
}

// Like a TMA load, the data lands only when every thread is stuck.
void store_async(Block& block, SharedAddress barrier, SharedAddress address, auto data) {
  block.shared.begin_async_write("st.async", address, sizeof(data));
  MemoryBarrier& state = find_barrier(block, barrier);
  state.loads.push_back([&block, &state, address, data] {
    std::memcpy(block.shared.end_async_write(address, sizeof(data), false), &data, sizeof(data));
    deliver_bytes(state, sizeof(data));
  });
}

}  // namespace

MemoryBarrier& find_barrier(Block& block, SharedAddress address) {
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) {
    fault("mbarrier %u of block %u is not initialised", address, block.index);
  }
  MemoryBarrier& barrier = found->second;
  const int creating_warp = barrier.creator->warp->index_in_cluster;
  const bool visible =
      &block != self->block
          ? self->cluster_waits >= barrier.published_after
          : barrier.creator == self || barrier.created_at < self->warp->clocks[creating_warp];
  if (!visible)
    fault("it races with the initialisation of mbarrier %u of block %u", address, block.index);
  return barrier;
}

void deliver_bytes(MemoryBarrier& barrier, int bytes) {
  barrier.pending_bytes -= bytes;
  end_phase_if_complete(barrier);
}

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

using namespace emulator;

void barrier_init(SharedAddress barrier, int arrivals) {
  if (arrivals < 1 || arrivals >= kCountLimit) fault("an mbarrier cannot count %d", arrivals);
  self->block->shared.reserve_for_barrier(barrier);
  MemoryBarrier& state = self->block->barriers[barrier] = {};
  state.expected = arrivals;
  state.creator = self;
  state.created_at = self->clock();
}

void fence_barrier_init() {
  for (auto& [address, barrier] : self->block->barriers) {
    if (barrier.creator != self) continue;
    barrier.published_after = std::min(barrier.published_after, self->cluster_arrivals + 1);
  }
}

void barrier_arrive(SharedAddress barrier) { arrive_expecting(*self->block, barrier, 0); }
void barrier_arrive_at(SharedAddress barrier, int rank) {
  arrive_expecting(peer(rank), barrier, 0);
}

void barrier_arrive_expecting(SharedAddress barrier, int bytes) {
  arrive_expecting(*self->block, barrier, bytes);
}

// Like a TMA load, the copies land only when every thread is stuck, and as nobody's writes.
void barrier_arrive_when_copied(SharedAddress barrier) {
  arrive_expecting(*self->block, barrier, 1);
  MemoryBarrier& state = find_barrier(*self->block, barrier);
  state.loads.push_back([&state, copies = std::exchange(self->uncommitted_copies, {})] {
    for (const Copy& copy : copies) copy.land(false);
    deliver_bytes(state, 1);
  });
}

void barrier_send(SharedAddress barrier, int rank, SharedAddress address, uint32 word) {
  arrive_expecting(peer(rank), barrier, sizeof(word));
  store_async(peer(rank), barrier, address, word);
}

void barrier_deliver(SharedAddress barrier, int rank, SharedAddress address, Words<16> data) {
  store_async(peer(rank), barrier, address, data);
}

void barrier_wait(SharedAddress barrier, uint32 parity) {
  if (parity > 1) fault("%u is not a parity", parity);
  find_barrier(*self->block, barrier).wait(parity, "a wait for mbarrier", barrier);
}

bool barrier_test(SharedAddress barrier, uint32 parity) {
  if (find_barrier(*self->block, barrier).ended % 2 == parity) return false;
  barrier_wait(barrier, parity);
  return true;
}

}  // namespace jax_cutlass::arch
