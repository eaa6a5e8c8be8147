// Knows which accumulators a thread holds, and visits them in slices that fit shared memory.
#pragma once

#include <jax_cutlass/core/fragment.h>
#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

// The lanes of a warp form 8 rows of 4, and each holds runs of neighbouring rows and columns. A
// slice is a dense rectangle: one strip of the warp's rows by `SliceColumns`. Slices go down the
// strips first. Coordinates count from the warp's origin.
template <class Accumulators_, int SliceColumns>
struct FragmentIterator {
  using Accumulators = Accumulators_;
  static constexpr int kRowRun = Accumulators::kRowRun;
  static constexpr int kColumnRun = Accumulators::kColumnRun;

  // A thread's share of a slice. Its element e is in its row e / kColumns and column e % kColumns.
  static constexpr int kRows = larger(2, kRowRun);
  static constexpr int kColumns = SliceColumns / 4;
  static constexpr int kElements = kRows * kColumns;
  template <class T>
  using Values = Fragment<T, kElements>;

  using Slice = Shape<8 * kRows, SliceColumns>;
  static constexpr int kStrips = Accumulators::kRows / kRows;
  static constexpr int kSlices = kStrips * Accumulators::kColumns / kColumns;
  static constexpr int kWarpColumns = 4 * Accumulators::kColumns;
  static_assert(kColumns % kColumnRun == 0 && Accumulators::kColumns % kColumns == 0);

  // Whether ldmatrix and stmatrix deal a slice out as the accumulators are.
  static constexpr bool kMatrixOrder = kRowRun == 1 && kColumnRun == 2;

  static JC_CONSTEXPR int strip(int slice) { return slice % kStrips; }

  static JC_CONSTEXPR Coord slice_origin(int slice) {
    return {strip(slice) * Accumulators::kStripPitch, slice / kStrips * SliceColumns};
  }

  // Element e of a lane is at lane_origin(lane) + step(e) in its slice.
  static JC_CONSTEXPR Coord lane_origin(int lane) {
    return {lane / 4 * kRowRun, lane % 4 * kColumnRun};
  }
  static JC_CONSTEXPR Coord step(int element) {
    const int row = element / kColumns;
    const int column = element % kColumns;
    return {kRowRun == 1 ? 8 * row : row,
            column / kColumnRun * 4 * kColumnRun + column % kColumnRun};
  }

  static JC_DEVICE auto read(Accumulators& sums, int product, int slice, int element) {
    return sums.at(product, strip(slice) * kRows + element / kColumns,
                   slice / kStrips * kColumns + element % kColumns);
  }

  // Numbers the warps down M, given the first row of one. Four of them interleave their strips
  // where the pitch leaves room.
  static JC_CONSTEXPR int warp_row_index(uint32 row) {
    constexpr int kInterleaved = Accumulators::kStripPitch / Slice::kRows;
    constexpr int kSpan = kStrips * Accumulators::kStripPitch;
    return row / kSpan * kInterleaved + row % kSpan / Slice::kRows;
  }
};

}  // namespace jax_cutlass
