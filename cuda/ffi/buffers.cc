#include "buffers.h"

#include <algorithm>
#include <stdexcept>

namespace jax_cutlass::ffi {
namespace {

using std::to_string;

void check_size(const Plan& plan, size_t index, const Buffer& buffer) {
  const BufferNeed& need = plan.buffers[index];
  const bool counts_elements = plan.counts_nibbles_as_bytes && buffer.element_bits == 4;
  const int64_t bytes = counts_elements ? buffer.elements : buffer.bytes();
  if (bytes != need.bytes) {
    throw std::invalid_argument("the launch plan needs " + to_string(need.bytes) +
                                " bytes in buffer " + to_string(index) + ", which has " +
                                to_string(bytes));
  }
}

bool uses(const KernelLaunch& step, int64_t buffer) {
  return std::ranges::count(step.pointers, buffer, &PointerSlot::buffer) > 0 ||
         std::ranges::count(step.maps, buffer, &TensorMapSlot::buffer) > 0;
}

// Whether a step uses `other` while `result` is being written, or afterwards.
bool outlives(const Plan& plan, int64_t other, int64_t result) {
  bool is_written = false;
  return std::ranges::any_of(plan.steps, [&](const KernelLaunch& step) {
    is_written |= uses(step, result);
    return is_written && uses(step, other);
  });
}

void check_overlap(const Plan& plan, std::span<const Buffer> buffers, int64_t other,
                   int64_t result) {
  const Buffer& first = buffers[other];
  const Buffer& second = buffers[result];
  if (first.address() + first.bytes() <= second.address()) return;
  if (second.address() + second.bytes() <= first.address()) return;
  if (!first.is_result) {
    const bool is_exact = first.data == second.data && first.bytes() == second.bytes();
    if (is_exact && std::ranges::count(plan.in_place, InPlacePair{other, result}) > 0) return;
    if (!outlives(plan, other, result)) return;
  }
  throw std::invalid_argument(
      "the result in buffer " + to_string(result) + " overlaps buffer " + to_string(other) +
      ", which the kernel still needs. Export the function again with this installation, or pass "
      "the product through jax.lax.optimization_barrier before storing it in a larger array");
}

}  // namespace

void check_buffers(const Plan& plan, std::span<const Buffer> buffers) {
  if (buffers.size() != plan.buffers.size()) {
    throw std::invalid_argument("the launch plan is for " + to_string(plan.buffers.size()) +
                                " buffers, but the call has " + to_string(buffers.size()));
  }
  for (size_t index = 0; index < buffers.size(); ++index) {
    check_size(plan, index, buffers[index]);
    if (!buffers[index].is_result) continue;
    for (size_t other = 0; other < index; ++other) check_overlap(plan, buffers, other, index);
  }
}

}  // namespace jax_cutlass::ffi
