// Runs a launch, a cluster at a time. A warp runs until it is stuck, and then another is drawn by
// a seeded generator, so warps drift as far apart as their barriers allow. Clusters meet only at
// counters, so a cluster runs until it reaches one, and then another is drawn in the same way.
#include "machine.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace jax_cutlass::emulator {
namespace {

Context scheduler;
std::string failure;

// See `crowded` in __init__.py.
int free_multiprocessors = 4;
unsigned order_seed = 0;

// Of the launch that is running.
std::set<uint32*> used_counters;
// Of the last launch that used a counter: how often each cluster did.
std::vector<int> claims_by_cluster;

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
  while (warp.runnable != 0 && !cluster->gives_way) {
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

// Each place on the GPU has fibers of its own.
std::unique_ptr<Cluster> start_cluster(const Launch& launch, uint32 first_block, int place) {
  auto started = std::make_unique<Cluster>(Cluster{launch, {}, {}, {}, {}, first_block});
  Cluster& state = *started;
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
    thread.context = fresh_fiber(place * state.threads.size() + index, run_thread);
    thread.block = &state.blocks[index / launch.threads];
    thread.warp = &state.warps[index / kWarpSize];
    thread.index = index % launch.threads;
    thread.index_in_cluster = index;
  }
  return started;
}

// Returns true if the cluster has ended, and false if it gives way.
bool run_cluster(Cluster& state) {
  cluster = &state;
  std::vector<Warp*> ready;
  for (;;) {
    if (std::exchange(state.gives_way, false)) return false;
    ready.clear();
    for (Warp& warp : state.warps) {
      if (warp.runnable != 0) ready.push_back(&warp);
    }
    const uint32 draw = rand_r(&state.seed);
    if (!ready.empty()) {
      run_warp(*ready[draw / 2 % ready.size()], draw % 2);
    } else if (!land_loads(draw)) {
      break;
    }
  }
  for (const Block& block : state.blocks) {
    if (block.live_threads > 0) report_deadlock();
  }
  return true;
}

// A cluster that finds no place starts when another has ended.
void run_clusters(const Launch& launch) {
  std::minstd_rand generator(1 + order_seed);
  std::vector<uint32> order(launch.blocks / launch.cluster);
  std::iota(order.begin(), order.end(), 0);
  if (order_seed != 0) std::ranges::shuffle(order, generator);

  std::vector<std::unique_ptr<Cluster>> places(std::max(1, free_multiprocessors / launch.cluster));
  for (size_t place = 0, started = 0, ended = 0; ended < order.size();) {
    std::unique_ptr<Cluster>& resident = places[place];
    if (!resident && started < order.size()) {
      resident = start_cluster(launch, order[started++] * launch.cluster, place);
    }
    if (resident && run_cluster(*resident)) {
      resident.reset();
      ++ended;
    } else {
      place = generator() % places.size();
    }
  }
}

// Returns whether they were all 0 already.
bool clear_counters() {
  bool were_zero = true;
  for (uint32* counter : std::exchange(used_counters, {})) {
    were_zero &= std::exchange(*counter, 0) == 0;
  }
  return were_zero;
}

}  // namespace

extern "C" void jax_cutlass_crowd(int multiprocessors, unsigned seed) {
  free_multiprocessors = multiprocessors;
  order_seed = seed;
}

// Returns -1 beyond the last cluster.
extern "C" int jax_cutlass_claims(int index) {
  return index < std::ssize(claims_by_cluster) ? claims_by_cluster[index] : -1;
}

void run(const Launch& launch) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  // XLA's threads flush subnormal numbers to zero, and a GPU does not.
  std::fenv_t environment;
  std::fegetenv(&environment);
  const std::unique_ptr<std::fenv_t, decltype(&std::fesetenv)> restore(&environment, std::fesetenv);
  std::fesetenv(FE_DFL_ENV);
  try {
    run_clusters(launch);
  } catch (...) {
    // On a GPU, a fault would end the process. Here, later launches must still work.
    clear_counters();
    throw;
  }
  if (!clear_counters()) throw std::runtime_error("the kernel does not leave its counter at 0");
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

uint32& meet_at_counter(GlobalAddress address) {
  const Launch& launch = cluster->launch;
  const uint64 offset = address - uint64(launch.counters.data());
  if (offset % 4 != 0 || offset >= launch.counters.size_bytes()) fault("atom misses the counters");
  cluster->gives_way = true;
  switch_context(self->context, scheduler);

  if (used_counters.empty()) claims_by_cluster.assign(launch.blocks / launch.cluster, 0);
  ++claims_by_cluster[self->block->index / launch.cluster];
  return **used_counters.insert(&launch.counters[offset / 4]).first;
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
