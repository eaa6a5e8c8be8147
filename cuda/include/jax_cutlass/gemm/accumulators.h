// A thread's share of a tile's sums.
#pragma once

#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

// Each thread holds `Held` rows by columns of each product. They lie in the tile in runs of `Runs`
// neighbours, and a warp's strips of rows start `StripPitch` rows apart: see FragmentIterator.
template <class T, int Products, class Held, class Runs,
          int StripPitch = larger(16, 8 * Runs::kRows)>
struct Accumulators {
  using Value = T;
  static constexpr int kProducts = Products;
  static constexpr int kRows = Held::kRows;
  static constexpr int kColumns = Held::kColumns;
  static constexpr int kRowRun = Runs::kRows;
  static constexpr int kColumnRun = Runs::kColumns;
  static constexpr int kStripPitch = StripPitch;

  // Each pair of rows is in the order of a wgmma's registers.
  T row_pairs[kRows / 2][2 * Products * kColumns];

  JC_DEVICE T& at(int product, int row, int column) {
    return row_pairs[row / 2][(product * kColumns + column) / 2 * 4 + row % 2 * 2 + column % 2];
  }

  JC_DEVICE void clear() {
#pragma unroll
    for (auto& pair : row_pairs) {
#pragma unroll
      for (T& value : pair) value = 0;
    }
  }
};

}  // namespace jax_cutlass
