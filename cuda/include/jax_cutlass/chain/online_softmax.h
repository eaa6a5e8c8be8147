// A softmax along the rows of a chain, one tile of columns at a time.
#pragma once

#include <jax_cutlass/epilogue/reducers.h>

namespace jax_cutlass {

// One value for each of a thread's two rows.
using RowValues = Fragment<float, 2>;

// Combines the elements that a thread holds of one row. Several chains of instructions hide each
// other's latency.
template <class Reducer, class Tile>
JC_DEVICE float fold_row(Tile& tile, int row) {
  constexpr int kChains = 4;
  float totals[kChains];
#pragma unroll
  for (int column = 0; column < Tile::kColumns; ++column) {
    float& total = totals[column % kChains];
    const float value = tile.at(0, row, column);
    total = column < kChains ? value : Reducer::combine(total, value);
  }
  return Reducer::combine(Reducer::combine(totals[0], totals[1]),
                          Reducer::combine(totals[2], totals[3]));
}

struct NoSoftmax {
  static constexpr bool kIsOnline = false;
  static constexpr bool kMayNeedClosedTiles = false;
};

// Exponentials are measured from a shift, which was once the row's greatest score. When some score
// passes it by more than `Slack`, the warp's shifts catch up, and whatever has been summed must be
// multiplied by a correction. With some slack that is rare, so most tiles need no shuffle either.
//
// `Score` has the Forms of the score. Its open form leaves out the positive factor `Scale`, which
// then costs no instruction. Closed tiles count in a row whose maximum is at most the float with
// the bits `Floor`.
template <class Fragments, class Score_, class Scale_, uint32 Floor, int Slack>
class OnlineSoftmax {
  using Tile = typename Fragments::Accumulators;
  static constexpr float kLog2E = 1.44269504f;
  // Up to here, rounding the shift after it is multiplied by kLog2E errs by less than 2^-14.
  static constexpr float kLargestRoundedShift = 512;

 public:
  using Score = Score_;
  using Scale = Scale_;
  static constexpr bool kIsOnline = true;
  static constexpr bool kMayNeedClosedTiles = Floor != 0xff800000;

  // Whether the open form can leave this scale out.
  static JC_DEVICE bool takes_scale(float scale) { return scale > 1e-30f && scale < 1e30f; }

  // Turns each element into exp(scale * element - shift).
  JC_DEVICE void exponentiate(Tile& tile, float scale) {
    bool is_low = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float own = arch::rounded_product(fold_row<Maximum<float>>(tile, row), scale);
      peaks_[row] = arch::maximum(peaks_[row], own);
      is_low &= peaks_[row] <= shifts_[row] + Slack;
    }
    has_moved_ = !arch::all_lanes(is_low);
    if (has_moved_) catch_up();

    RowValues shifts{{finite(shifts_[0]), finite(shifts_[1])}};
    if (has_large_shift_) {
      for_each(tile, [&](float& value, int row) {
        value = arch::rounded_product(value, scale) - shifts[row];
      });
      shifts = {};
      scale = 1;
    }
    const RowValues offsets{{-shifts[0] * kLog2E, -shifts[1] * kLog2E}};
    for_each(tile, [&](float& value, int row) {
      value = approximate::exp2(fmaf(value, scale * kLog2E, offsets[row]));
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) totals_[row] += fold_row<Sum<float>>(tile, row);
  }

  // Whether the latest tile moved the shifts. Only then are there corrections.
  JC_DEVICE bool has_moved() const { return has_moved_; }
  JC_DEVICE RowValues corrections() const { return corrections_; }

  // After this, the shifts are the maxima so far.
  JC_DEVICE void catch_up() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float maximum = Fragments::template reduce_row<Maximum<float>>(peaks_[row]);
      corrections_[row] = approximate::exp2((shifts_[row] - finite(maximum)) * kLog2E);
      totals_[row] *= corrections_[row];
      shifts_[row] = maximum;
    }
    const float largest = larger(fabsf(finite(shifts_[0])), fabsf(finite(shifts_[1])));
    has_large_shift_ = !arch::all_lanes(largest <= kLargestRoundedShift);
  }

  JC_DEVICE RowValues shifts() const { return shifts_; }

  // The sums of the exponentials, over all the lanes of a row.
  JC_DEVICE RowValues totals() const {
    return {{Fragments::template reduce_row<Sum<float>>(totals_[0]),
             Fragments::template reduce_row<Sum<float>>(totals_[1])}};
  }

  // Whether any row of the warp needs them. The thread's first row is `rows` from the last.
  JC_DEVICE bool needs_closed_tiles(int rows) const {
    const auto is_low = [&](int row) {
      return 8 * row < rows && shifts_[row] <= bit_cast<float>(uint32(Floor));
    };
    return kMayNeedClosedTiles && !arch::all_lanes(!is_low(0) && !is_low(1));
  }

 private:
  static JC_DEVICE float finite(float shift) { return shift == math::lowest<float>() ? 0 : shift; }

  static JC_DEVICE void for_each(Tile& tile, auto function) {
#pragma unroll
    for (int index = 0; index < 2 * Tile::kColumns; ++index) {
      function(tile.row_pairs[0][index], index / 2 % 2);
    }
  }

  // The greatest scores among this thread's own elements.
  RowValues peaks_{{math::lowest<float>(), math::lowest<float>()}};
  RowValues shifts_ = peaks_;
  RowValues totals_{};
  RowValues corrections_{};
  bool has_moved_ = false;
  bool has_large_shift_ = false;
};

}  // namespace jax_cutlass
