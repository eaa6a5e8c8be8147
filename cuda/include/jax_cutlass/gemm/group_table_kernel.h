// Turns the sizes of groups into a table in global memory.
#pragma once

#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/gemm/group_table.h>

namespace jax_cutlass {

// The problem's `a` holds `n` sizes, which divide an axis of length `m` into units `k` long. Its
// `b` is the table.
struct GroupTableKernel {
  static constexpr int kThreads = kWarpSize;
  static constexpr int kSharedBytes = 0;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const auto& desc = arguments.desc;
    for (const auto tile : arguments.template tiles<GemmShape<1, 1, 1>>()) {
      const auto table = desc.b[0].template matrix<uint32, RowMajor>(tile.batch);
      GroupScan<8>(desc.n, desc.m, desc.k)
          .run(desc.a.template matrix<int32, Strided>(tile.batch), [&](int entry, Words<8> start) {
            arch::store_global(table.address({entry, 0}), start, true);
          });
    }
  }
};

}  // namespace jax_cutlass
