// A custom call's buffers, and whether a launch plan may run on them.
#pragma once

#include <span>

#include "plan.h"

namespace jax_cutlass::ffi {

struct Buffer {
  void* data;
  int64_t elements;
  int element_bits;
  bool is_result;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data); }
  int64_t bytes() const { return (elements * element_bits + 7) / 8; }
};

// Throws std::invalid_argument unless the buffers have the plan's sizes, and no step would
// read an operand that a result has overwritten.
void check_buffers(const Plan& plan, std::span<const Buffer> buffers);

// Whether a buffer starts where the plan's kernels need it to.
inline bool is_aligned(const Plan& plan, size_t index, const Buffer& buffer) {
  return buffer.address() % plan.buffers[index].alignment == 0;
}

}  // namespace jax_cutlass::ffi
