// Streams an operand into stages of shared memory, laid out as wgmma reads them.
#pragma once

#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/tile/cluster.h>
#include <jax_cutlass/tile/tma_tile_iterator.h>
#include <jax_cutlass/tile/wgmma_operands.h>

namespace jax_cutlass {

// A stage holds `Rows` (of M or N) by 128 bytes of K, as swizzled boxes. `Blocks` blocks of a
// cluster need the same tile: each loads an equal part and multicasts it. That is whole boxes, or,
// if they do not divide evenly, a range of K in every box.
template <class Element, class Layout, int Rows, int Blocks>
class TmaLoadStream {
 public:
  static constexpr bool kKMajor = Layout::kRowsContiguous;
  static constexpr int kDepth = 1024 / kBits<Element>;
  static constexpr int kBytes = Rows * 128;
  static_assert(kKMajor || kBits<Element> == 16, "wgmma transposes only 16-bit elements");

  JC_DEVICE TmaLoadStream(const TensorMap& map, const TmaTileIterator<Layout>& source)
      : map_(map), source_(source) {}

  JC_DEVICE void copy(SharedAddress tile, SharedAddress barrier, Sharers sharers) {
    const int k = kSharesBoxes ? sharers.turn * (kDepth / Blocks) : 0;
#pragma unroll
    for (int first = 0; first < kBoxes; first += kSharesBoxes ? 1 : Blocks) {
      const int box = kSharesBoxes ? first : first + sharers.turn;
      const SharedAddress destination = tile + box * kBoxBytes + k * kLineBytes;
      const TmaCoord at = source_.box({box * kBoxRows, k});
      if constexpr (Blocks == 1) {
        arch::tma_load(destination, map_, at, barrier);
      } else {
        arch::tma_load_multicast(destination, map_, at, barrier, sharers.ranks);
      }
    }
    source_.advance({0, kDepth});
  }

  // The wgmma descriptor of a stage's tile.
  static JC_DEVICE uint64 descriptor(SharedAddress tile) {
    return matrix_descriptor<kKMajor, kLineBytes, kBoxBytes>(tile);
  }

  // What to add to it to start at `row` and at the instruction's K step `step`, of four.
  static JC_CONSTEXPR uint32 descriptor_step(int row, int step) {
    return (row * 128 + step * (kKMajor ? 32 : 16 * kLineBytes)) / 16;
  }

 private:
  static constexpr int kBoxRows = kKMajor          ? Rows / Blocks
                                  : Rows % 64 == 0 ? 64
                                  : Rows % 32 == 0 ? 32
                                                   : 16;
  static constexpr int kLineBytes = kKMajor ? 128 : 2 * kBoxRows;
  static constexpr int kBoxes = Rows / kBoxRows;
  static constexpr int kBoxBytes = kBoxRows * 128;
  static constexpr bool kSharesBoxes = kBoxes % Blocks != 0;
  static_assert(kBoxes * kBoxRows == Rows && kBoxRows % 8 == 0, "a swizzle spans eight lines");

  const TensorMap& map_;
  TmaTileIterator<Layout> source_;
};

}  // namespace jax_cutlass
