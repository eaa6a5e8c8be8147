// The twin of arch/arithmetic.h. runtime/arithmetic.cc defines it.
#pragma once

#include <operand_type.h>

namespace jax_cutlass::emulator {

uint32 pack_pair(Type type, float low, float high);
uint32 fma_pair(Type type, uint32 a, uint32 b, uint32 c);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

template <class Format>
uint32 pack_pair(float low, float high) {
  return emulator::pack_pair(emulator::type_of<Format>(), low, high);
}

template <class Format>
uint32 fma_pair(uint32 a, uint32 b, uint32 c) {
  return emulator::fma_pair(emulator::type_of<Format>(), a, b, c);
}

uint32 pack_float8_pair(float low, float high);
uint32 unpack_float8_pair(uint32 bytes);
float float16_to_float(uint16 bits);
uint32 round_to_tf32(float value);
uint32 permute_bytes(uint32 low, uint32 high, uint32 selector);
uint32 permute_bytes_or_signs(uint32 low, uint32 high, uint32 selector);
uint32 mask_and_flip(uint32 value, uint32 mask, uint32 flip);
int population_count(uint64 bits);
int leading_zeros(uint64 bits);
inline float rounded_product(float a, float b) { return a * b; }
inline double rounded_product(double a, double b) { return a * b; }
inline float doubled(float x) { return 2 * x; }
float maximum(float a, float b);
float minimum(float a, float b);
uint32 greater_magnitudes(uint32 a, uint32 b);

float approximate_tanh(float x);
float approximate_exp2(float x);
float approximate_log2(float x);
float approximate_reciprocal(float x);
float approximate_sqrt(float x);
float approximate_rsqrt(float x);
float approximate_divide(float a, float b);

}  // namespace jax_cutlass::arch
