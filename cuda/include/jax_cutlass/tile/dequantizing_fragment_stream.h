// Streams narrow values from shared memory into registers of 16-bit floats, with their scales.
#pragma once

#include <jax_cutlass/tile/mma_fragment_stream.h>
#include <jax_cutlass/tile/scale_tables.h>

namespace jax_cutlass {

// A transformer for two neighbours along K, at the low end of each half of a register.
//
// It works on both halves at once. A scale or zero point that bfloat16 cannot hold takes two terms,
// so that a result is still rounded only once or twice. float16 lacks the range for a second term,
// and then goes through float32.
template <class From, class Scaling>
class DequantizePair {
  using To = typename Scaling::Dequantized;
  using Widen = WidenPair<From, To>;
  using ZeroPoint = typename Scaling::ZeroPoint;

  template <class T>
  static constexpr bool kHolds =
      kSame<T, Absent> || kSame<T, To> || kSame<T, Int4> || kSame<T, UInt4> || kSame<T, int8> ||
      kSame<T, uint8> || kIsFloat8<T>;
  static constexpr bool kHoldsScale = kHolds<typename Scaling::Scale>;
  static constexpr bool kInFloat32 = Widen::kHalf && !(kHoldsScale && kHolds<ZeroPoint>);
  // Whether the sum of the zero point and the widening's bias is exact too.
  static constexpr bool kSubtractsOnce =
      Widen::kFits && (kSame<ZeroPoint, Int4> || kSame<ZeroPoint, UInt4> ||
                       (kSame<ZeroPoint, int8> && kSame<From, UInt4>));

 public:
  JC_DEVICE DequantizePair() {}

  JC_DEVICE DequantizePair(BlockScale low, BlockScale high) : low_(low), high_(high) {
    const float bias = kSubtractsOnce ? Widen::kBias : 0;
    split(low.scale, high.scale, scale_);
    split(low.zero_point + bias, high.zero_point + bias, zero_point_);
  }

  JC_DEVICE uint32 apply(uint32 pair) const {
    if constexpr (!Scaling::kHasScale) {
      return Widen::apply(pair);
    } else if constexpr (kInFloat32) {
      const Packed<To, 2> values{{{Widen::apply(pair)}}};
      return arch::pack_pair<To>(low_.apply(values[0]), high_.apply(values[1]));
    } else {
      uint32 values = kSubtractsOnce ? Widen::biased(pair) : Widen::apply(pair);
      if constexpr (Scaling::kHasZeroPoint) values = Widen::subtract(values, zero_point_[0]);
      if constexpr (!kHolds<ZeroPoint>) values = Widen::subtract(values, zero_point_[1]);
      constexpr uint32 kMinusZeros = 0x80008000;
      const uint32 rest =
          kHoldsScale ? kMinusZeros : arch::fma_pair<To>(values, scale_[1], kMinusZeros);
      return arch::fma_pair<To>(values, scale_[0], rest);
    }
  }

 private:
  static JC_DEVICE void split(float low, float high, uint32 (&terms)[2]) {
    terms[0] = arch::pack_pair<To>(low, high);
    const Packed<To, 2> rounded{{{terms[0]}}};
    terms[1] = arch::pack_pair<To>(low - rounded[0], high - rounded[1]);
  }

  BlockScale low_{};
  BlockScale high_{};
  uint32 scale_[2] = {};
  uint32 zero_point_[2] = {};
};

// Reads `Rows` of a stage, from `first_row` of its values and `table_row` of its table. Steps must
// be committed in order, as a transformer serves for as long as its block lasts.
//
// A scale that covers all of K is left for the caller to apply to the sums, which saves a fifth of
// the instructions. An unscaled sum could overflow where the scaled one does not, so the values are
// divided by 2^kShift: 2^31 products of 8-bit integers are then no larger than the other factor.
template <class SharedLayout, class Scaling, class Table, int Rows>
class DequantizingFragmentStream {
  using Values = MmaFragmentStream<SharedLayout, typename Scaling::Dequantized, Rows, true>;
  using Transformer = DequantizePair<typename SharedLayout::Element, Scaling>;
  using Step = typename Scaling::Step;
  // Scales vary either from row to row, or from one K to the next, or more slowly than both.
  static constexpr int kSharingGroups = larger(1, smaller(Step::kRows, Rows) / 8);
  static_assert(Step::kRows == 1 || Step::kRows % 32 == 0);
  static_assert(Step::kColumns == 1 || Step::kColumns % Values::kDepth == 0);
  using Stored = typename SharedLayout::Element;
  static constexpr int kShift = 38;

 public:
  static constexpr bool kLeavesScales =
      Scaling::kHasScale && !Scaling::kHasZeroPoint && Scaling::Block::kColumns == 0 &&
      kSame<typename Scaling::Dequantized, BFloat16> && !kIsFloat8<Stored>;
  using Fragment = typename Values::Fragment;
  static constexpr int kGroups = Values::kGroups;
  static constexpr int kRun = Values::kRun;

  JC_DEVICE DequantizingFragmentStream(int first_row, int table_row, int lane)
      : values_(first_row, lane),
        offset_(Table::offset(Coord{table_row, 0} + Values::position(lane, 0, 0))) {}

  JC_DEVICE void copy(SharedAddress tile, int step, Fragment& fragment) const {
    values_.copy(tile, step, fragment);
  }

  JC_DEVICE void commit(SharedAddress table, int step, Fragment& fragment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Coord at = Values::position(0, group, half) + Coord{0, step * Values::kDepth};
        if constexpr (kLeavesScales) {
          uint32& pair = fragment.group[group][half];
          pair = WidenPair<Stored, BFloat16, kShift>::apply(pair);
          continue;
        }
        Transformer& transformer = transformers_[group / kSharingGroups];
        if (group % kSharingGroups == 0 && at.column % Step::kColumns == 0) {
          const SharedAddress own = table + offset_;
          const BlockScale low = Table::read(own + Table::offset(at));
          transformer = {
              low, Step::kColumns > 1 ? low : Table::read(own + Table::offset(at + Coord{0, 1}))};
        }
        fragment.group[group][half] = transformer.apply(fragment.group[group][half]);
      }
    }
  }

  // With kLeavesScales: the scale of the row that this lane has in a group.
  JC_DEVICE float scale(SharedAddress table, int group) const {
    return Table::read(table + offset_ + Table::offset(Values::position(0, group, 0))).scale;
  }

  // The power of two goes into whichever of the scale and the result it cannot overflow.
  static JC_DEVICE float scaled(float sum, float scale) {
    constexpr float kPower = float(1ull << kShift);
    const bool is_large = fabsf(scale) > 1;
    return sum * (is_large ? scale : scale * kPower) * (is_large ? kPower : 1.0f);
  }

 private:
  Values values_;
  uint32 offset_;
  Transformer transformers_[kGroups / kSharingGroups];
};

}  // namespace jax_cutlass
