// A slice in shared memory, where the accumulators' order meets memory's order.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/epilogue/fragment_iterator.h>

namespace jax_cutlass {

template <class Fragments, class Element, class Layout>
class SliceBuffer {
  // 16-bit elements move in blocks of four 8 x 8 matrices, or of two in a slice of 8 columns.
  // Others move in runs.
  static constexpr int kMatrices = Fragments::Slice::kColumns < 16 ? 2 : 4;
  static constexpr int kBlocks = Fragments::Slice::kColumns / (4 * kMatrices);
  static constexpr bool kByMatrix = Fragments::kMatrixOrder && kBits<Element> == 16;
  static constexpr int kRun =
      Layout::kRowsContiguous ? kVectorLength<Element, Fragments::kColumnRun> : 1;
  using Run = Packed<Element, kRun>;

  static constexpr bool kStoresMatrices = kByMatrix && arch::kHasStoreMatrix;
  using Piece = Conditional<kStoresMatrices, Packed<Element, 2>, Run>;
  static constexpr int kPieceElements = kStoresMatrices ? 2 : kRun;

 public:
  using Shared = Swizzled<Element, typename Fragments::Slice, Layout>;
  using Values = typename Fragments::template Values<ValueOf<Element>>;
  using Rounded = Fragment<Piece, Fragments::kElements / kPieceElements>;
  static constexpr int kBytes = Shared::kBytes;

  static JC_DEVICE Rounded round(const Values& values) {
    Rounded rounded;
#pragma unroll
    for (int piece = 0; piece < Rounded::kCount; ++piece) {
      rounded[piece] = Piece::from(&values[piece * kPieceElements]);
    }
    return rounded;
  }

  static JC_DEVICE void write(SharedAddress buffer, const Rounded& rounded) {
    if constexpr (kStoresMatrices) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Words<4 * kMatrices> words;
#pragma unroll
        for (int matrix = 0; matrix < kMatrices; ++matrix) {
          words.word[matrix] = rounded[Fragments::first_in_matrix(block, matrix) / 2].words.word[0];
        }
        arch::store_matrix<kMatrices, !Layout::kRowsContiguous>(
            buffer + Shared::offset(block_start(block)), words);
      }
    } else {
#pragma unroll
      for (int piece = 0; piece < Rounded::kCount; ++piece) {
        arch::store_shared(buffer + Shared::offset(run_start(piece * kRun)), rounded[piece].words);
      }
    }
  }

  static JC_DEVICE Values read(SharedAddress buffer) {
    return read_from([&](Coord at) { return buffer + Shared::offset(at); });
  }

  // Reads a slice that lies elsewhere. `address_of` takes a position in the slice.
  static JC_DEVICE Values read_from(auto address_of) {
    Values values;
    if constexpr (kByMatrix) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const Packed<Element, 2 * kMatrices> packed{
            arch::load_matrix<kMatrices, !Layout::kRowsContiguous>(address_of(block_start(block)))};
#pragma unroll
        for (int index = 0; index < 2 * kMatrices; ++index) {
          values[Fragments::first_in_matrix(block, index / 2) + index % 2] = packed[index];
        }
      }
    } else {
#pragma unroll
      for (int element = 0; element < Fragments::kElements; element += kRun) {
        const Run run{arch::load_shared<Run::kBytes>(address_of(run_start(element)))};
#pragma unroll
        for (int index = 0; index < kRun; ++index) values[element + index] = run[index];
      }
    }
    return values;
  }

 private:
  static JC_DEVICE Coord block_start(int block) {
    const int lane = kMatrices == 2 ? arch::lane_index() % 16 : arch::lane_index();
    return Fragments::matrix_line(lane, Layout::kRowsContiguous) + Coord{0, 16 * block};
  }

  static JC_DEVICE Coord run_start(int element) {
    return Fragments::lane_origin(arch::lane_index()) + Fragments::step(element);
  }
};

}  // namespace jax_cutlass
