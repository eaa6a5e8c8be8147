// How values that share a scale become float8.
#pragma once

#include <jax_cutlass/core/element.h>

namespace jax_cutlass {

struct Float8Recipe {
  // So many neighbours along K share the scale of a block.
  static constexpr int kBlock = 128;
  static constexpr float kGreatest = 448;

  static JC_DEVICE float scale_for(float greatest_magnitude) {
    return arch::maximum(greatest_magnitude * (1 / kGreatest), 0x1p-126f);
  }

  // Four bytes of e4m3, which saturate.
  static JC_DEVICE uint32 word(float first, float second, float third, float fourth) {
    return arch::permute_bytes(pair(first, second), pair(third, fourth), 0x5410);
  }

 private:
  static JC_DEVICE uint32 pair(float low, float high) {
    if constexpr (arch::kHasFloat8) return arch::pack_float8_pair(low, high);
    const auto byte = [](float value) {
      return Format<Float8E4M3>::encode(arch::minimum(arch::maximum(value, -kGreatest), kGreatest));
    };
    return byte(low) | byte(high) << 8;
  }
};

}  // namespace jax_cutlass
