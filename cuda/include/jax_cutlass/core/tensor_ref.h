// Matrices in global memory.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/core/fragment.h>
#include <jax_cutlass/core/layout.h>

namespace jax_cutlass {

// One matrix: element `at` lies `start + layout(at)` elements after `data`.
template <class Element, class Layout>
struct TensorRef {
  GlobalAddress data;
  int64 start;
  Layout layout;

  JC_DEVICE GlobalAddress address(Coord at) const {
    static_assert(kBits<Element> >= 8);
    return data + (start + layout(at)) * (kBits<Element> / 8);
  }

  // The same matrix, with its coordinates counted from `at`.
  JC_DEVICE TensorRef from(Coord at) const { return {address(at), 0, layout}; }

  // Zero unless `valid`.
  JC_DEVICE Packed<Element, 1> load(Coord at, bool valid) const {
    return {arch::load_global<kBits<Element> / 8>(address(at), valid)};
  }

  JC_DEVICE void store(Coord at, ValueOf<Element> value, bool valid) const {
    arch::store_global(address(at), Packed<Element, 1>::from(&value).words, valid);
  }
};

// A batch of matrices, as the host describes it. Strides count elements, and are 0 along an axis
// that shares the data. For a tensor that TMA moves, batch strides count planes of its tensor map,
// so one map of rank three serves any number of batch axes.
template <int BatchRank>
struct TensorDesc {
  GlobalAddress data;
  int64 row_stride;
  int64 column_stride;
  int64 batch_strides[BatchRank];

  JC_DEVICE int64 batch_offset(const BatchCoord<BatchRank>& batch) const {
    int64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < BatchRank; ++axis) offset += batch.index[axis] * batch_strides[axis];
    return offset;
  }

  template <class Element, class Layout>
  JC_DEVICE TensorRef<Element, Layout> matrix(const BatchCoord<BatchRank>& batch) const {
    return {data, batch_offset(batch), Layout::from_strides(row_stride, column_stride)};
  }
};

}  // namespace jax_cutlass
