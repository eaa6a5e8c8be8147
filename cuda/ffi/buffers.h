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

  int64_t bytes() const { return (elements * element_bits + 7) / 8; }
};

// Throws std::invalid_argument unless the buffers have the plan's sizes and alignments, and no step
// would read an operand that a result has overwritten.
void check_buffers(const Plan& plan, std::span<const Buffer> buffers);

}  // namespace jax_cutlass::ffi
