// Device memory that lives for as long as a CUDA graph refers to it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "buffers.h"
#include "driver.h"

namespace jax_cutlass::ffi {

// XLA records each custom call as a child graph, which may not hold nodes that allocate. So the
// memory is allocated while the graph is recorded, and the graph gets a reference to it. The driver
// hands that reference on to copies of the graph, and drops it after their last launch has ended.
class GraphMemory {
 public:
  explicit GraphMemory(const Driver& driver) : driver_(driver) {}

  // Room for a copy of `original`. The device's context must be current.
  //
  // Graphs that copy the same range of addresses share the room. That is safe even if they run at
  // once: XLA lets only readers of a range do so, and they all copy the same bytes.
  CUdeviceptr reserve(const Buffer& original, int device_ordinal, CUgraph graph);

 private:
  struct Block {
    CUdeviceptr address = 0;
    std::atomic<int> graphs = 0;
  };

  CUstream idle_stream(int device_ordinal);
  void free_unused(int device_ordinal, CUstream stream);
  void lend(Block& block, CUgraph graph) const;

  const Driver& driver_;
  std::mutex mutex_;
  // By device, and the original's address and size.
  std::map<std::tuple<int, void*, int64_t>, Block> blocks_;
  std::map<int, CUstream> streams_by_device_;
};

}  // namespace jax_cutlass::ffi
