// Copies an operand into K-major order, which wgmma needs of all but 16-bit elements.
#pragma once

#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/gemm/factor_iterator.h>
#include <jax_cutlass/tile/tile_stream.h>

namespace jax_cutlass {

// Reads the problem's `a`, which is m x n and column-major, and writes its `b` row-major. The rows
// of `b` are padded with zeros to whole vectors.
template <class Source>
struct TransposeKernel {
  using Element = typename Source::Nominal;
  static constexpr int kVector = 128 / kBits<Element>;
  using Tile = Shape<8 * kVector, 128>;
  // A warp reads eight lines that are a vector apart, so the swizzle changes once a vector.
  using Shared = Swizzled<Element, Tile, ColumnMajor, 128 * kVector>;

  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = Shared::kBytes;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    using Reader = FactorIterator<Source, Tile, kThreads>;
    using Part = Shape<Tile::kRows, 8 * kVector>;
    using Writer = PredicatedTileIterator<Element, RowMajor, Part, kThreads, kVector>;
    const auto& desc = arguments.desc;
    const int thread = arch::thread_index();
    for (const auto tile : arguments.template tiles<GemmShape<Tile::kRows, Tile::kColumns, 1>>()) {
      TileLoadStream<Reader, Shared> load(
          factor_iterator<Source, Reader>(desc, 0, tile.batch, tile.origin, desc.extent()), thread);
      load.copy(arch::shared_base());
      load.commit(arch::shared_base());
      arch::sync_block();

      const auto destination = desc.b[0].template matrix<Element, RowMajor>(tile.batch);
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += Part::kColumns) {
        const Coord origin = tile.origin + Coord{0, column};
        TileStoreStream<Writer, Shared> store({destination, origin, desc.extent(), thread}, thread);
        store.copy(arch::shared_base() + column * Shared::kLineBytes);
        store.commit();
      }
      arch::sync_block();
    }
  }
};

}  // namespace jax_cutlass
