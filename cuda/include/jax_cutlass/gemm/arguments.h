// The one parameter of a GEMM kernel.
#pragma once

#include <jax_cutlass/gemm/gemm_desc.h>
#include <jax_cutlass/gemm/tile_scheduler.h>

namespace jax_cutlass {

// Those of A, of each B, and of the epilogue's tensors that TMA moves.
template <int Count>
struct TensorMaps {
  TensorMap maps[Count];
};
template <>
struct TensorMaps<0> {};

template <class Desc_, int Maps = 0, class Schedule_ = SchedulerParams>
struct GemmArguments : TensorMaps<Maps> {
  using Desc = Desc_;
  using Schedule = Schedule_;
  static constexpr int kMaps = Maps;

  Desc desc;
  Schedule scheduler;

  // This block's tiles.
  template <class TileShape, class Cluster = Shape<1, 1>>
  JC_DEVICE TileScheduler<Desc, TileShape, Cluster, Schedule> tiles() const {
    return {desc, scheduler};
  }
};

}  // namespace jax_cutlass
