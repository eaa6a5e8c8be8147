// What the main loops of HopperKernel share: their place in the ring, and the loading of scales.
#pragma once

#include <jax_cutlass/arch/wgmma.h>
#include <jax_cutlass/gemm/gemm_desc.h>
#include <jax_cutlass/tile/gathering_tile_iterator.h>
#include <jax_cutlass/tile/scale_tables.h>
#include <jax_cutlass/tile/stage_ring.h>
#include <jax_cutlass/tile/wgmma_operands.h>

namespace jax_cutlass {

template <class A, class B, int Products, class TileShape_, int Warpgroups, class Cluster_,
          int Stages>
class RingMainloop {
 public:
  using TileShape = TileShape_;
  using Cluster = Cluster_;
  using Tables = ScaleTables<typename A::Scaling, typename B::Scaling, Products, TileShape>;
  using Ring = StageRing<Stages, Cluster, (Tables::kStageBytes > 0 ? kScaleLoadingWarps : 0),
                         (A::kIsGathered || B::kIsGathered ? kGatheringWarps : 0)>;
  static constexpr int kWarpgroups = Warpgroups;

  JC_DEVICE RingMainloop(SharedAddress stages, SharedAddress tables, const Ring& ring)
      : stages_(stages), tables_(tables), ring_(ring) {}

  template <class Desc, class Tile>
  JC_DEVICE void load_scales(const Desc& desc, const Tile& tile, int thread) {
    tables_.load(desc, tile, thread, ring_);
  }

  JC_DEVICE void drain() { ring_.drain(); }

  // Passes over a tile that another warpgroup multiplies.
  template <class Tile>
  JC_DEVICE void skip(const Tile& tile) {
    ring_.skip(steps(tile));
  }

 protected:
  // An empty range of K takes one step, of zeros.
  template <class Tile>
  static JC_DEVICE int steps(const Tile& tile) {
    return divide_up(tile.k_end - tile.k_begin, TileShape::kK);
  }

  SharedAddress stages_;
  Tables tables_;
  Ring ring_;
};

}  // namespace jax_cutlass
