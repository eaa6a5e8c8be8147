// Turns the sizes of groups into a GroupTable.
#pragma once

#include <jax_cutlass/core/fragment.h>
#include <jax_cutlass/gemm/arguments.h>

namespace jax_cutlass {

// The problem's `a` holds `n` sizes, which divide an axis of length `m` into units `k` long. Its
// `b` is the table. Negative sizes count as zero and groups are clipped at `m`, so no sizes can
// send a later kernel out of bounds.
struct GroupTableKernel {
  static constexpr int kThreads = kWarpSize;
  static constexpr int kSharedBytes = 0;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const auto& desc = arguments.desc;
    const uint32 length = desc.m;
    const uint32 height = desc.k;
    const int groups = desc.n;
    for (const auto tile : arguments.template tiles<GemmShape<1, 1, 1>>()) {
      const auto sizes = desc.a.template matrix<int32, Strided>(tile.batch);
      const auto table = desc.b[0].template matrix<uint32, RowMajor>(tile.batch);
      uint32 indices = 0;
      uint32 units = 0;
      for (int first = 0; first < groups + 2; first += kWarpSize) {
        const int group = first + arch::lane_index();
        const int given = sizes.load({0, group}, group < groups)[0];
        const uint32 wanted = group < groups ? smaller<uint32>(larger(given, 0), length) : length;
        const uint32 start = scan(wanted, indices, length);
        const uint32 size = smaller(wanted, length - start);
        const uint32 unit_row = scan((size + height - 1) / height, units, length);
        table.store({group, 0}, start, group < groups + 2);
        table.store({group, 1}, unit_row, group < groups + 2);
      }
    }
  }

 private:
  // Returns `total` plus the values of the lower lanes, and adds all lanes' values to `total`. Sums
  // stop at `limit`.
  static JC_DEVICE uint32 scan(uint32 value, uint32& total, uint32 limit) {
    uint32 before = total;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      const uint32 other = arch::shuffle_xor(value, mask);
      if (arch::lane_index() & mask) before = smaller(before + other, limit);
      value = smaller(value + other, limit);
    }
    total = smaller(total + value, limit);
    return before;
  }
};

}  // namespace jax_cutlass
