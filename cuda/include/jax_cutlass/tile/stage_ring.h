// The barriers of a ring of shared-memory stages between a TMA producer and its consumers.
#pragma once

#include <jax_cutlass/arch/barrier.h>
#include <jax_cutlass/tile/cluster.h>

namespace jax_cutlass {

// A stage is full once its bytes have landed, and empty once it has been released by every
// consuming warp of every block that this block's multicasts write to. Each thread keeps its own
// position.
//
// `FillingWarps` write to each stage besides TMA. Their threads and the consumers' then all arrive
// at the block's barriers. One could arrive for its warp, but the assembler drops the warp's
// barrier before that, and racecheck then sees a race.
//
// `CopyingWarps` write with cp.async instead, and only wgmma reads what they write.
template <int Stages, class Cluster, int FillingWarps, int CopyingWarps = 0>
class StageRing {
  using Place = ClusterPlace<Cluster>;

 public:
  static constexpr int kStages = Stages;
  static constexpr int kFillingWarps = FillingWarps;
  static constexpr int kCopyingWarps = CopyingWarps;
  static constexpr int kSharedBytes = 2 * 8 * Stages;

  JC_DEVICE explicit StageRing(SharedAddress barriers) : barriers_(barriers) {}

  // For one thread, before the cluster synchronises.
  JC_DEVICE void initialize(int consumer_warps) const {
    constexpr int kArrivals = Place::kPeers - 1 + (FillingWarps > 0 ? kWarpSize : 1);
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      arch::barrier_init(full(stage), 1 + (FillingWarps + CopyingWarps) * kWarpSize);
      arch::barrier_init(empty(stage), consumer_warps * kArrivals);
    }
    arch::fence_barrier_init();
  }

  JC_DEVICE int stage() const { return stage_; }

  JC_DEVICE void advance() {
    if (++stage_ == Stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  JC_DEVICE void skip(uint32 stages) {
    const uint32 position = stage_ + stages;
    stage_ = position % Stages;
    parity_ ^= position / Stages & 1;
  }

  // Waits for the stage to be empty, and returns the barrier that its loads must signal.
  JC_DEVICE SharedAddress acquire(int bytes) const {
    wait_until_empty();
    arch::barrier_arrive_expecting(full(stage_), bytes);
    return full(stage_);
  }

  JC_DEVICE void wait_until_empty() const { arch::barrier_wait(empty(stage_), parity_ ^ 1); }

  // For each thread that has written its part of the stage.
  JC_DEVICE void fill() const { arch::barrier_arrive(full(stage_)); }

  // For each thread that has started its copies into the stage.
  JC_DEVICE void fill_when_copied() const { arch::barrier_arrive_when_copied(full(stage_)); }

  // Waits for every stage's last release.
  JC_DEVICE void drain() {
    for (int count = 0; count < Stages; ++count) {
      wait_until_empty();
      advance();
    }
  }

  JC_DEVICE void wait_until_full() const { arch::barrier_wait(full(stage_), parity_); }

  // If so, the next stage needs no wait.
  JC_DEVICE bool next_is_full() const {
    StageRing next = *this;
    next.advance();
    return arch::barrier_test(full(next.stage_), next.parity_);
  }

  // For a whole warp.
  JC_DEVICE void release(int stage) const {
    const int lane = arch::lane_index();
    if constexpr (FillingWarps > 0) {
      arch::barrier_arrive(empty(stage));
      if (Place::kPeers > 1 && lane < Place::kPeers && Place::peer(lane) != int(Place::rank())) {
        arch::barrier_arrive_at(empty(stage), Place::peer(lane));
      }
    } else if constexpr (Place::kPeers == 1) {
      if (lane == 0) arch::barrier_arrive(empty(stage));
    } else {
      if (lane < Place::kPeers) arch::barrier_arrive_at(empty(stage), Place::peer(lane));
    }
  }

 private:
  JC_DEVICE SharedAddress full(int stage) const { return barriers_ + 8 * stage; }
  JC_DEVICE SharedAddress empty(int stage) const { return barriers_ + 8 * (Stages + stage); }

  SharedAddress barriers_;
  int stage_ = 0;
  uint32 parity_ = 0;
};

}  // namespace jax_cutlass
