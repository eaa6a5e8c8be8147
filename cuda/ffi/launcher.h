// Carries out launch plans. It makes no decisions of its own.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "buffers.h"
#include "counters.h"
#include "driver.h"
#include "graph_memory.h"

namespace jax_cutlass::ffi {

// Safe to call from several threads and for several devices. It never waits for a kernel, and a
// stream may be under graph capture. Once a plan is loaded, only a buffer that is not aligned makes
// it allocate.
class Launcher {
 public:
  explicit Launcher(const Driver& driver) : driver_(driver) {}

  // Both throw std::invalid_argument if the plan does not fit, and std::runtime_error if CUDA
  // fails.

  // Puts a plan's kernels on the stream's device. Loading can wait for running kernels, and so hang
  // beside a collective: call this before the program starts. A second call returns at once.
  void load(std::string_view plan, std::string_view images, int device_ordinal, CUstream stream);

  // Also loads what `load` has not.
  void run(const Plan& plan, std::span<const Buffer> buffers, int device_ordinal, CUstream stream);

 private:
  // A kernel stays loaded for the life of the process: a captured graph may still refer to it.
  struct LoadedKernel {
    CUkernel kernel;
    std::map<int, uint32_t> shared_limit_by_device;
  };

  CUkernel prepare(const KernelLaunch& launch, int device_ordinal);
  void encode(const TensorMapSlot& slot, void* data, CUtensorMap* map) const;
  void start(const KernelLaunch& launch, CUkernel kernel, std::span<const Buffer> buffers,
             CUdeviceptr counter, CUstream stream) const;

  const Driver driver_;
  GraphMemory graph_memory_{driver_};
  Counters counters_{driver_};
  std::mutex mutex_;
  std::map<std::string, LoadedKernel, std::less<>> kernels_by_digest_;
  // Each plan's hash, and a device that it is loaded on.
  std::set<std::pair<size_t, int>> loaded_plans_;
};

}  // namespace jax_cutlass::ffi
