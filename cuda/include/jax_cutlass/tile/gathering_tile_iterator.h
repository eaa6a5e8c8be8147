// Walks a matrix whose lines are picked from another by a vector of indices, as in `x[indices]`.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

inline constexpr int kGatheringWarps = 2;

// A tile has `Lines` lines, and moves along K. Each lane holds the index of one line in every 64,
// and eight neighbouring lanes take 128 bytes of one line at a time.
template <class Element, class Layout, int Lines>
class GatheringTileIterator {
  static constexpr int kThreads = kGatheringWarps * kWarpSize;
  static constexpr int kIndices = divide_up(Lines, kThreads);
  static constexpr int kVector = 128 / kBits<Element>;

 public:
  // In each pass a warp covers four lines.
  static constexpr int kPasses = smaller(8 * kIndices, divide_up(Lines, 4));

  // Only the elements from `low` up to `high` exist. The others read as zero.
  JC_DEVICE GatheringTileIterator(const auto& tensor, GlobalAddress indices, Coord origin,
                                  Coord low, Coord high, int thread)
      : data_(tensor.data),
        indices_(indices),
        pitch_(int(Layout::kRowsContiguous ? tensor.row_stride : tensor.column_stride)),
        thread_(thread),
        at_(by_line(origin) + Coord{thread, thread % 8 * kVector}),
        low_(by_line(low)),
        high_(by_line(high)) {
    load_indices();
  }

  // The line of the tile that this thread copies from. It may lie beyond the last.
  JC_DEVICE int line(int pass) const {
    return pass / 8 * kThreads + thread_ / kWarpSize * kWarpSize + source_lane(pass);
  }

  // That line's index, or -1. The whole warp must call it.
  JC_DEVICE int index(int pass) const { return arch::shuffle(held_[pass / 8], source_lane(pass)); }

  // This thread's 16 bytes of a line, in the 128 that start `offset` elements into the tile.
  JC_DEVICE GlobalAddress address(int index, int offset) const {
    return data_ + (int64(index) * pitch_ + at_.column + offset) * (kBits<Element> / 8);
  }

  JC_DEVICE bool valid(int index, int offset) const {
    return index >= 0 && at_.column + offset >= low_.column && at_.column + offset < high_.column;
  }

  JC_DEVICE void advance(int along_k) {
    at_ = at_ + by_line({0, along_k});
    if constexpr (!Layout::kRowsContiguous) load_indices();
  }

 private:
  // A position as its line, and its place in that line.
  static JC_DEVICE Coord by_line(Coord at) {
    return Layout::kRowsContiguous ? at : Coord{at.column, at.row};
  }

  JC_DEVICE int source_lane(int pass) const { return pass % 8 * 4 + thread_ % kWarpSize / 8; }

  JC_DEVICE void load_indices() {
#pragma unroll
    for (int each = 0; each < kIndices; ++each) {
      const int line = at_.row + each * kThreads;
      const bool exists = line >= low_.row && line < high_.row;
      const uint32 index = arch::load_global<4>(indices_ + 4 * int64(line), exists).word[0];
      held_[each] = exists ? index : ~0u;
    }
  }

  GlobalAddress data_;
  GlobalAddress indices_;
  int pitch_;
  int thread_;
  Coord at_;
  Coord low_;
  Coord high_;
  uint32 held_[kIndices];
};

}  // namespace jax_cutlass
