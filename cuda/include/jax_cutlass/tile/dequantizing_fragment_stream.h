// Streams narrow values from shared memory into registers of 16-bit floats, with their scales.
#pragma once

#include <jax_cutlass/tile/mma_fragment_stream.h>
#include <jax_cutlass/tile/scale_tables.h>

namespace jax_cutlass {

// In the place of a WidenPair, for values that a look-up has widened.
template <class To>
struct AlreadyWide : WidenPair<UInt4, To> {
  static constexpr bool kFits = false;

  static JC_DEVICE uint32 apply(uint32 pair) { return pair; }
};

// A transformer for two neighbours along K, at the low end of each half of a register.
//
// It works on both halves at once. A scale or zero point that bfloat16 cannot hold takes two terms,
// so that a result is still rounded only once or twice. float16 lacks the range for a second term,
// and then goes through float32.
template <class From, class Scaling>
class DequantizePair {
  using To = typename Scaling::Dequantized;
  using Widen = Conditional<kSame<From, To>, AlreadyWide<To>, WidenPair<From, To>>;
  using ZeroPoint = typename Scaling::ZeroPoint;

  static constexpr bool kHoldsScale = kHolds<To, typename Scaling::Scale>;
  static constexpr bool kHoldsZeroPoint = kHolds<To, ZeroPoint>;
  static constexpr bool kInFloat32 =
      Widen::kHalf && (Scaling::kHasCodebook || !(kHoldsScale && kHoldsZeroPoint));
  // Whether the sum of the zero point and the widening's bias is exact too.
  static constexpr bool kSubtractsOnce =
      Widen::kFits && (kSame<ZeroPoint, Int4> || kSame<ZeroPoint, UInt4> ||
                       (kSame<ZeroPoint, int8> && kSame<From, UInt4>));

 public:
  JC_DEVICE DequantizePair() {}

  // From a scale that is a pair of 16-bit floats already.
  JC_DEVICE explicit DequantizePair(uint32 scale) : scale_{scale, 0} {}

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
      return apply(values[0], values[1]);
    } else {
      uint32 values = kSubtractsOnce ? Widen::biased(pair) : Widen::apply(pair);
      if constexpr (Scaling::kHasZeroPoint) values = Widen::subtract(values, zero_point_[0]);
      if constexpr (!kHoldsZeroPoint) values = Widen::subtract(values, zero_point_[1]);
      constexpr uint32 kMinusZeros = 0x80008000;
      const uint32 rest =
          kHoldsScale ? kMinusZeros : arch::fma_pair<To>(values, scale_[1], kMinusZeros);
      return arch::fma_pair<To>(values, scale_[0], rest);
    }
  }

  JC_DEVICE uint32 apply(float low, float high) const {
    return arch::pack_pair<To>(low_.apply(low), high_.apply(high));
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
// divided by 2^kShift: 2^31 products of 8-bit integers are then no larger than the other factor. A
// tensor scale is left likewise, and its values are below 2^12 once they have their own scales.
template <class SharedLayout, class Scaling, class Table, int Rows>
class DequantizingFragmentStream {
  using Stored = typename SharedLayout::Element;
  using To = typename Scaling::Dequantized;
  static constexpr bool kLooksUp = kSame<Stored, Float4E2M1> || Table::kHasPlanes;
  static constexpr bool kWidensFirst = kLooksUp || Scaling::kHasTensorScale;
  using Values = MmaFragmentStream<SharedLayout, To, Rows, true, !kLooksUp>;
  using Transformer = DequantizePair<Conditional<kWidensFirst, To, Stored>, Scaling>;
  using Step = typename Scaling::Step;
  // Scales vary either from row to row, or from one K to the next, or more slowly than both.
  static constexpr int kSharingGroups = larger(1, smaller(Step::kRows, Rows) / 8);
  static_assert(Step::kRows == 1 || Step::kRows % 32 == 0);
  static_assert(Step::kColumns == 1 || Step::kColumns % Values::kDepth == 0);
  static constexpr bool kLeavesBlockScales =
      Scaling::kHasScale && !Scaling::kHasZeroPoint && !Scaling::kHasCodebook && !kWidensFirst &&
      Scaling::Block::kColumns == 0 && kSame<To, BFloat16> && !kIsFloat8<Stored>;
  // No sum of float16's products can overflow.
  static constexpr int kShift = kLeavesBlockScales ? 38 + kSame<Stored, uint8>
                                : Scaling::kHasTensorScale && kSame<To, BFloat16> ? 44
                                                                                  : 0;

 public:
  static constexpr bool kLeavesScales = kLeavesBlockScales || Scaling::kHasTensorScale;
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
    if constexpr (Table::kHasPlanes) {
      if (step == 0) look_up_.read(table + Table::kExtraAt);
    }
    if constexpr (kLooksUp) look_up(fragment);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Coord at = Values::position(0, group, half) + Coord{0, step * Values::kDepth};
        uint32& pair = fragment.group[group][half];
        if constexpr (kLeavesScales && !kLooksUp) pair = WidenPair<Stored, To, kShift>::apply(pair);
        if constexpr (kLeavesBlockScales) continue;
        Transformer& transformer = transformers_[group / kSharingGroups];
        if (group % kSharingGroups == 0 && at.column % Step::kColumns == 0) {
          transformer = transformer_at(table + offset_, at);
        }
        if constexpr (Scaling::kHasCodebook && !kLooksUp) {
          pair = transformer.apply(Table::read_extra(table, pair & 0xf),
                                   Table::read_extra(table, pair >> 16 & 0xf));
        } else {
          pair = transformer.apply(pair);
        }
      }
    }
  }

  // With kLeavesScales: the scale of the row that this lane has in a group.
  JC_DEVICE float scale(SharedAddress table, int group) const {
    if constexpr (Scaling::kHasTensorScale) return Table::read_extra(table);
    return Table::read(table + offset_ + Table::offset(Values::position(0, group, 0))).scale;
  }

  // The power of two goes into whichever of the scale and the result it cannot overflow.
  static JC_DEVICE float scaled(float sum, float scale) {
    constexpr float kPower = float(1ull << kShift);
    const bool is_large = fabsf(scale) > 1;
    return sum * (is_large ? scale : scale * kPower) * (is_large ? kPower : 1.0f);
  }

 private:
  static JC_DEVICE Transformer transformer_at(SharedAddress own, Coord at) {
    if constexpr (Table::kHasPairs) {
      return Transformer(arch::load_shared<4>(own + Table::offset(at)).word[0]);
    } else {
      const BlockScale low = Table::read(own + Table::offset(at));
      return {low, Step::kColumns > 1 ? low : Table::read(own + Table::offset(at + Coord{0, 1}))};
    }
  }

  // Each look-up takes two pairs, whose codes are first put side by side.
  JC_DEVICE void look_up(Fragment& fragment) const {
    const auto widen = [&](uint32 codes, uint32& first, uint32& second) {
      const Words<8> pairs = look_up_.apply(codes);
      first = pairs.word[0];
      second = pairs.word[1];
    };
    auto& groups = fragment.group;
#pragma unroll
    for (int index = 0; index < kGroups; ++index) {
      if constexpr (SharedLayout::kRowsContiguous) {
        auto& [first, second] = groups[index];
        widen(first + 256 * second, first, second);
      } else {
        // A pair still has the codes of the later groups of its run above its own.
        const int group = index / 4 * 4 + index % 2, half = index / 2 % 2;
        const uint32 pair = groups[group][half];
        widen((pair & 0x0f0f) | (pair >> 12 & ~0x0f0f), groups[group][half],
              groups[group + 2][half]);
      }
    }
  }

  Values values_;
  Conditional<kSame<Stored, Float4E2M1>, LookUpFloat4<To, kShift>, LookUpCodebook> look_up_;
  uint32 offset_;
  Transformer transformers_[kGroups / kSharingGroups];
};

}  // namespace jax_cutlass
