// How wgmma is told where its operands lie: in a swizzled tile of shared memory, or in registers.
#pragma once

#include <jax_cutlass/arch/wgmma.h>

namespace jax_cutlass {

// The tile consists of boxes whose lines have `LineBytes`. If its lines run along M or N and not
// along K, the next box along them starts `BoxBytes` further on.
template <bool KMajor, int LineBytes, int BoxBytes>
JC_DEVICE uint64 matrix_descriptor(SharedAddress tile) {
  constexpr uint64 kSwizzle = LineBytes == 128 ? 1 : LineBytes == 64 ? 2 : 3;
  constexpr uint64 kLeading = KMajor ? 16 : BoxBytes;
  constexpr uint64 kStride = 8 * LineBytes;
  return kSwizzle << 62 | kStride / 16 << 32 | uint32(kLeading / 16 << 16 | tile % (1 << 18) / 16);
}

// Moves a descriptor by `step` times 16 bytes. Its address field never carries, so a 32-bit
// addition is enough.
JC_DEVICE uint64 moved_descriptor(uint64 descriptor, uint32 step) {
  return descriptor >> 32 << 32 | (uint32(descriptor) + step);
}

// Keeps the compiler from moving a use of these registers across a wgmma fence or wait.
template <class T, int Count>
JC_DEVICE void pin(T (&registers)[Count]) {
#pragma unroll
  for (T& value : registers) arch::pin_register(value);
}

}  // namespace jax_cutlass
