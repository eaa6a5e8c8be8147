#include "counters.h"

namespace jax_cutlass::ffi {

void Counters::prepare(int device_ordinal, CUstream stream) { table(device_ordinal, stream); }

CUdeviceptr Counters::owned_by(const void* result, int device_ordinal, CUstream stream) {
  auto& [start, places] = table(device_ordinal, stream);
  const std::lock_guard lock(mutex_);
  if (places.size() == kPerDevice && !places.contains(result)) return 0;
  return start + sizeof(uint32_t) * places.try_emplace(result, places.size()).first->second;
}

Counters::Table& Counters::table(int device_ordinal, CUstream stream) {
  std::unique_lock lock(mutex_);
  if (!tables_by_device_.contains(device_ordinal)) {
    // This device may be waiting in a collective for another, whose thread must be free to launch.
    // If two threads get here for one device, one allocation stays unused.
    lock.unlock();
    const CUdeviceptr start = allocate_zeros(stream);
    lock.lock();
    tables_by_device_.try_emplace(device_ordinal, Table{start, {}});
  }
  return tables_by_device_.at(device_ordinal);
}

// The caller's stream may be busy or recording, and every stream must see the zeros.
CUdeviceptr Counters::allocate_zeros(CUstream stream) const {
  const StreamContext context(driver_, stream);
  const RelaxedCapture relaxed(driver_);
  CUdeviceptr start = 0;
  CUstream idle = nullptr;
  driver_.check(driver_.allocate_at_once(&start, sizeof(uint32_t) * kPerDevice),
                "allocating the counters of tiles outside XLA's memory pool");
  driver_.check(driver_.create_stream(&idle, CU_STREAM_NON_BLOCKING), "creating a stream");
  driver_.check(driver_.fill(start, 0, kPerDevice, idle), "clearing the counters of tiles");
  driver_.check(driver_.synchronize_stream(idle), "waiting for the counters of tiles");
  driver_.check(driver_.destroy_stream(idle), "destroying a stream");
  return start;
}

}  // namespace jax_cutlass::ffi
