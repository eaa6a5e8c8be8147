// Streams a factor of 4 or 8 bits into shared memory, for threads to read.
#pragma once

#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/tile/tma_tile_iterator.h>

namespace jax_cutlass {

// A step loads `Count` swizzled boxes, one below the other. Its tensor map counts bytes.
template <class Element, class Layout, class Box, int Count>
class TmaBoxStream {
 public:
  using SharedLayout = Swizzled<Element, Box, Layout>;
  static constexpr int kBytes = Count * SharedLayout::kBytes;
  static_assert(SharedLayout::kLineBytes <= 128 && SharedLayout::kBytes % 1024 == 0);

  JC_DEVICE TmaBoxStream(const TensorMap& map, const TmaTileIterator<Layout>& source)
      : map_(map), source_(source) {}

  JC_DEVICE void copy(SharedAddress tile, SharedAddress barrier) {
#pragma unroll
    for (int box = 0; box < Count; ++box) {
      TmaCoord at = source_.box({box * Box::kRows, 0});
      at.inner >>= kBits<Element> == 4;
      arch::tma_load(tile + box * SharedLayout::kBytes, map_, at, barrier);
    }
    source_.advance({0, Box::kColumns});
  }

 private:
  const TensorMap& map_;
  TmaTileIterator<Layout> source_;
};

}  // namespace jax_cutlass
