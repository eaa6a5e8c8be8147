// The values of element formats, worked out from their definitions and not as the kernels do it.
#pragma once

#include <operand_type.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace jax_cutlass::emulator {

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32 sign() const { return 1u << (exponent_bits + mantissa_bits); }
  uint32 infinity() const { return sign() - (1u << mantissa_bits); }

  float decode(uint32 bits) const {
    const uint32 magnitude = bits & (sign() - 1);
    const int exponent = magnitude >> mantissa_bits;
    const uint32 mantissa = magnitude % (1u << mantissa_bits) | uint32(exponent > 0)
                                                                    << mantissa_bits;
    float value = std::ldexp(float(mantissa), std::max(exponent, 1) - bias() - mantissa_bits);
    if (has_infinity && magnitude == infinity()) value = INFINITY;
    if (has_infinity ? magnitude > infinity() : magnitude == sign() - 1) value = NAN;
    return bits & sign() ? -value : value;
  }

  // To nearest even, for a format with infinities.
  uint32 encode(double value) const {
    if (std::isnan(value)) return sign() - 1;
    const double magnitude = std::fmin(std::fabs(value), std::ldexp(2.0, bias()));
    const int exponent = magnitude == 0 ? 1 - bias() : std::max(std::ilogb(magnitude), 1 - bias());
    const uint32 steps = std::rint(std::ldexp(magnitude, mantissa_bits - exponent));
    return (std::signbit(value) ? sign() : 0) |
           (((exponent + bias() - 1) << mantissa_bits) + steps);
  }

  std::vector<float> all_values() const {
    std::vector<float> values(2 * sign());
    for (uint32 bits = 0; bits < values.size(); ++bits) values[bits] = decode(bits);
    return values;
  }
};

inline constexpr SmallFloat kFloat16{5, 10, true};
inline constexpr SmallFloat kBFloat16{8, 7, true};

inline const std::vector<float> kFloat16Values = kFloat16.all_values();
inline const std::vector<float> kE4M3Values = SmallFloat{4, 3, false}.all_values();
inline const std::vector<float> kE5M2Values = SmallFloat{5, 2, true}.all_values();

inline bool is_float8(Type type) { return type == Type::kE4M3 || type == Type::kE5M2; }

inline int bytes_of(Type type) {
  if (type == Type::kFloat16 || type == Type::kBFloat16) return 2;
  return type == Type::kFloat64 ? 8 : type == Type::kTFloat32 ? 4 : 1;
}

template <class T>
T element(const void* data, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

// As a tensor core reads it.
inline double decode(Type type, const void* data, int index) {
  switch (type) {
    case Type::kFloat16:
      return kFloat16Values[element<uint16>(data, index)];
    case Type::kBFloat16:
      return std::bit_cast<float>(uint32(element<uint16>(data, index)) << 16);
    case Type::kTFloat32:
      return std::bit_cast<float>(element<uint32>(data, index) & ~0x1fffu);
    case Type::kFloat64:
      return element<double>(data, index);
    case Type::kInt8:
      return element<int8>(data, index);
    case Type::kE4M3:
      return kE4M3Values[element<uint8>(data, index)];
    case Type::kE5M2:
      return kE5M2Values[element<uint8>(data, index)];
  }
  __builtin_unreachable();
}

}  // namespace jax_cutlass::emulator
