// Writes out a quantised factor, for a product so large that it pays to convert each value once.
#pragma once

#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/gemm/factor_iterator.h>

namespace jax_cutlass {

// Reads the problem's `a`, which is m x n, and writes its `b` in the same layout.
template <class Source, class Tile>
struct DequantizeKernel {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    using Element = typename Source::Nominal;
    using Layout = typename Source::Layout;
    using Reader = FactorIterator<Source, Tile, kThreads>;
    using Writer = PredicatedTileIterator<Element, Layout, Tile, kThreads, Reader::Map::kVector>;
    const auto& desc = arguments.desc;
    const auto scheduler = arguments.template tiles<GemmShape<Tile::kRows, Tile::kColumns, 1>>();
    const auto tile = *scheduler.begin();

    typename Reader::Fragment fetched;
    factor_iterator<Source, Reader>(desc, 0, tile.batch, tile.origin, desc.extent()).load(fetched);
    typename Writer::Fragment values;
#pragma unroll
    for (int access = 0; access < fetched.kCount; ++access) values[access] = fetched[access];
    const auto destination = desc.b[0].template matrix<Element, Layout>(tile.batch);
    Writer(destination, tile.origin, desc.extent(), arch::thread_index()).store(values);
  }
};

}  // namespace jax_cutlass
