// An epilogue that leaves the last slices of each tile to be stored during the next one.
#pragma once

#include <jax_cutlass/epilogue/epilogue.h>

namespace jax_cutlass {

// Shared memory stages only part of a tile, and the rest must wait until TMA has taken that. Unless
// another warpgroup has a tile of its own, the tensor cores would wait too. So `Deferred` slices
// stay in registers, already rounded, and the next main loop starts at once.
template <class Epilogue, int Deferred, int BatchRank>
class DeferringEpilogue : public Epilogue {
  static constexpr int kFirst = Epilogue::kSlices - Deferred;

 public:
  using Epilogue::Epilogue;

  JC_DEVICE void store(const auto& arguments, const Place<BatchRank>& place, auto& sums) {
    this->template store_first<kFirst>(arguments, place, sums);
#pragma unroll
    for (int index = 0; index < Deferred; ++index) {
      held_[index] = Epilogue::round(this->compute(arguments, place, sums, kFirst + index));
      Epilogue::template fence<false>();
      this->release(arguments, place, kFirst + index);
    }
    place_ = place;
    is_holding_ = true;
  }

  JC_DEVICE void resume(const auto& arguments) {
    if (!is_holding_) return;
#pragma unroll
    for (int index = 0; index < Deferred; ++index) {
      this->write(arguments, place_, kFirst + index, held_[index]);
    }
    is_holding_ = false;
  }

 private:
  // These must start with values, though none is used. The assembler takes a register that is
  // written in only one place to be written before it is read, and can give `resume` the next
  // tile's.
  typename Epilogue::Rounded held_[Deferred] = {};
  Place<BatchRank> place_ = {};
  bool is_holding_ = false;
};

}  // namespace jax_cutlass
