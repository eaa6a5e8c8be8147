// The one parameter of a GEMM kernel.
#pragma once

#include <jax_cutlass/gemm/gemm_desc.h>
#include <jax_cutlass/gemm/tile_scheduler.h>

namespace jax_cutlass {

// The tensor maps are those of A, of each B, and of the epilogue's tensors that TMA moves.
template <class Desc_, int Maps = 0>
struct GemmArguments {
  using Desc = Desc_;

  TensorMap maps[Maps];
  Desc desc;
  SchedulerParams scheduler;
};

template <class Desc_>
struct GemmArguments<Desc_, 0> {
  using Desc = Desc_;

  Desc desc;
  SchedulerParams scheduler;
};

}  // namespace jax_cutlass
