// The counters from which kernels claim their tiles.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "driver.h"

namespace jax_cutlass::ffi {

// A kernel needs a counter that is 0 and that no other kernel uses meanwhile, and leaves it at 0.
// Clearing a workspace would put another operation before every launch. So each address that a
// call has had as a result owns a counter for good. Calls that write to the same address never run
// at once, on whatever streams or in whatever graphs, and a recorded graph holds both addresses.
class Counters {
 public:
  static constexpr size_t kPerDevice = 1 << 18;

  explicit Counters(const Driver& driver) : driver_(driver) {}

  // Allocates the counters of the stream's device, unless it has them. That can wait for kernels.
  void prepare(int device_ordinal, CUstream stream);

  // Null once all of the device's counters have other owners. A kernel then does without.
  CUdeviceptr owned_by(const void* result, int device_ordinal, CUstream stream);

 private:
  struct Table {
    CUdeviceptr start;
    std::unordered_map<const void*, size_t> places;
  };

  Table& table(int device_ordinal, CUstream stream);
  CUdeviceptr allocate_zeros(CUstream stream) const;

  const Driver& driver_;
  std::mutex mutex_;
  std::map<int, Table> tables_by_device_;
};

}  // namespace jax_cutlass::ffi
