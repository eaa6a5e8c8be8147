#include <jax_cutlass/arch/arithmetic.h>

#include "formats.h"

namespace jax_cutlass::emulator {
namespace {

const SmallFloat& half_format(Type type) { return type == Type::kFloat16 ? kFloat16 : kBFloat16; }

// The special function unit is modelled as the true value with its last bits rounded away, so that
// a float32 result that used it fails its test.
float keep_bits(float value, int mantissa_bits) {
  if (!std::isnormal(value)) return value;
  const int dropped = 23 - mantissa_bits;
  const uint32 bits = std::bit_cast<uint32>(value) + (1u << (dropped - 1));
  const float rounded = std::bit_cast<float>(bits >> dropped << dropped);
  return std::isinf(rounded) ? value : rounded;
}

float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

}  // namespace

uint32 pack_pair(Type type, float low, float high) {
  return half_format(type).encode(low) | half_format(type).encode(high) << 16;
}

uint32 fma_pair(Type type, uint32 a, uint32 b, uint32 c) {
  const SmallFloat& format = half_format(type);
  const auto half = [&](int shift) {
    const auto value = [&](uint32 pair) { return double(format.decode(pair >> shift)); };
    return format.encode(value(a) * value(b) + value(c)) << shift;
  };
  return half(0) | half(16);
}

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

using namespace emulator;

uint32 pack_float8_pair(float low, float high) {
  // With one more bit of exponent, and so a bias that is greater by 8, no value is infinite.
  const auto byte = [](float x) {
    const double saturated = std::fmin(std::fabs(x), 448);
    const uint32 magnitude = SmallFloat{5, 3, true}.encode(std::ldexp(saturated, -8));
    return std::isnan(x) ? 0x7f : magnitude | std::signbit(x) << 7;
  };
  return byte(low) | byte(high) << 8;
}

uint32 unpack_float8_pair(uint32 bytes) {
  return pack_pair(Type::kFloat16, kE4M3Values[bytes & 0xff], kE4M3Values[bytes >> 8 & 0xff]);
}

float float16_to_float(uint16 bits) { return kFloat16Values[bits]; }

uint32 round_to_tf32(float value) {
  return (std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32>(value) + 0x1000) & ~0x1fffu;
}

uint32 permute_bytes(uint32 low, uint32 high, uint32 selector) {
  const uint64 bytes = uint64(high) << 32 | low;
  uint32 result = 0;
  for (int place = 0; place < 4; ++place) {
    result |= uint32(bytes >> (selector >> 4 * place & 7) * 8 & 0xff) << 8 * place;
  }
  return result;
}

uint32 permute_bytes_or_signs(uint32 low, uint32 high, uint32 selector) {
  uint32 result = permute_bytes(low, high, selector);
  for (int place = 0; place < 4; ++place) {
    if ((selector >> 4 * place & 8) == 0) continue;
    const uint32 byte = 0xffu << 8 * place;
    result = result >> 8 * place & 0x80 ? result | byte : result & ~byte;
  }
  return result;
}

uint32 mask_and_flip(uint32 value, uint32 mask, uint32 flip) { return (value & mask) ^ flip; }
int population_count(uint64 bits) { return std::popcount(bits); }
int leading_zeros(uint64 bits) { return std::countl_zero(bits); }

float maximum(float a, float b) {
  if (std::isunordered(a, b)) return NAN;
  return a > b || (a == b && std::signbit(b)) ? a : b;
}

float minimum(float a, float b) { return -maximum(-a, -b); }

// As integers, magnitudes keep their order, and a NaN is above them all.
uint32 greater_magnitudes(uint32 a, uint32 b) {
  const uint32 signs = (a ^ b) & 0x80008000;
  return signs | std::max(a & 0x7fff, b & 0x7fff) | std::max(a & 0x7fff0000, b & 0x7fff0000);
}

float approximate_tanh(float x) { return keep_bits(std::tanh(x), 15); }
float approximate_exp2(float x) { return keep_bits(flush(std::exp2(x)), 22); }
float approximate_log2(float x) { return keep_bits(std::log2(x), 22); }
float approximate_reciprocal(float x) { return flush(1 / flush(x)); }
float approximate_sqrt(float x) { return std::sqrt(x); }
float approximate_rsqrt(float x) { return 1 / std::sqrt(double(x)); }
float approximate_divide(float a, float b) { return keep_bits(a / b, 22); }

}  // namespace jax_cutlass::arch

// By bisection, of erfc where erf is too flat.
double erfinv(double x) {
  const double magnitude = std::fabs(x);
  if (!(magnitude < 1)) return magnitude == 1 ? x * INFINITY : NAN;
  double low = 0.5 * magnitude;
  double high = 6 * magnitude;
  for (int step = 0; step < 60; ++step) {
    const double middle = (low + high) / 2;
    const bool below =
        magnitude < 0.5 ? std::erf(middle) < magnitude : std::erfc(middle) > 1 - magnitude;
    (below ? low : high) = middle;
  }
  return std::copysign(high, x);
}
