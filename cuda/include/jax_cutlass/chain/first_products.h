// The products whose elements a chain's program reads.
#pragma once

#include <jax_cutlass/chain/pipeline.h>
#include <jax_cutlass/gemm/accumulators.h>

namespace jax_cutlass {

// A thread's share of a warpgroup's 64 rows by `Columns`.
template <int Columns>
using ChainTile = Accumulators<float, 1, Shape<2, Columns / 4>, Shape<1, 2>, 64>;

// a @ b.T, for two ChainFactors.
template <class A, class B>
struct FirstTerm {
  static constexpr bool kReadsLateStage = B::kHolder == Holder::kLate;

  template <class Tile>
  static JC_DEVICE void issue(const auto& pipeline, int warpgroup, Tile& sums, bool accumulate) {
    using Instruction =
        arch::Wgmma<typename A::Element, typename B::Element, B::Stream::kRows, false, false>;
    const SharedAddress a = pipeline.template tile_of<A>() + warpgroup * 64 * 128;
    const SharedAddress b = pipeline.template tile_of<B>();
#pragma unroll
    for (int step = 0; step < divide_up(A::Stream::kColumns, A::Stream::kDepth); ++step) {
      Instruction::multiply(sums.row_pairs[0], A::Stream::along_rows(a, step),
                            B::Stream::along_rows(b, step), accumulate || step > 0);
    }
  }
};

// A sum of terms. The tangent of a product has two.
template <class Term, class... Others>
struct FirstProduct {
  static constexpr bool kReadsLateStage = (Term::kReadsLateStage || ... || Others::kReadsLateStage);

  static JC_DEVICE void issue(const auto& pipeline, int warpgroup, auto& sums) {
    Term::issue(pipeline, warpgroup, sums, false);
    (Others::issue(pipeline, warpgroup, sums, true), ...);
  }
};

}  // namespace jax_cutlass
