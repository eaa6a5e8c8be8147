// A thread's registers. Index them only with constants, or they move to local memory.
#pragma once

#include <jax_cutlass/core/element.h>

namespace jax_cutlass {

template <class T, int Count>
struct Fragment {
  static constexpr int kCount = Count;
  T items[Count];

  JC_DEVICE T& operator[](int index) { return items[index]; }
  JC_DEVICE const T& operator[](int index) const { return items[index]; }
};

// Consecutive elements as they lie in memory.
template <class Element, int Count>
struct Packed {
  using Value = ValueOf<Element>;
  static constexpr int kWidth = kBits<Element>;
  static constexpr int kBytes = (Count * kWidth + 7) / 8;
  Words<kBytes> words;

  JC_DEVICE Value operator[](int index) const {
    const int bit = index * kWidth;
    const uint32 word = words.word[bit / 32];
    if constexpr (kWidth == 64) {
      return Format<Element>::decode(word | uint64(words.word[bit / 32 + 1]) << 32);
    } else if constexpr (kSame<Element, BFloat16>) {
      return bit_cast<float>(index % 2 ? word & 0xffff0000 : word << 16);
    } else {
      return Format<Element>::decode(word >> bit % 32);
    }
  }

  // Rounds values[0] to values[Count - 1].
  static JC_DEVICE Packed from(const Value* values) {
    Packed packed{};
    uint32* word = packed.words.word;
    if constexpr (kIsFloat16<Element> && Count % 2 == 0) {
#pragma unroll
      for (int pair = 0; pair < Count / 2; ++pair) {
        word[pair] = arch::pack_pair<Element>(values[2 * pair], values[2 * pair + 1]);
      }
    } else {
#pragma unroll
      for (int index = 0; index < Count; ++index) {
        const int bit = index * kWidth;
        const auto bits = Format<Element>::encode(values[index]);
        word[bit / 32] |= uint32(bits) << bit % 32;
        if constexpr (kWidth == 64) word[bit / 32 + 1] = uint32(bits >> 32);
      }
    }
    return packed;
  }
};

// The most elements, up to `Limit`, that one access can move.
template <class Element, int Limit>
inline constexpr int kVectorLength = smaller(Limit, 128 / kBits<Element>);

}  // namespace jax_cutlass
