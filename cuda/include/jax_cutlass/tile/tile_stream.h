// Streams move tiles between global and shared memory. copy() starts a move, and commit() finishes
// it; what runs between the two hides the latency.
#pragma once

#include <jax_cutlass/tile/predicated_tile_iterator.h>
#include <jax_cutlass/tile/shared_tile_iterator.h>
#include <jax_cutlass/tile/transformer.h>

namespace jax_cutlass {

// Global to shared memory through registers, where the transformer applies.
template <class Iterator, class SharedLayout_, class Transformer = Identity>
class TileLoadStream {
 public:
  using GlobalIterator = Iterator;
  using SharedLayout = SharedLayout_;

  JC_DEVICE TileLoadStream(const Iterator& source, int thread)
      : source_(source), destination_(thread) {}

  JC_DEVICE void copy(SharedAddress) {
    source_.load(fetched_);
    source_.advance();
  }

  JC_DEVICE void commit(SharedAddress tile) const {
    typename Destination::Fragment transformed;
#pragma unroll
    for (int access = 0; access < fetched_.kCount; ++access) {
      transformed[access] = Transformer::apply(fetched_[access]);
    }
    destination_.store(tile, transformed);
  }

 private:
  using Destination = SharedTileIterator<SharedLayout, typename Iterator::Map>;

  Iterator source_;
  Destination destination_;
  typename Iterator::Fragment fetched_;
};

// Global to shared memory by cp.async, for vectors of four bytes or more. The caller commits and
// waits for the group, which several streams share.
template <class Iterator, class SharedLayout_>
class AsyncTileLoadStream {
 public:
  using GlobalIterator = Iterator;
  using SharedLayout = SharedLayout_;

  JC_DEVICE AsyncTileLoadStream(const Iterator& source, int thread)
      : source_(source), destination_(thread) {}

  JC_DEVICE void copy(SharedAddress tile) {
    if (destination_.active()) {
#pragma unroll
      for (int access = 0; access < Iterator::Map::kAccesses; ++access) {
        arch::copy_async<Iterator::Vector::kBytes>(destination_.address(tile, access),
                                                   source_.address(access), source_.valid(access));
      }
    }
    source_.advance();
  }

  JC_DEVICE void commit(SharedAddress) const {}

 private:
  Iterator source_;
  SharedTileIterator<SharedLayout, typename Iterator::Map> destination_;
};

// Shared to global memory through registers.
template <class Iterator, class SharedLayout>
class TileStoreStream {
 public:
  JC_DEVICE TileStoreStream(const Iterator& destination, int thread)
      : source_(thread), destination_(destination) {}

  JC_DEVICE void copy(SharedAddress tile) { source_.load(tile, fetched_); }
  JC_DEVICE void commit() const { destination_.store(fetched_); }

 private:
  SharedTileIterator<SharedLayout, typename Iterator::Map> source_;
  Iterator destination_;
  typename Iterator::Fragment fetched_{};
};

}  // namespace jax_cutlass
