// Clears the ends of the lines of a stage, so that a product sums over only a range of them.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/core/meta.h>

namespace jax_cutlass {

// For a warpgroup, which meets at the named `barrier`. Of each of `Rows` swizzled lines of 128
// bytes, it keeps the bytes from `begin` up to `end`.
template <int Rows>
JC_DEVICE void trim_lines(SharedAddress tile, int begin, int end, int barrier) {
  const int thread = arch::thread_index() % kWarpgroupSize;
  // A thread's lines are 16 apart, so it meets the same 16 bytes of each.
  const int first = 16 * (thread % 8 ^ thread / 8 % 8);
  const auto bytes_below = [](int count) {
    return count >= 4 ? ~0u : count <= 0 ? 0u : (1u << 8 * count) - 1;
  };
  if (first < begin || first + 16 > end) {
#pragma unroll 1
    for (int row = 0; row < Rows; row += 16) {
      const SharedAddress address = tile + row * 128 + thread * 16;
      Words<16> data = arch::load_shared<16>(address);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int at = first + 4 * word;
        data.word[word] &= bytes_below(end - at) & ~bytes_below(begin - at);
      }
      arch::store_shared(address, data);
    }
  }
  arch::fence_async_proxy();
  arch::named_barrier_sync(barrier, kWarpgroupSize);
}

}  // namespace jax_cutlass
