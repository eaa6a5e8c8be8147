// In version 1, the last step runs the epilogue. Its parameter describes A, one or two Bs, the
// epilogue's operands and then the results, each as a pointer followed by its strides. Any tensor
// maps are in the same order.
#include "migration.h"

#include <algorithm>

namespace jax_cutlass::ffi {
namespace {

std::string_view strides(const KernelLaunch& step, size_t tensor) {
  const int64_t count = std::max<int64_t>(0, step.pointers[1].word - step.pointers[0].word - 1);
  return step.parameter.substr(8 * (step.pointers[tensor].word + 1), 8 * count);
}

// The two Bs of a pair lie alike. So may an operand, but TMA never moves it in boxes like B's.
bool may_have_second_b(const KernelLaunch& step) {
  if (step.maps.empty()) return strides(step, 1) == strides(step, 2);
  return step.maps.size() > 2 && step.maps[1].box == step.maps[2].box;
}

}  // namespace

void migrate_version_1(Plan& plan) {
  plan.counts_nibbles_as_bytes = true;
  KernelLaunch& last = plan.steps.back();
  if (last.pointers.size() < 3) return;

  // An epilogue reads each element before it writes the result that has the same strides.
  const size_t first_operand = may_have_second_b(last) ? 3 : 2;
  for (size_t operand = first_operand; operand < last.pointers.size(); ++operand) {
    for (size_t result = operand + 1; result < last.pointers.size(); ++result) {
      if (strides(last, operand) == strides(last, result)) {
        plan.in_place.push_back({last.pointers[operand].buffer, last.pointers[result].buffer});
      }
    }
  }
  // The kernel that adds up split-K's partial sums is given A, but never reads it.
  if (last.name.starts_with("jax_cutlass_sum_")) last.pointers.erase(last.pointers.begin());
}

}  // namespace jax_cutlass::ffi
