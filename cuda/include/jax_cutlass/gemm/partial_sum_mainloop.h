// The second half of split-K: a main loop that adds up partial products, always in the same order.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/tensor_ref.h>
#include <jax_cutlass/gemm/accumulators.h>

namespace jax_cutlass {

// The problem's `k` counts the splits. Each row of a `b` holds that row of all the partial
// products, side by side and padded to an even length.
template <class Sum, int Products, class TileShape_, int Warps>
class PartialSumMainloop {
  static constexpr int kWarpColumns = TileShape_::kN / Warps;
  static_assert(TileShape_::kM == 16);

 public:
  using TileShape = TileShape_;
  using Accumulators =
      jax_cutlass::Accumulators<Sum, Products, Shape<2, kWarpColumns / 4>, Shape<1, 2>>;
  static constexpr int kWarps = Warps;
  static constexpr int kSharedBytes = 0;

  static JC_DEVICE Coord warp_origin(int warp) { return {0, warp * kWarpColumns}; }

  template <class Desc, class Tile>
  static JC_DEVICE void multiply(const Desc& desc, const Tile& tile, int warp, Accumulators& sums) {
    const int lane = arch::lane_index();
    const Coord origin = tile.origin + warp_origin(warp) + Coord{lane / 4, lane % 4 * 2};
    const int splits = desc.k;
    sums.clear();
#pragma unroll
    for (int product = 0; product < Products; ++product) {
      const auto partials = desc.b[product].template matrix<Sum, RowMajor>(tile.batch);
      const int64 split_bytes = partials.layout.leading / splits * sizeof(Sum);
      for (int first = 0; first < splits; first += kInFlight) {
        Packed<Sum, 2> pairs[kInFlight][kPairs];
#pragma unroll
        for (int load = 0; load < kInFlight * kPairs; ++load) {
          const int split = first + load / kPairs;
          const Coord at = origin + Coord{load % 2 * 8, load % kPairs / 2 * 8};
          pairs[load / kPairs][load % kPairs] = {
              arch::load_global<2 * sizeof(Sum)>(partials.address(at) + split * split_bytes,
                                                 split < splits && at.inside(desc.extent()))};
        }
#pragma unroll
        for (int load = 0; load < kInFlight * kPairs; ++load) {
          const int pair = load % kPairs;
          sums.at(product, pair % 2, pair / 2 * 2) += pairs[load / kPairs][pair][0];
          sums.at(product, pair % 2, pair / 2 * 2 + 1) += pairs[load / kPairs][pair][1];
        }
      }
    }
  }

 private:
  static constexpr int kPairs = kWarpColumns / 4;
  static constexpr int kInFlight = TileShape::kK;
};

}  // namespace jax_cutlass
