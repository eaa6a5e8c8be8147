// Ports for the operands that differ in each of a chain's steps. They travel with the factors, so
// no consumer waits for global memory.
#pragma once

#include <jax_cutlass/chain/pipeline.h>
#include <jax_cutlass/epilogue/port.h>
#include <jax_cutlass/epilogue/slice_buffer.h>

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

// One value for each column, such as a statistic in the backward pass, from such a stream.
template <class Fragments, class Factor_>
class ColumnOperand : public Port {
  using Element = typename Factor_::Element;
  using Pair = Packed<Element, 2>;

 public:
  using Factor = Factor_;

  JC_DEVICE void attach(SharedAddress run, int /*first_row*/) {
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

// A full matrix, such as a bias, from a TmaPanelStream. Its lines may run along either axis.
template <class Fragments, class Factor_>
class TileOperand : public Port {
  using Stream = typename Factor_::Stream;
  using Element = typename Stream::Element;
  using Layout = Conditional<Factor_::kAcross == Axis::kColumn, RowMajor, ColumnMajor>;
  using Panel = Swizzled<Element, Shape<Stream::kRows, Stream::kPanelColumns>, RowMajor>;
  static_assert(Factor_::kOffset % 1024 == 0, "the swizzle acts on addresses");

 public:
  using Factor = Factor_;

  JC_DEVICE void attach(SharedAddress tile, int first_row) {
    tile_ = tile;
    first_row_ = first_row;
  }

  // A slice never reaches into a second panel.
  JC_DEVICE auto read(const auto&, int slice) const {
    const Coord origin = in_stream(Fragments::slice_origin(slice) + Coord{first_row_, 0});
    const uint32 across = origin.column;
    const SharedAddress panel = tile_ + across / Stream::kPanelColumns * Stream::kPanelBytes;
    const Coord start{0, int(across % Stream::kPanelColumns)};
    return SliceBuffer<Fragments, Element, Layout>::read_from([&](Coord at) {
      return panel + origin.row * Panel::kLineBytes + Panel::offset(start + in_stream(at));
    });
  }

 private:
  static JC_DEVICE Coord in_stream(Coord at) {
    return Layout::kRowsContiguous ? at : Coord{at.column, at.row};
  }

  SharedAddress tile_;
  int first_row_;
};

}  // namespace jax_cutlass
