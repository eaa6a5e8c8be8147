// Knows which accumulators a thread holds, and visits them in slices that fit shared memory.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/fragment.h>
#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

// The value of the lane whose index differs from this one in the bits of `lane_mask`.
template <class T>
JC_DEVICE T exchange(T value, int lane_mask) {
  auto packed = Packed<T, 1>::from(&value);
#pragma unroll
  for (uint32& word : packed.words.word) word = arch::shuffle_xor(word, lane_mask);
  return packed[0];
}

// The lanes of a warp form 8 rows of 4, and each holds runs of neighbouring rows and columns. A
// slice is a dense rectangle: one strip of the warp's rows by `SliceColumns`. Slices go down the
// strips first. Coordinates count from the warp's origin.
template <class Accumulators_, int SliceColumns>
struct FragmentIterator {
  using Accumulators = Accumulators_;
  static constexpr int kRowRun = Accumulators::kRowRun;
  static constexpr int kColumnRun = Accumulators::kColumnRun;

  // A lane's share of a slice: kRows by kColumns elements, which need not be neighbours.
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

  // Which of a lane's own rows and columns an element is in, and the reverse.
  static JC_CONSTEXPR int row_of(int element) { return element / kColumns; }
  static JC_CONSTEXPR int column_of(int element) { return element % kColumns; }
  static JC_CONSTEXPR int element_at(int row, int column) { return row * kColumns + column; }

  static JC_CONSTEXPR int strip(int slice) { return slice % kStrips; }

  static JC_CONSTEXPR Coord slice_origin(int slice) {
    return {strip(slice) * Accumulators::kStripPitch, slice / kStrips * SliceColumns};
  }

  // Element e of a lane is at lane_origin(lane) + step(e) in its slice.
  static JC_CONSTEXPR Coord lane_origin(int lane) {
    return {lane / 4 * kRowRun, lane % 4 * kColumnRun};
  }
  static JC_CONSTEXPR Coord step(int element) {
    const int row = row_of(element);
    const int column = column_of(element);
    return {kRowRun == 1 ? 8 * row : row,
            column / kColumnRun * 4 * kColumnRun + column % kColumnRun};
  }

  static JC_DEVICE auto& at(Accumulators& sums, int product, int slice, int element) {
    return sums.at(product, strip(slice) * kRows + row_of(element),
                   slice / kStrips * kColumns + column_of(element));
  }

  // A slice of the first product.
  static JC_DEVICE auto read(Accumulators& sums, int slice) {
    Values<float> values;
#pragma unroll
    for (int element = 0; element < kElements; ++element) {
      values[element] = at(sums, 0, slice, element);
    }
    return values;
  }

  // Numbers the warps down M, given the first row of one. Four of them interleave their strips
  // where the pitch leaves room.
  static JC_CONSTEXPR int warp_row_index(uint32 row) {
    constexpr int kInterleaved = Accumulators::kStripPitch / Slice::kRows;
    constexpr int kSpan = kStrips * Accumulators::kStripPitch;
    return row / kSpan * kInterleaved + row % kSpan / Slice::kRows;
  }

  // Whether ldmatrix and stmatrix deal a slice out as the accumulators are. They move a block of
  // 16 x 16 as four matrices of 8 x 8, and a lane holds two neighbouring elements of each.
  static constexpr bool kMatrixOrder = kRowRun == 1 && kColumnRun == 2;

  static JC_CONSTEXPR int first_in_matrix(int block, int matrix) {
    return element_at(matrix % 2, 4 * block + matrix / 2 * 2);
  }

  // Where in a block the line starts whose address this lane gives to those instructions.
  static JC_CONSTEXPR Coord matrix_line(int lane, bool rows_contiguous) {
    const Coord matrix{lane / 8 % 2 * 8, lane / 16 * 8};
    return matrix + (rows_contiguous ? Coord{lane % 8, 0} : Coord{0, lane % 8});
  }

  // Combines a value over the lanes that share a row. All get the total, and one of them leads.
  template <class Reducer, class Value>
  static JC_DEVICE Value reduce_row(Value value) {
    value = Reducer::combine(value, exchange(value, 1));
    return Reducer::combine(value, exchange(value, 2));
  }
  static JC_CONSTEXPR bool leads_row(int lane) { return lane % 4 == 0; }

  // Combines a value for each column over the lanes that share those columns, and deals the totals
  // out among them. A lane is left with kReducedColumns, at the front of `totals`, which start at
  // the column that this returns. Where several lanes get the same totals, one of them leads.
  template <class Reducer, class Value>
  static JC_DEVICE int reduce_columns(Value (&totals)[kColumns], int lane) {
    return halve<Reducer, kColumns, 16>(totals, lane);
  }
  static constexpr int kReducedColumns = larger(1, kColumns / 8);
  static JC_CONSTEXPR bool leads_columns(int lane) {
    return lane / 4 % divide_up(8, kColumns) == 0;
  }

 private:
  // A lane keeps one half of its `Count` columns and gives its partner the other.
  template <class Reducer, int Count, int LaneMask, class Value>
  static JC_DEVICE int halve(Value (&totals)[kColumns], int lane) {
    if constexpr (LaneMask < 4) {
      return 0;
    } else if constexpr (Count == 1) {
      totals[0] = Reducer::combine(totals[0], exchange(totals[0], LaneMask));
      return halve<Reducer, 1, LaneMask / 2>(totals, lane);
    } else {
      const bool upper = lane & LaneMask;
#pragma unroll
      for (int index = 0; index < Count / 2; ++index) {
        const Value low = totals[index];
        const Value high = totals[index + Count / 2];
        totals[index] =
            Reducer::combine(upper ? high : low, exchange(upper ? low : high, LaneMask));
      }
      return (upper ? Count / 2 : 0) + halve<Reducer, Count / 2, LaneMask / 2>(totals, lane);
    }
  }
};

}  // namespace jax_cutlass
