// The software pipeline of the `warp` and `simt` main loops.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/gemm/factor_iterator.h>
#include <jax_cutlass/tile/tile_stream.h>

namespace jax_cutlass {

// Two streams keep `Stages` - 1 tiles on their way into shared memory. `WarpProduct` multiplies one
// step of K from registers while it reads the next.
template <class A, class B, class StreamA, class StreamB, class WarpProduct, class TileShape_,
          class Warps, int Stages>
class MultistageMainloop {
 public:
  using TileShape = TileShape_;
  using Accumulators = typename WarpProduct::Accumulators;

 private:
  static constexpr int kProducts = Accumulators::kProducts;
  static constexpr int kBytesA = StreamA::SharedLayout::kBytes;
  static constexpr int kBytesB = StreamB::SharedLayout::kBytes;
  static constexpr int kStageBytes = kBytesA + kProducts * kBytesB;
  static constexpr int kSteps = TileShape::kK / WarpProduct::kDepth;
  static_assert(kSteps % 2 == 0 && Stages >= 2);

 public:
  static constexpr int kWarps = Warps::kCount;
  static constexpr int kSharedBytes = Stages * kStageBytes;

  static JC_DEVICE Coord warp_origin(int warp) {
    return {warp % Warps::kRows * (TileShape::kM / Warps::kRows),
            warp / Warps::kRows * (TileShape::kN / Warps::kColumns)};
  }

  template <class Desc, class Tile>
  static JC_DEVICE void multiply(const Desc& desc, const Tile& tile, int warp, Accumulators& sums) {
    Streams streams{stream<A, StreamA>(desc, 0, tile, tile.origin.row, desc.m),
                    stream<B, StreamB>(desc, 1, tile, tile.origin.column, desc.n),
                    stream<B, StreamB>(desc, kProducts, tile, tile.origin.column, desc.n)};
    const WarpProduct product(warp_origin(warp), arch::lane_index());
    const SharedAddress first = arch::shared_base();

#pragma unroll 1
    for (int stage = 0; stage < Stages - 1; ++stage) {
      streams.copy(first + stage * kStageBytes);
      streams.commit(first + stage * kStageBytes);
    }
    wait_for_stage();
    sums.clear();

    SharedAddress reading = first;
    SharedAddress writing = first + (Stages - 1) * kStageBytes;
    typename WarpProduct::Fragments even, odd;
    product.copy(reading, reading + kBytesA, 0, even);

    // Past the end of K the streams deliver zeros, so the last rounds need no special case.
#pragma unroll 1
    for (int round = divide_up(tile.k_end - tile.k_begin, TileShape::kK); round > 0; --round) {
      product.copy(reading, reading + kBytesA, 1, odd);
      streams.copy(writing);
      product.multiply(even, sums);
#pragma unroll(WarpProduct::kUnrolls ? kSteps : 1)
      for (int step = 2; step < kSteps; step += 2) {
        product.copy(reading, reading + kBytesA, step, even);
        product.multiply(odd, sums);
        product.copy(reading, reading + kBytesA, step + 1, odd);
        product.multiply(even, sums);
      }
      streams.commit(writing);
      wait_for_stage();
      writing = reading;
      reading = reading == first + (Stages - 1) * kStageBytes ? first : reading + kStageBytes;
      product.copy(reading, reading + kBytesA, 0, even);
      product.multiply(odd, sums);
    }
    arch::copy_async_wait<0>();
  }

 private:
  struct Streams {
    StreamA a;
    StreamB b;
    StreamB second_b;

    JC_DEVICE void copy(SharedAddress stage) {
      a.copy(stage);
      b.copy(stage + kBytesA);
      if constexpr (kProducts == 2) second_b.copy(stage + kBytesA + kBytesB);
    }

    JC_DEVICE void commit(SharedAddress stage) {
      a.commit(stage);
      b.commit(stage + kBytesA);
      if constexpr (kProducts == 2) second_b.commit(stage + kBytesA + kBytesB);
      arch::copy_async_commit();
    }
  };

  template <class Source, class Stream, class Desc, class Tile>
  static JC_DEVICE Stream stream(const Desc& desc, int factor, const Tile& tile, int row,
                                 int rows) {
    return {factor_iterator<Source, typename Stream::GlobalIterator>(
                desc, factor, tile.batch, {row, tile.k_begin}, {rows, tile.k_end}),
            arch::thread_index()};
  }

  // Also proves that every warp has read the stage that is written next.
  static JC_DEVICE void wait_for_stage() {
    arch::copy_async_wait<Stages - 2>();
    arch::sync_block();
  }
};

}  // namespace jax_cutlass
