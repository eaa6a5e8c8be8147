// The interface between the epilogue and one of its tensors.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

// The part of the problem that a warp's accumulators cover.
template <int BatchRank>
struct Place {
  Coord origin;
  Coord extent;
  BatchCoord<BatchRank> batch;
  // As in Tile. It numbers the partial results of a reduction along M.
  int regular_row;

  // How far the matrix reaches beyond a position given from the warp's origin.
  JC_DEVICE Coord remaining(Coord from) const { return extent - origin - from; }
};

// What a port is given at each call. `map` is null unless TMA moves the tensor.
template <int BatchRank>
struct Access : Place<BatchRank> {
  const TensorDesc<BatchRank>& tensor;
  const TensorMap* map;
  // Whether the slice is known to lie inside the matrix. Its masks are then compiled away.
  bool is_inside = false;
  // Which row of the tensor each row reads, if the port gathers.
  GlobalAddress indices = 0;

  JC_DEVICE Coord remaining(Coord from) const {
    constexpr int kFar = 1 << 30;
    return is_inside ? Coord{kFar, kFar} : Place<BatchRank>::remaining(from);
  }

  template <class Element, class Layout>
  JC_DEVICE TensorRef<Element, Layout> matrix() const {
    return tensor.template matrix<Element, Layout>(this->batch);
  }
};

// A port reads one operand or writes one result for one warp, which never waits for another. Ports
// replace the steps that they need. For each tile an operand sees
//
//   prefetch, (main loop), begin, then for each slice: read, release
//
// and a result sees
//
//   begin, then for each slice: round, write, flush
//
// with the warp synchronised before each write, flush and release.
struct Port {
  static constexpr bool kUsesTma = false;
  static constexpr bool kGathers = false;
  // Shared memory for each warp. A port's share for all warps starts on a multiple of 1024 bytes.
  static constexpr int kBufferBytes = 0;
  static constexpr int kBarrierBytes = 0;
  // Registers that stay live from prefetch to begin.
  static constexpr int kPrefetchRegisters = 0;

  JC_DEVICE void attach(SharedAddress /*buffer*/, SharedAddress /*barriers*/) {}
  JC_DEVICE void prefetch(const auto& /*access*/, bool /*needed*/) {}
  JC_DEVICE void begin(const auto& /*access*/) {}
  JC_DEVICE void release(const auto& /*access*/, int /*slice*/) {}
  static JC_DEVICE auto round(const auto& values) { return values; }
  JC_DEVICE void flush(const auto& /*access*/, int /*slice*/) {}
};

}  // namespace jax_cutlass
