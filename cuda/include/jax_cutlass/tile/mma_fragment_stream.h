// Streams an operand from shared memory into the registers of mma.sync.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/tile/transformer.h>

namespace jax_cutlass {

// Reads `Rows` (of M or N) by one instruction's depth of K, as groups of 8 rows with two registers
// each. `Input` is what the instruction takes, which may be wider than what is stored.
//
// ldmatrix transposes only 16-bit units, so narrower elements that are not K-major arrive kRun
// neighbouring rows to a lane. They are left there: kRun groups then share 8 * kRun rows, and the
// accumulators are permuted to match.
//
// Two narrow elements lie at the low end of each half of their register. Without `Spreads`, K-major
// ones stay side by side, as they are stored.
template <class SharedLayout, class Input, int Rows, bool IsA, bool Spreads = true>
class MmaFragmentStream {
  using Stored = typename SharedLayout::Element;
  static constexpr bool kKMajor = SharedLayout::kRowsContiguous;
  static constexpr bool kWidens = kBits<Stored> < kBits<Input>;
  static constexpr int kPerRegister = larger(1, 32 / kBits<Input>);
  using Transformer = Conditional<kWidens, WidenPair<Stored, Input>,
                                  Conditional<kSame<Input, TFloat32>, RoundToTf32, Identity>>;

 public:
  static constexpr int kDepth = 8 * kPerRegister;
  static constexpr int kGroups = Rows / 8;
  static constexpr int kRun = kKMajor ? 1 : larger(1, 16 / kBits<Stored>);
  static_assert(kGroups % larger(2, kRun) == 0);
  using Register = Conditional<kSame<Input, double>, double, uint32>;

  struct Fragment {
    Register group[kGroups][2];
  };

  JC_DEVICE MmaFragmentStream(int first_row, int lane)
      : offset_(SharedLayout::offset(Coord{first_row, 0} + lane_origin(lane))) {}

  JC_DEVICE void copy(SharedAddress tile, int step, Fragment& fragment) const {
#pragma unroll
    for (int first = 0; first < kGroups; first += larger(2, kRun)) {
      load(tile, {8 * first, step * kDepth}, fragment.group + first);
    }
  }

  // Where a lane's register `half` of a group starts, from the first row and the step's first K.
  static JC_CONSTEXPR Coord position(int lane, int group, int half) {
    return {(group / kRun * 8 + lane / 4) * kRun + group % kRun,
            half * kDepth / 2 + lane % 4 * kPerRegister};
  }

  static JC_DEVICE void commit(Fragment& fragment) {
#pragma unroll
    for (auto& group : fragment.group) {
      group[0] = Transformer::apply(group[0]);
      group[1] = Transformer::apply(group[1]);
    }
  }

 private:
  static constexpr bool kGathers = kKMajor ? kWidens || kBits<Stored> == 64 : kBits<Stored> > 16;

  // ldmatrix fills consecutive registers, and mma wants those of A and of B in different orders.
  // Any other order would cost a move for each register of each instruction.
  static JC_CONSTEXPR int group_of(int matrix) { return IsA ? matrix % 2 : matrix / 2; }
  static JC_CONSTEXPR int half_of(int matrix) { return IsA ? matrix / 2 : matrix % 2; }

  static JC_DEVICE Coord lane_origin(int lane) {
    const int matrix = lane / 8;
    const int line = lane % 8;
    if constexpr (kGathers) {
      return {lane / 4, lane % 4 * kPerRegister};
    } else if constexpr (kKMajor) {
      return {group_of(matrix) * 8 + line, half_of(matrix) * kDepth / 2};
    } else if constexpr (kWidens) {
      return {0, lane % 16};
    } else if constexpr (kRun == 1) {
      return {group_of(matrix) * 8, half_of(matrix) * 8 + line};
    } else {
      // Two matrices together give a lane four consecutive values of K.
      return {0, matrix / 2 * 16 + line / 2 * 4 + matrix % 2 * 2 + line % 2};
    }
  }

  JC_DEVICE void load(SharedAddress tile, Coord at, Register (*group)[2]) const {
    const SharedAddress address = tile + SharedLayout::moved(offset_, at);
    if constexpr (kGathers) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const Coord step{index / 2 * 8, index % 2 * kDepth / 2};
        group[index / 2][index % 2] = gather(tile + SharedLayout::moved(offset_, at + step));
      }
    } else if constexpr (kWidens) {
      const auto words = arch::load_matrix<2, true>(address);
#pragma unroll
      for (int index = 0; index < 2 * kRun; ++index) {
        group[index / 2][index % 2] = words.word[index % 2] >> index / 2 * kBits<Stored>;
      }
    } else if constexpr (kRun == 1) {
      const auto words = arch::load_matrix<4, !kKMajor>(address);
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        group[group_of(matrix)][half_of(matrix)] = words.word[matrix];
      }
    } else {
      const auto words = arch::load_matrix<4, true>(address);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32* pair = words.word + 2 * half;
        group[0][half] = arch::permute_bytes(pair[0], pair[1], 0x6420);
        group[1][half] = arch::permute_bytes(pair[0], pair[1], 0x7531);
      }
    }
  }

  static JC_DEVICE Register gather(SharedAddress address) {
    const auto words = arch::load_shared<kPerRegister * kBits<Stored> / 8>(address);
    if constexpr (kWidens && Spreads) {
      return words.word[0] | words.word[0] << (16 - kBits<Stored>)&0xffff0000;
    } else {
      return bit_cast<Register>(words);
    }
  }

  uint32 offset_;
};

}  // namespace jax_cutlass
