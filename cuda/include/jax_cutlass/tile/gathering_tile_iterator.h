// Walks a matrix whose lines are picked from another by a vector of indices, as in `x[indices]`.
#pragma once

#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

inline constexpr int kGatheringWarps = 3;

// A tile has `Lines` lines, and moves along K. Eight neighbouring threads take 128 bytes of one
// line in each pass. So few threads keep up with the tensor cores only if an address is cheap. Each
// therefore holds the indices of all its lines, and counts vectors of 16 bytes in 32 bits.
template <class Element, class Layout, int Lines>
class GatheringTileIterator {
  static constexpr int kBytes = kBits<Element> / 8;
  static constexpr int kVector = 16 / kBytes;

 public:
  static constexpr int kLinesInAPass = kGatheringWarps * kWarpSize / 8;
  static constexpr int kPasses = divide_up(Lines, kLinesInAPass);

  // Along K, elements from `low` up to `high` exist, and the others read as zero. Rows from `high`
  // on are not wanted at all.
  JC_DEVICE GatheringTileIterator(const auto& tensor, GlobalAddress indices, Coord origin, int low,
                                  Coord high, int thread)
      : pitch_(uint32(Layout::kRowsContiguous ? tensor.row_stride : tensor.column_stride) /
               kVector),
        at_(by_line(origin) + Coord{thread / 8, thread % 8 * kVector}),
        low_(low),
        high_(by_line(high)),
        data_(tensor.data),
        indices_(indices + 4 * int64(at_.row)) {
    load(held_);
  }

  // Before a step's passes. Along K, the next step's indices then travel while this one is copied.
  JC_DEVICE void prefetch() {
    if constexpr (!Layout::kRowsContiguous) {
      at_.row += Lines;
      indices_ += 4 * Lines;
      load(next_);
    }
  }

  // This thread's 16 bytes of a line, in the 128 that start `offset` elements into the tile.
  JC_DEVICE GlobalAddress address(int pass, int offset) const {
    const uint32 vector = held_[pass] * pitch_ + uint32(at_.column) / kVector;
    return data_ + 16 * uint64(vector) + offset * kBytes;
  }

  // When decoding, most of a tile's rows lie beyond its group.
  JC_DEVICE bool is_wanted(int pass) const {
    return !Layout::kRowsContiguous || held_[pass] != kNone;
  }

  JC_DEVICE bool valid(int pass, int offset) const {
    const bool is_inside = at_.column + offset < high_.column;
    return is_inside && (Layout::kRowsContiguous ? at_.column >= low_ : held_[pass] != kNone);
  }

  JC_DEVICE void advance(int along_k) {
    if constexpr (Layout::kRowsContiguous) {
      at_.column += along_k;
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) held_[pass] = next_[pass];
    }
  }

 private:
  static constexpr uint32 kNone = ~0u;

  // A position as its line, and its place in that line.
  static JC_DEVICE Coord by_line(Coord at) {
    return Layout::kRowsContiguous ? at : Coord{at.column, at.row};
  }

  JC_DEVICE void load(uint32 (&indices)[kPasses]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int step = pass * kLinesInAPass;
      const bool exists =
          step < high_.row - at_.row && (Layout::kRowsContiguous || step >= low_ - at_.row);
      const uint32 index = arch::load_global<4>(indices_ + 4 * step, exists).word[0];
      indices[pass] = exists ? index : kNone;
    }
  }

  uint32 pitch_;
  Coord at_;
  int low_;
  Coord high_;
  GlobalAddress data_;
  GlobalAddress indices_;
  uint32 held_[kPasses];
  uint32 next_[kPasses];
};

}  // namespace jax_cutlass
