// What the emulator's driver writes into a CUtensorMap.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::emulator {

struct EncodedMap {
  static constexpr uint64 kSignature = 0x70616d726f736e65;

  uint64 signature;
  GlobalAddress data;
  int64 sizes[3];
  uint64 stride_bytes[2];
  int box[3];
  int element_bytes;
  // 16 if there is no swizzle.
  uint32 swizzle_bytes;
  bool rounds_to_tf32;
};

static_assert(sizeof(EncodedMap) <= sizeof(TensorMap));

}  // namespace jax_cutlass::emulator
