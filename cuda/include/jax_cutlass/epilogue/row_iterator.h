// FragmentIterator's counterpart for threads that hold whole rows.
#pragma once

#include <jax_cutlass/epilogue/fragment_iterator.h>

namespace jax_cutlass {

// Lane l holds the rows l, l + 32 and so on of a warp's tile, which is all one slice. The members
// mean what they do in FragmentIterator.
template <class Accumulators_, int SliceColumns>
struct RowIterator {
  using Accumulators = Accumulators_;
  static_assert(SliceColumns == Accumulators::kColumns);

  static constexpr int kRows = Accumulators::kRows;
  static constexpr int kColumns = SliceColumns;
  // The greatest power of two that divides a row.
  static constexpr int kColumnRun = kColumns & -kColumns;
  static constexpr int kElements = kRows * kColumns;
  template <class T>
  using Values = Fragment<T, kElements>;

  using Slice = Shape<kWarpSize * kRows, kColumns>;
  static constexpr int kStrips = 1;
  static constexpr int kSlices = 1;
  static constexpr int kWarpColumns = kColumns;

  static JC_CONSTEXPR int row_of(int element) { return element / kColumns; }
  static JC_CONSTEXPR int column_of(int element) { return element % kColumns; }
  static JC_CONSTEXPR int element_at(int row, int column) { return row * kColumns + column; }

  static JC_CONSTEXPR int strip(int /*slice*/) { return 0; }
  static JC_CONSTEXPR Coord slice_origin(int /*slice*/) { return {0, 0}; }
  static JC_CONSTEXPR Coord lane_origin(int lane) { return {lane, 0}; }
  static JC_CONSTEXPR Coord step(int element) {
    return {row_of(element) * kWarpSize, column_of(element)};
  }

  static JC_DEVICE auto& at(Accumulators& sums, int product, int /*slice*/, int element) {
    return sums.values[product][row_of(element)][column_of(element)];
  }

  static JC_CONSTEXPR int warp_row_index(uint32 row) { return row / Slice::kRows; }

  template <class Reducer, class Value>
  static JC_DEVICE Value reduce_row(Value value) {
    return value;
  }
  static JC_CONSTEXPR bool leads_row(int /*lane*/) { return true; }

  template <class Reducer, class Value>
  static JC_DEVICE int reduce_columns(Value (&totals)[kColumns], int /*lane*/) {
#pragma unroll
    for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
#pragma unroll
      for (Value& total : totals) total = Reducer::combine(total, exchange(total, lane_mask));
    }
    return 0;
  }
  static constexpr int kReducedColumns = kColumns;
  static JC_CONSTEXPR bool leads_columns(int lane) { return lane == 0; }
};

}  // namespace jax_cutlass
