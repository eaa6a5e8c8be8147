// Streams tiles of a narrow matrix into shared memory, where wgmma can read them along either axis.
#pragma once

#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/tile/tma_tile_iterator.h>
#include <jax_cutlass/tile/wgmma_operands.h>

namespace jax_cutlass {

// A row-major tile lies as swizzled panels, each with 128 bytes of every row. A product may sum
// along the rows of the tile, as q @ k.T does with k, or down its columns, as p @ v does with v.
template <class Element_, int Rows, int Columns>
struct TmaPanelStream {
  using Element = Element_;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kPanelColumns = 1024 / kBits<Element>;
  static constexpr int kPanels = divide_up(Columns, kPanelColumns);
  static constexpr int kPanelBytes = Rows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;
  // How many terms one instruction sums.
  static constexpr int kDepth = kPanelColumns / 4;
  static_assert(Rows % 8 == 0, "a swizzle spans eight lines");

  static JC_DEVICE void copy(const TensorMap& map, const TmaTileIterator<RowMajor>& source,
                             SharedAddress tile, SharedAddress barrier) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const TmaCoord at = source.box({0, panel * kPanelColumns});
      arch::tma_load(tile + panel * kPanelBytes, map, at, barrier);
    }
  }

  // The descriptor for instruction `step` of a sum along the rows.
  static JC_DEVICE uint64 along_rows(SharedAddress tile, int step) {
    return moved_descriptor(matrix_descriptor<true, 128, kPanelBytes>(tile),
                            (step / 4 * kPanelBytes + step % 4 * 32) / 16);
  }

  // The descriptor for instruction `step` of a sum down the columns.
  static JC_DEVICE uint64 down_columns(SharedAddress tile, int step) {
    static_assert(kBits<Element> == 16, "wgmma transposes only 16-bit elements");
    return moved_descriptor(matrix_descriptor<false, 128, kPanelBytes>(tile),
                            step * kDepth * 128 / 16);
  }
};

}  // namespace jax_cutlass
