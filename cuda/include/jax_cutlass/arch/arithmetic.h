// Conversions, packed 16-bit arithmetic and the special function unit.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

// Rounds two values to nearest even in a 16-bit format.
template <class Format>
JC_DEVICE uint32 pack_pair(float low, float high) {
  uint32 pair;
  if constexpr (kSame<Format, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds two values to nearest even in e4m3, and saturates. It needs kHasFloat8.
JC_DEVICE uint32 pack_float8_pair(float low, float high) {
  uint16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Converts the two e4m3 in the low half to float16, exactly. It needs kHasFloat8.
JC_DEVICE uint32 unpack_float8_pair(uint32 bytes) {
  uint32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16(bytes)));
  return pair;
}

// a * b + c on both halves.
template <class Format>
JC_DEVICE uint32 fma_pair(uint32 a, uint32 b, uint32 c) {
  uint32 pair;
  if constexpr (kSame<Format, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

JC_DEVICE float float16_to_float(uint16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest, ties away from zero.
JC_DEVICE uint32 round_to_tf32(float value) {
  uint32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Nibble i of the selector picks byte i of the result from the eight bytes of (low, high).
JC_DEVICE uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  return __byte_perm(low, high, selector);
}

// The same, but a nibble of 8 or more fills its byte with the top bit of the one that it picks.
JC_DEVICE uint32 permute_bytes_or_signs(uint32 low, uint32 high, uint32 selector) {
  uint32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) ^ flip, which the compiler would split in two when both are constants.
JC_DEVICE uint32 mask_and_flip(uint32 value, uint32 mask, uint32 flip) {
  uint32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

JC_DEVICE int population_count(uint64 bits) { return __popcll(bits); }
JC_DEVICE int leading_zeros(uint64 bits) { return __clzll(bits); }

// The compiler never merges these with an addition, which would skip their rounding.
JC_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
JC_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// The compiler would make `2 * x` into `x + x`, which no addition that follows can merge with.
JC_DEVICE float doubled(float x) {
  float result;
  asm("mul.f32 %0, %1, 0f40000000;" : "=f"(result) : "f"(x));
  return result;
}

// These two return NaN if either argument is NaN.
JC_DEVICE float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

JC_DEVICE float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// On both halves of bfloat16 pairs: the greater magnitude or a NaN, with either sign.
JC_DEVICE uint32 greater_magnitudes(uint32 a, uint32 b) {
  uint32 pair;
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
#else
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
#endif
  return pair;
}

#define JC_APPROXIMATE(name, instruction)                \
  JC_DEVICE float name(float x) {                        \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                       \
  }

JC_APPROXIMATE(approximate_tanh, "tanh.approx.f32")
JC_APPROXIMATE(approximate_exp2, "ex2.approx.ftz.f32")
JC_APPROXIMATE(approximate_log2, "lg2.approx.f32")
JC_APPROXIMATE(approximate_reciprocal, "rcp.approx.ftz.f32")
JC_APPROXIMATE(approximate_sqrt, "sqrt.approx.f32")
JC_APPROXIMATE(approximate_rsqrt, "rsqrt.approx.f32")

#undef JC_APPROXIMATE

// Within two units in the last place, over the whole range.
JC_DEVICE float approximate_divide(float a, float b) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

}  // namespace jax_cutlass::arch
