// The iterator with which threads read a factor from global memory, whatever its format.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/gemm/gemm_desc.h>
#include <jax_cutlass/tile/dequantizing_tile_iterator.h>

namespace jax_cutlass {

// Its vectors hold `Source::Nominal`.
template <class Source, class Tile, int Threads, int Alignment = Source::kAlignment>
using FactorIterator =
    Conditional<Source::kIsQuantized,
                DequantizingTileIterator<typename Source::Element, typename Source::Layout, Tile,
                                         Threads, Alignment, typename Source::Scaling>,
                PredicatedTileIterator<typename Source::Element, typename Source::Layout, Tile,
                                       Threads, Alignment>>;

// `factor` counts A as 0, and the Bs from 1.
template <class Source, class Iterator, class Desc>
JC_DEVICE Iterator factor_iterator(const Desc& desc, int factor,
                                   const BatchCoord<Desc::kBatchRank>& batch, Coord origin,
                                   Coord extent) {
  const auto& tensor = factor == 0 ? desc.a : desc.b[factor - 1];
  const auto values =
      tensor.template matrix<typename Source::Element, typename Source::Layout>(batch);
  if constexpr (Source::kIsQuantized) {
    return {values, scales_of<typename Source::Scaling>(desc, factor, batch), origin, extent,
            arch::thread_index()};
  } else {
    return {values, origin, extent, arch::thread_index()};
  }
}

}  // namespace jax_cutlass
