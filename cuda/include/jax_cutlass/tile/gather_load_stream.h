// Streams a gathered operand into stages of shared memory, laid out as TmaLoadStream leaves them.
//
// TMA would need an instruction for each line. So the spare warps of the producer use cp.async.
#pragma once

#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/tile/gathering_tile_iterator.h>

namespace jax_cutlass {

// A stage holds `Rows` (of M or N) by 128 bytes of K. If the lines run along K, the indices pick
// rows. Otherwise they pick the places along K, and the stage is a box for each 64 rows.
template <class Element, class Layout, int Rows>
class GatherLoadStream {
  static_assert(kBits<Element> == 16 && (Layout::kRowsContiguous || Rows % 64 == 0));
  static constexpr int kWidth = 64;
  static constexpr int kLines = Layout::kRowsContiguous ? Rows : kWidth;
  static constexpr int kBoxes = Layout::kRowsContiguous ? 1 : Rows / kWidth;
  using Box = Swizzled<Element, Shape<kLines, kWidth>, RowMajor>;

 public:
  using Iterator = GatheringTileIterator<Element, Layout, kLines>;

  JC_DEVICE GatherLoadStream(const Iterator& source, int thread)
      : source_(source), line_(thread / 8), offset_(Box::offset({line_, thread % 8 * 8})) {}

  JC_DEVICE void copy(SharedAddress tile) {
    source_.prefetch();
#pragma unroll
    for (int pass = 0; pass < Iterator::kPasses; ++pass) {
      const int step = pass * Iterator::kLinesInAPass;
      if (step + Iterator::kLinesInAPass > kLines && step + line_ >= kLines) break;
      if (!source_.is_wanted(pass)) continue;
      // Four lines further on, the swizzle differs in one bit.
      const SharedAddress line = tile + (offset_ ^ step % 8 * 16) + step * 128;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        arch::copy_async<16, true>(line + box * Box::kBytes, source_.address(pass, box * kWidth),
                                   source_.valid(pass, box * kWidth));
      }
    }
    source_.advance(kWidth);
  }

 private:
  Iterator source_;
  int line_;
  uint32 offset_;
};

}  // namespace jax_cutlass
