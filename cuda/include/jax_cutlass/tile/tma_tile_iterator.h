// Walks a matrix in TMA coordinates. The hardware guards the edges.
#pragma once

#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

template <class Layout>
class TmaTileIterator {
 public:
  JC_DEVICE TmaTileIterator() {}

  template <int BatchRank>
  JC_DEVICE TmaTileIterator(const TensorDesc<BatchRank>& tensor, const BatchCoord<BatchRank>& batch,
                            Coord origin, int planes_further = 0)
      : origin_(origin), plane_(int(tensor.batch_offset(batch)) + planes_further) {}

  // The box that starts `step` from the tile's origin.
  JC_DEVICE TmaCoord box(Coord step) const {
    const Coord at = origin_ + step;
    return Layout::kRowsContiguous ? TmaCoord{at.column, at.row, plane_}
                                   : TmaCoord{at.row, at.column, plane_};
  }

  JC_DEVICE void advance(Coord step) { origin_ = origin_ + step; }

 private:
  Coord origin_;
  int plane_;
};

}  // namespace jax_cutlass
