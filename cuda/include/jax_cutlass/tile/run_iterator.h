// Reads a few neighbours in a row, whatever the matrix's element, alignment and broadcasting.
#pragma once

#include <jax_cutlass/tile/predicated_tile_iterator.h>

namespace jax_cutlass {

// An `Alignment` of 0 says that the matrix has one value for each row.
template <class Element, int Alignment>
struct RunIterator {
  static constexpr int kLength = 8;
  using Reader = PredicatedTileIterator<Element, RowMajor, Shape<1, Alignment ? kLength : 1>, 1,
                                        larger(1, smaller(Alignment, kLength))>;

  template <class Tensor, class Batch>
  JC_DEVICE void load(const Tensor& tensor, const Batch& batch, Coord at, Coord extent) {
    const Coord first{at.row, Alignment ? at.column : 0};
    Reader(tensor.template matrix<Element, RowMajor>(batch), first, extent, 0).load(fetched);
  }

  JC_DEVICE ValueOf<Element> operator[](int index) const {
    constexpr int kVector = Reader::Map::kVector;
    return Alignment ? fetched[index / kVector][index % kVector] : fetched[0][0];
  }

  typename Reader::Fragment fetched;
};

}  // namespace jax_cutlass
