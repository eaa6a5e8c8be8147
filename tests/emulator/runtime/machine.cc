// Runs a launch, a cluster at a time. A warp runs until it is stuck, and then another is drawn by
// a seeded generator, so warps drift as far apart as their barriers allow.
#include "machine.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

namespace jax_cutlass::emulator {
namespace {

Context scheduler;
std::string failure;

void suspend(const char* instruction, int which) {
  self->waits_in = instruction;
  self->waits_for = which;
  self->warp->runnable &= ~(1u << self->lane());
  switch_context(self->context, scheduler);
}

void join(Clocks& clocks, const Clocks& other) {
  clocks.resize(std::max(clocks.size(), other.size()));
  for (size_t warp = 0; warp < other.size(); ++warp) {
    clocks[warp] = std::max(clocks[warp], other[warp]);
  }
}

void run_thread() {
  cluster->launch.kernel->run(cluster->launch.parameter);
  if (!self->tma_stores.empty()) fault("it exits while a TMA store still reads shared memory");
  if (!self->warp->wgmmas.empty()) fault("it exits while a wgmma is in flight");
  if (--self->block->live_threads == 0) {
    for (const auto& [address, barrier] : self->block->barriers) {
      if (!barrier.loads.empty()) fault("its block exits before the loads of mbarrier %u", address);
    }
  }
  self->exited = true;
  suspend(nullptr, -1);
}

void run_warp(Warp& warp, bool upwards) {
  while (warp.runnable != 0) {
    const int lane = upwards ? std::countr_zero(warp.runnable) : std::bit_width(warp.runnable) - 1;
    self = &cluster->threads[warp.index_in_cluster * kWarpSize + lane];
    switch_context(scheduler, self->context);
    self = nullptr;
    if (!failure.empty()) throw std::runtime_error(std::exchange(failure, {}));
  }
}

// Lands the loads of one barrier that a thread waits for.
bool land_loads(uint32 draw) {
  std::vector<MemoryBarrier*> awaited;
  for (Block& block : cluster->blocks) {
    for (auto& [address, barrier] : block.barriers) {
      if (!barrier.waiting.empty() && !barrier.loads.empty()) awaited.push_back(&barrier);
    }
  }
  if (awaited.empty()) return false;
  for (const auto& land : std::exchange(awaited[draw % awaited.size()]->loads, {})) land();
  return true;
}

void report_deadlock() {
  std::string report, previous;
  for (const Thread& thread : cluster->threads) {
    std::string state = thread.exited ? "exited" : thread.waits_in;
    if (thread.waits_for >= 0) state += " " + std::to_string(thread.waits_for);
    if (state == previous && thread.index != 0) continue;
    report += "\n  block " + std::to_string(thread.block->index) + ", from thread " +
              std::to_string(thread.index) + ": " + state;
    previous = state;
  }
  throw std::runtime_error("deadlock" + report);
}

void populate(Cluster& state, uint32 first_block) {
  const Launch& launch = state.launch;
  state.blocks.resize(launch.cluster);
  state.threads.resize(launch.cluster * launch.threads);
  state.warps.resize(state.threads.size() / kWarpSize);
  for (int rank = 0; rank < launch.cluster; ++rank) {
    state.blocks[rank].index = first_block + rank;
    state.blocks[rank].live_threads = launch.threads;
    state.blocks[rank].shared.allocate(launch.shared_bytes);
  }
  for (int index = 0; index < std::ssize(state.warps); ++index) {
    state.warps[index].index_in_cluster = index;
    state.warps[index].clocks.resize(state.warps.size());
    state.warps[index].clocks[index] = 1;
  }
  for (int index = 0; index < std::ssize(state.threads); ++index) {
    Thread& thread = state.threads[index];
    thread.context = fresh_fiber(index, run_thread);
    thread.block = &state.blocks[index / launch.threads];
    thread.warp = &state.warps[index / kWarpSize];
    thread.index = index % launch.threads;
    thread.index_in_cluster = index;
  }
}

void run_cluster(const Launch& launch, uint32 first_block) {
  Cluster state{launch, {}, {}, {}, {}};
  cluster = &state;
  populate(state, first_block);
  std::vector<Warp*> ready;
  for (unsigned seed = first_block;;) {
    ready.clear();
    for (Warp& warp : state.warps) {
      if (warp.runnable != 0) ready.push_back(&warp);
    }
    const uint32 draw = rand_r(&seed);
    if (!ready.empty()) {
      run_warp(*ready[draw / 2 % ready.size()], draw % 2);
    } else if (!land_loads(draw)) {
      break;
    }
  }
  for (const Block& block : state.blocks) {
    if (block.live_threads > 0) report_deadlock();
  }
}

}  // namespace

void run(const Launch& launch) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  // XLA's threads flush subnormal numbers to zero, and a GPU does not.
  std::fenv_t environment;
  std::fegetenv(&environment);
  const std::unique_ptr<std::fenv_t, decltype(&std::fesetenv)> restore(&environment, std::fesetenv);
  std::fesetenv(FE_DFL_ENV);
  for (uint32 block = 0; block < launch.blocks; block += launch.cluster) run_cluster(launch, block);
}

void fault(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  if (self == nullptr) throw std::runtime_error(message);
  failure = "block " + std::to_string(self->block->index) + ", thread " +
            std::to_string(self->index) + ": " + message;
  resume(scheduler);
}

bool converge(const char* instruction, const void* operands) {
  Warp& warp = *self->warp;
  if (warp.arrived > 0 && warp.instruction != instruction) {
    fault("it reaches %s while other lanes of its warp wait in %s", instruction, warp.instruction);
  }
  warp.instruction = instruction;
  warp.operands[self->lane()] = operands;
  if (++warp.arrived < kWarpSize) {
    suspend(instruction, -1);
    return false;
  }
  warp.arrived = 0;
  warp.runnable = ~0u;
  return true;
}

void AsyncGroups::wait(int pending) {
  auto next = operations_.begin();
  for (; next != operations_.end() && next->group < committed_ - pending; ++next) next->finish();
  operations_.erase(operations_.begin(), next);
}

void Phases::release() {
  ++self->clock();
  join(arriving, self->warp->clocks);
}

void Phases::end() {
  ++ended;
  published = arriving;
  for (Thread* thread : waiting) thread->warp->runnable |= 1u << thread->lane();
  waiting.clear();
}

void Phases::wait(uint32 parity, const char* instruction, int which) {
  // As on the GPU, a thread that sleeps through two ends sees neither.
  while (ended % 2 == parity) {
    waiting.push_back(self);
    suspend(instruction, which);
  }
  join(self->warp->clocks, published);
}

Block& peer(int rank) {
  if (rank < 0 || rank >= std::ssize(cluster->blocks)) fault("the cluster has no block %d", rank);
  Block& block = cluster->blocks[rank];
  if (block.live_threads == 0) fault("it reaches into block %u, which has exited", block.index);
  return block;
}

char* global_bytes(const char* instruction, GlobalAddress address, uint64 bytes, bool writes) {
  const auto buffers = cluster->launch.buffers;
  const auto offset_in = [&](size_t index) { return int64(address - uint64(buffers[index].data)); };
  size_t nearest = 0;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const uint64 offset = offset_in(index);
    if (offset < buffers[index].bytes && bytes <= buffers[index].bytes - offset) {
      if (writes && !buffers[index].writable) fault("%s writes to input %zu", instruction, index);
      return buffers[index].data + offset;
    }
    if (offset < uint64(offset_in(nearest))) nearest = index;
  }
  fault("%s of %llu bytes is out of bounds, at byte %lld of buffer %zu, which has %llu",
        instruction, bytes, offset_in(nearest), nearest, buffers[nearest].bytes);
}

void poison(void* data, size_t bytes) {
  uint8* const byte = static_cast<uint8*>(data);
  for (size_t index = 0; index < bytes; ++index) byte[index] = index % 2 ? 0x7f : 0xff;
}

}  // namespace jax_cutlass::emulator
