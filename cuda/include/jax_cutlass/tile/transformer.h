// What a stream does to data on its way through registers.
#pragma once

#include <jax_cutlass/core/fragment.h>

namespace jax_cutlass {

struct Identity {
  template <class T>
  static JC_DEVICE T apply(const T& data) {
    return data;
  }
};

// Converts a vector element by element.
template <class To>
struct Convert {
  template <class From, int Count>
  static JC_DEVICE Packed<To, Count> apply(const Packed<From, Count>& vector) {
    ValueOf<To> values[Count];
#pragma unroll
    for (int index = 0; index < Count; ++index) values[index] = ValueOf<To>(vector[index]);
    return Packed<To, Count>::from(values);
  }
};

// Tensor cores would truncate, which biases every sum towards zero.
struct RoundToTf32 {
  static JC_DEVICE uint32 apply(uint32 bits) { return arch::round_to_tf32(bit_cast<float>(bits)); }
};

// Converts two narrow elements, at the low end of each half of a register, to a pair of 16-bit
// floats. Every value converts exactly. Integers that become bfloat16 can be divided by 2^Shift on
// the way, at no cost.
template <class From, class To, int Shift = 0>
struct WidenPair {
  static constexpr bool kHalf = kSame<To, Float16>;
  static_assert(Shift == 0 || !(kHalf || kIsFloat8<From>));
  // The power of two whose mantissa counts in ones: 1024 or 128.
  static constexpr uint32 kUnits = kHalf ? 0x6400 : 0x4300 - (Shift << 7);

  // An integer that fits into that mantissa is one instruction away from its value plus kBias.
  static constexpr bool kFits = kBits<From> == 4 || (kIsNarrowInteger<From> && kHalf);
  static constexpr uint32 kSign = kIsNarrowUnsigned<From> ? 0 : 1u << (kBits<From> - 1);
  static constexpr float kBias = (kHalf ? 1024 : 128) + kSign;

  static JC_DEVICE uint32 biased(uint32 pair) {
    return arch::mask_and_flip(pair, both((1u << kBits<From>)-1), both(kUnits | kSign));
  }

  static JC_DEVICE uint32 apply(uint32 pair) {
    if constexpr (kFits) {
      return subtract(biased(pair), both(kUnits | kSign));
    } else if constexpr (kSame<From, int8>) {
      // Seven bits fit. The sign bit turns the 128 that is subtracted into 256.
      return subtract(arch::mask_and_flip(pair, both(0x7f), both(kUnits)),
                      arch::mask_and_flip(pair, both(0x80), both(kUnits)));
    } else if constexpr (kSame<From, uint8>) {
      // Here the top bit turns the 128 that is subtracted into 0.
      return subtract(arch::mask_and_flip(pair, both(0x7f), both(kUnits)),
                      (~pair >> 7 & both(1)) * kUnits);
    } else if constexpr (kSame<From, Float8E4M3>) {
      // Aligns the mantissas and corrects the exponent's bias. Only NaN carries into bit 7.
      const uint32 magnitude = pair & both(0x7f);
      const uint32 not_a_number = ((magnitude + both(1)) & both(0x80)) * 0xff;
      const uint32 bits = magnitude << (kHalf ? 7 : 4) | (pair << 8 & both(0x8000)) | not_a_number;
      return arch::fma_pair<To>(bits, both(kHalf ? 0x5c00 : 0x7b80), both(0x8000));
    } else if constexpr (kHalf) {
      return pair << 8 & both(0xff00);
    } else {
      return arch::pack_pair<To>(Format<From>::decode(pair), Format<From>::decode(pair >> 16));
    }
  }

  static JC_DEVICE uint32 subtract(uint32 a, uint32 b) {
    return arch::fma_pair<To>(b, both(kHalf ? 0xbc00 : 0xbf80), a);
  }

 private:
  static JC_CONSTEXPR uint32 both(uint32 half) { return half * 0x10001; }
};

}  // namespace jax_cutlass
