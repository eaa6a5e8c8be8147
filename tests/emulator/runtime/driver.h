// A CUDA driver whose GPUs are the emulator.
#pragma once

#include <ffi/driver.h>

#include "machine.h"

namespace jax_cutlass::emulator {

// What a CUstream points to.
struct Stream {
  int device;
  std::vector<GlobalBuffer> buffers;
};

// An image is the path of a shared library. It refuses what the real driver refuses.
ffi::Driver emulated_driver();

}  // namespace jax_cutlass::emulator
