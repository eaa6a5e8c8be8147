// Carries out launch plans. It makes no decisions of its own.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "driver.h"
#include "plan.h"

namespace jax_cutlass::ffi {

struct Buffer {
  void* data;
  int64_t bytes;
};

// Safe to call from several threads and for several devices. It neither allocates on the device nor
// synchronises, so a stream may be under graph capture.
class Launcher {
 public:
  explicit Launcher(const Driver& driver) : driver_(driver) {}

  // Throws std::invalid_argument if the plan does not fit, and std::runtime_error if CUDA fails.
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
             CUstream stream) const;
  void check(CUresult result, std::string_view action) const;

  const Driver driver_;
  std::mutex mutex_;
  std::map<std::string, LoadedKernel, std::less<>> kernels_by_digest_;
};

}  // namespace jax_cutlass::ffi
