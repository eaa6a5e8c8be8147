#include "graph_memory.h"

namespace jax_cutlass::ffi {

CUdeviceptr GraphMemory::reserve(const Buffer& original, int device_ordinal, CUgraph graph) {
  const std::lock_guard lock(mutex_);
  const RelaxedCapture relaxed(driver_);
  const std::tuple key(device_ordinal, original.data, original.bytes());
  if (!blocks_.contains(key)) {
    const CUstream stream = idle_stream(device_ordinal);
    free_unused(device_ordinal, stream);
    CUdeviceptr address;
    driver_.check(driver_.allocate(&address, original.bytes(), stream),
                  "allocating an aligned copy of a slice outside XLA's memory pool");
    driver_.check(driver_.synchronize_stream(stream), "waiting for an allocation");
    blocks_[key].address = address;
  }
  Block& block = blocks_[key];
  lend(block, graph);
  return block.address;
}

// It never has a kernel, so waiting for it cannot hang beside a collective.
CUstream GraphMemory::idle_stream(int device_ordinal) {
  CUstream& stream = streams_by_device_[device_ordinal];
  if (stream == nullptr) {
    driver_.check(driver_.create_stream(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  }
  return stream;
}

void GraphMemory::free_unused(int device_ordinal, CUstream stream) {
  std::erase_if(blocks_, [&](const auto& entry) {
    const auto& [key, block] = entry;
    if (std::get<0>(key) != device_ordinal || block.graphs > 0) return false;
    driver_.check(driver_.free(block.address, stream), "freeing an aligned copy");
    return true;
  });
}

void GraphMemory::lend(Block& block, CUgraph graph) const {
  // This runs on a thread of the driver's, where no call of the driver is allowed.
  const CUhostFn give_back = [](void* lent) { --static_cast<Block*>(lent)->graphs; };
  CUuserObject reference;
  driver_.check(driver_.create_user_object(&reference, &block, give_back, 1,
                                           CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
                "making a reference to an aligned copy");
  ++block.graphs;
  driver_.check(driver_.retain_user_object(graph, reference, 1, CU_GRAPH_USER_OBJECT_MOVE),
                "giving a graph its aligned copy");
}

}  // namespace jax_cutlass::ffi
