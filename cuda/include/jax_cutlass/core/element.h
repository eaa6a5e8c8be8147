// Element formats: their width, the C++ type that arithmetic on them uses, and the way between.
#pragma once

#include <jax_cutlass/arch/arithmetic.h>
#include <jax_cutlass/core/meta.h>

namespace jax_cutlass {

// decode() ignores the bits above the element's, and encode() clears them.
template <class Element>
struct Format {
  static constexpr int kBits = 8 * sizeof(Element);
  using Value = Element;
  using Bits = Conditional<kBits == 64, uint64, uint32>;

  static JC_DEVICE Value decode(Bits bits) {
    if constexpr (kBits >= 32) {
      return bit_cast<Value>(bits);
    } else {
      return Value(bits & ((1u << kBits) - 1));
    }
  }
  static JC_DEVICE Bits encode(Value value) {
    if constexpr (kBits >= 32) {
      return bit_cast<Bits>(value);
    } else {
      return uint32(value) & ((1u << kBits) - 1);
    }
  }
};

template <>
struct Format<Float16> {
  static constexpr int kBits = 16;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) { return arch::float16_to_float(uint16(bits)); }
  static JC_DEVICE uint32 encode(float value) { return arch::pack_pair<Float16>(value, 0); }
};

template <>
struct Format<BFloat16> {
  static constexpr int kBits = 16;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) { return bit_cast<float>(bits << 16); }
  static JC_DEVICE uint32 encode(float value) { return arch::pack_pair<BFloat16>(value, 0); }
};

// Stored as float32. Tensor cores ignore the low 13 bits.
template <>
struct Format<TFloat32> : Format<float> {};

// Rounds to nearest even. Overflow gives `Overflow`, as in JAX; the hardware would saturate.
template <int Mantissa, int Bias, uint32 Overflow>
JC_DEVICE uint32 encode_float8(float value) {
  constexpr int kDropped = 23 - Mantissa;
  constexpr uint32 kSmallestNormal = uint32(128 - Bias) << 23;
  // Adding this power of two leaves a subnormal's rounded mantissa in the low bits.
  constexpr uint32 kAligner = kSmallestNormal + (uint32(kDropped) << 23);
  const uint32 bits = bit_cast<uint32>(value);
  const uint32 magnitude = bits & 0x7fffffff;
  const uint32 subnormal =
      bit_cast<uint32>(bit_cast<float>(magnitude) + bit_cast<float>(uint32(kAligner))) - kAligner;
  const uint32 rounded = magnitude + (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  const uint32 normal = smaller((rounded >> kDropped) - ((127u - Bias) << Mantissa), Overflow);
  const uint32 number = magnitude < kSmallestNormal ? subnormal : normal;
  return (magnitude > 0x7f800000 ? 0x7f : number) | (bits >> 24 & 0x80);
}

template <>
struct Format<Float8E4M3> {
  static constexpr int kBits = 8;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) {
    // As float16 the value is 256 times too small. Only NaN carries into bit 7.
    const uint32 magnitude = bits & 0x7f;
    const uint32 half = (bits & 0x80) << 8 | (magnitude | ((magnitude + 1) & 0x80)) << 7;
    return 256 * Format<Float16>::decode(half);
  }
  static JC_DEVICE uint32 encode(float value) { return encode_float8<3, 7, 0x7f>(value); }
};

template <>
struct Format<Float8E5M2> {
  static constexpr int kBits = 8;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) { return Format<Float16>::decode(bits << 8); }
  static JC_DEVICE uint32 encode(float value) { return encode_float8<2, 15, 0x7c>(value); }
};

// Kernels only read these two.
template <>
struct Format<Float8E8M0> {
  static constexpr int kBits = 8;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) {
    // The top bit of the mantissa makes code 0 into 2^-127, and code 255 into NaN.
    const bool is_end = ((bits + 1) & 0xfe) == 0;
    return bit_cast<float>((bits & 0xff) << 23 | (is_end ? 1u << 22 : 0));
  }
};

template <>
struct Format<Float4E2M1> {
  static constexpr int kBits = 4;
  using Value = float;

  static JC_DEVICE float decode(uint32 bits) {
    // As float32 the value is 2^126 times too small.
    return 0x1p126f * bit_cast<float>((bits & 7) << 22 | (bits & 8) << 28);
  }
};

template <>
struct Format<Int4> {
  static constexpr int kBits = 4;
  using Value = int8;

  static JC_DEVICE int8 decode(uint32 bits) { return int8(int32(bits << 28) >> 28); }
  static JC_DEVICE uint32 encode(int8 value) { return value & 0xf; }
};

template <>
struct Format<UInt4> {
  static constexpr int kBits = 4;
  using Value = uint8;

  static JC_DEVICE uint8 decode(uint32 bits) { return bits & 0xf; }
  static JC_DEVICE uint32 encode(uint8 value) { return value & 0xf; }
};

template <class Element>
inline constexpr int kBits = Format<Element>::kBits;

template <class Element>
using ValueOf = typename Format<Element>::Value;

template <class Element>
inline constexpr bool kIsFloat16 = kSame<Element, Float16> || kSame<Element, BFloat16>;

template <class Element>
inline constexpr bool kIsFloat8 = kSame<Element, Float8E4M3> || kSame<Element, Float8E5M2>;

template <class Element>
inline constexpr bool kIsNarrowUnsigned = kSame<ValueOf<Element>, uint8>;

template <class Element>
inline constexpr bool kIsNarrowInteger =
    kSame<ValueOf<Element>, int8> || kIsNarrowUnsigned<Element>;

// What sums of products of this element are kept in.
template <class Element>
using AccumulatorOf = Conditional<kSame<Element, int8>, int32, ValueOf<Element>>;

// The nearest value that the format holds.
template <class Element>
JC_DEVICE ValueOf<Element> round_to(ValueOf<Element> value) {
  if constexpr (kSame<Element, BFloat16>) {
    // In the upper half of a word it is already a float.
    return bit_cast<float>(arch::pack_pair<BFloat16>(0, value));
  } else {
    return Format<Element>::decode(Format<Element>::encode(value));
  }
}

}  // namespace jax_cutlass
