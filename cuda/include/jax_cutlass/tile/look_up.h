// Transformers that look 4-bit codes up in a table of 16-bit floats, four at a time.
//
// prmt picks four bytes out of eight by four nibbles, so a table lies in registers as two planes:
// the low bytes of its entries, and the high ones. The codes are the low 16 bits of a register.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/scales.h>

namespace jax_cutlass {

// Turns four low bytes and four high ones into two pairs.
JC_DEVICE Words<8> interleave_bytes(uint32 low, uint32 high) {
  return {{arch::permute_bytes(low, high, 0x5140), arch::permute_bytes(low, high, 0x7362)}};
}

// The values of e2m1, which bfloat16 can have divided by 2^Shift. Only magnitudes need a table.
template <class To, int Shift>
class LookUpFloat4 {
 public:
  JC_DEVICE Words<8> apply(uint32 codes) const {
    const uint32 magnitudes = codes & 0x7777;
    const auto plane = [&](int byte) {
      return arch::permute_bytes_or_signs(first_[byte], bytes(4, byte), magnitudes);
    };
    // The table is negative. A code without a sign picks 0x40 here, and any other gets 0.
    const uint32 positive = arch::permute_bytes_or_signs(flags_, flags_, codes);
    return interleave_bytes(kSame<To, Float16> ? 0 : plane(0), plane(1) - 2 * positive);
  }

 private:
  static_assert(Shift == 0 || kSame<To, BFloat16>);

  // Codes 2 to 7 count in halves of a binade from 1, and code 1 is a half.
  static JC_CONSTEXPR uint32 entry(int code) {
    constexpr int kMantissa = kSame<To, Float16> ? 10 : 7;
    constexpr int kHalf = (kSame<To, Float16> ? 14 : 126 - Shift) << kMantissa;
    return 0x8000 | (code == 0 ? 0 : kHalf + (code == 1 ? 0 : code << (kMantissa - 1)));
  }

  static JC_CONSTEXPR uint32 bytes(int first, int byte) {
    uint32 word = 0;
    for (int place = 0; place < 4; ++place) {
      word |= (entry(first + place) >> 8 * byte & 0xff) << 8 * place;
    }
    return word;
  }

  // The assembler would write a constant into a fresh register before each prmt.
  static JC_DEVICE uint32 in_register(uint32 constant) {
    return arch::shuffle(arch::lane_index() == 0 ? constant : 0, 0);
  }

  uint32 first_[2] = {in_register(bytes(0, 0)), in_register(bytes(0, 1))};
  uint32 flags_ = in_register(0x40404040);
};

// A codebook that is rounded to bfloat16.
class LookUpCodebook {
 public:
  // Puts one entry into the planes in shared memory.
  static JC_DEVICE void write(SharedAddress planes, int code, float entry) {
    const uint32 bits = Format<BFloat16>::encode(entry);
    arch::store_shared(planes + code, Words<1>{{bits}});
    arch::store_shared(planes + kCodebookEntries + code, Words<1>{{bits >> 8}});
  }

  JC_DEVICE void read(SharedAddress planes) {
    low_ = arch::load_shared<kCodebookEntries>(planes);
    high_ = arch::load_shared<kCodebookEntries>(planes + kCodebookEntries);
  }

  JC_DEVICE Words<8> apply(uint32 codes) const {
    const uint32 within = codes & 0x7777;
    // Each byte comes from the second half of the table if its code's top bit is set.
    const uint32 halves = arch::mask_and_flip(codes >> 1, 0x4444, 0x3210);
    const auto pick = [&](const Words<kCodebookEntries>& plane) {
      const uint32* word = plane.word;
      return arch::permute_bytes_or_signs(arch::permute_bytes_or_signs(word[0], word[1], within),
                                          arch::permute_bytes_or_signs(word[2], word[3], within),
                                          halves);
    };
    return interleave_bytes(pick(low_), pick(high_));
  }

 private:
  Words<kCodebookEntries> low_{};
  Words<kCodebookEntries> high_{};
};

}  // namespace jax_cutlass
