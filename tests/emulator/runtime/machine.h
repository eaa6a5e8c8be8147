// The state of the cluster that is running, and how its threads wait for each other.
#pragma once

#include <jax_cutlass/arch/types.h>

#include <array>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "fiber.h"
#include "shared_memory.h"

namespace jax_cutlass::emulator {

struct GlobalBuffer {
  char* data;
  uint64 bytes;
  bool writable;
};

struct Launch {
  const Kernel* kernel;
  const void* parameter;
  uint32 blocks;
  int threads;
  int cluster;
  int shared_bytes;
  std::span<const GlobalBuffer> buffers;
  // The memory that the handler has allocated for counters.
  std::span<uint32> counters = {};
};

// Asynchronous operations, which finish only when a wait leaves them no choice.
class AsyncGroups {
 public:
  void add(std::function<void()> finish) { operations_.push_back({committed_, std::move(finish)}); }
  void commit() { ++committed_; }
  void wait(int pending);
  bool empty() const { return operations_.empty(); }

 private:
  struct Operation {
    int group;
    std::function<void()> finish;
  };

  std::vector<Operation> operations_;
  int committed_ = 0;
};

// One cp.async.
struct Copy {
  SharedMemory* memory;
  SharedAddress destination;
  const char* source;
  int bytes;

  void land(bool by_this_thread) const;
};

// For each warp of the cluster, how far its accesses are known to be over.
using Clocks = std::vector<uint32>;

struct Thread;

// What all kinds of barrier share: phases, those who wait for one to end, and the order it gives.
struct Phases {
  uint32 ended = 0;
  std::vector<Thread*> waiting;
  Clocks arriving;
  Clocks published;

  // Orders what this warp has done so far before the end of the phase.
  void release();
  void end();
  // Suspends this thread for as long as the phase in progress has this parity.
  void wait(uint32 parity, const char* instruction, int which);
};

struct CountingBarrier : Phases {
  int expected = 0;
  int arrived = 0;
};

struct MemoryBarrier : CountingBarrier {
  int pending_bytes = 0;
  // Who initialised it, and at what clock.
  const Thread* creator = nullptr;
  uint32 created_at = 0;
  // How many cluster barriers a thread of another block must have passed to use it.
  uint32 published_after = ~0u;
  // TMA loads that signal this barrier. They land only when every thread is stuck.
  std::vector<std::function<void()>> loads;
};

struct Block {
  uint32 index;
  int live_threads;
  SharedMemory shared;
  std::array<CountingBarrier, 16> named_barriers;
  std::map<SharedAddress, MemoryBarrier> barriers;
};

struct Warp {
  int index_in_cluster;
  uint32 runnable = ~0u;
  Clocks clocks;
  // The instruction that some lanes have reached, and their operands.
  const char* instruction = nullptr;
  int arrived = 0;
  std::array<const void*, kWarpSize> operands;
  AsyncGroups wgmmas;
  bool has_wgmma_fence = false;
  int registers = 0;
};

struct Thread {
  Context context;
  Block* block;
  Warp* warp;
  int index;
  int index_in_cluster;
  bool exited = false;
  // What it is suspended in, for the report of a deadlock.
  const char* waits_in = nullptr;
  int waits_for = -1;
  uint32 cluster_arrivals = 0;
  uint32 cluster_waits = 0;
  // Its warp's clock at its last fence.proxy.async.
  uint32 fenced_before = 0;
  std::vector<Copy> uncommitted_copies;
  AsyncGroups copies;
  AsyncGroups tma_stores;

  int lane() const { return index % kWarpSize; }
  uint32& clock() const { return warp->clocks[warp->index_in_cluster]; }
};

struct Cluster {
  const Launch& launch;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  CountingBarrier barrier;
  // For the order of its warps.
  unsigned seed;
  // Whether it has reached a counter, where other clusters get their chance to come first.
  bool gives_way = false;
};

// One launch runs at a time in a process, so these are plain globals.
[[gnu::visibility("hidden")]] inline Cluster* cluster;
[[gnu::visibility("hidden")]] inline Thread* self;

// Throws std::runtime_error at the first fault.
void run(const Launch& launch);

// Ends the launch with a message that names the thread.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);

// Returns true in the last lane to reach the instruction, before the others go on.
bool converge(const char* instruction, const void* operands = nullptr);

template <class Operands>
const Operands& operands_of(int lane) {
  return *static_cast<const Operands*>(self->warp->operands[lane]);
}

// The bytes must lie in one buffer of the call.
char* global_bytes(const char* instruction, GlobalAddress address, uint64 bytes, bool writes);

// Lets other clusters run for a while, and then returns the counter at this address.
uint32& meet_at_counter(GlobalAddress address);

// Another block of the cluster, which must not have exited.
Block& peer(int rank);

MemoryBarrier& find_barrier(Block& block, SharedAddress address);
void deliver_bytes(MemoryBarrier& barrier, int bytes);

// NaN in every floating-point format, and an unlikely integer.
void poison(void* data, size_t bytes);

}  // namespace jax_cutlass::emulator
