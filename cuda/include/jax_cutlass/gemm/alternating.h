// Turns a product whose columns alternate between two Bs into the pair that an epilogue expects.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/meta.h>

namespace jax_cutlass {

// Of each eight columns, lane i of a row's four holds 2i and 2i + 1, which is one column of each
// product. It needs two neighbouring columns of each, so the four lanes trade.
template <int Count>
JC_DEVICE void separate_alternating(float (&sums)[Count]) {
  const int lane = arch::lane_index();
  const bool is_odd = lane % 2;
  const bool is_high = lane % 4 / 2;
  const int source = lane / 4 * 4 + is_odd * 2 + is_high;
  const auto from = [](int other, float value) {
    return bit_cast<float>(arch::shuffle(bit_cast<uint32>(value), other));
  };
  float separate[Count];
#pragma unroll
  for (int index = 0; index < Count / 2; ++index) {
    const int block = index / 4;
    const int row = index / 2 % 2;
    const int product = index % 2;
    const float low = sums[8 * block + 2 * row + product];
    const float high = sums[8 * block + 4 + 2 * row + product];
    const float first = from(source, is_odd ? high : low);
    const float second = from(source ^ 1, is_odd ? low : high);
    float* pair = separate + product * Count / 2 + 4 * block + 2 * row;
    pair[0] = is_high ? second : first;
    pair[1] = is_high ? first : second;
  }
#pragma unroll
  for (int index = 0; index < Count; ++index) sums[index] = separate[index];
}

}  // namespace jax_cutlass
