// An operand with one value for each of a chain's columns, such as the backward pass's statistics.
// It travels with the factors, so no consumer waits for global memory.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/epilogue/port.h>
#include <jax_cutlass/tile/tma_tile_iterator.h>

namespace jax_cutlass {

// Streams a run of a matrix's only row into shared memory, unswizzled.
template <class Element_, int Columns>
struct TmaVectorStream {
  using Element = Element_;
  static constexpr int kBytes = Columns * kBits<Element> / 8;

  static JC_DEVICE void copy(const TensorMap& map, const TmaTileIterator<RowMajor>& source,
                             SharedAddress run, SharedAddress barrier) {
    arch::tma_load(run, map, source.box({0, 0}), barrier);
  }
};

// The port that reads such a stream's ChainFactor.
template <class Fragments, class Factor_>
class ColumnOperand : public Port {
  using Element = typename Factor_::Element;
  using Pair = Packed<Element, 2>;

 public:
  using Factor = Factor_;

  JC_DEVICE void attach(SharedAddress run) {
    first_ = run + Fragments::lane_origin(arch::lane_index()).column / 2 * Pair::kBytes;
  }

  JC_DEVICE auto read(const auto&, int slice) const {
    typename Fragments::template Values<ValueOf<Element>> values;
#pragma unroll
    for (int column = 0; column < Fragments::kColumns; column += 2) {
      const Coord at = Fragments::slice_origin(slice) + Fragments::step(column);
      const Pair pair{arch::load_shared<Pair::kBytes>(first_ + at.column / 2 * Pair::kBytes)};
#pragma unroll
      for (int index = 0; index < 2 * Fragments::kRows; ++index) {
        values[Fragments::element_at(index / 2, column + index % 2)] = pair[index % 2];
      }
    }
    return values;
  }

 private:
  SharedAddress first_;
};

}  // namespace jax_cutlass
