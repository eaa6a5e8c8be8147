// The two ways in which a cluster of HopperKernel learns its units. Its producers and every warp
// that works on tiles ask for turn 0, 1, 2 and so on, until they get a unit beyond the last.
#pragma once

#include <jax_cutlass/arch/barrier.h>
#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/tile/cluster.h>

namespace jax_cutlass {

// Clusters take units in a fixed turn. That costs nothing, but a cluster that has to wait for a
// multiprocessor keeps its whole share waiting too.
template <class Cluster>
struct FixedUnits {
  JC_DEVICE FixedUnits(const auto& /*schedule*/, SharedAddress) {}

  static JC_DEVICE uint32 unit_of(uint32 turn) {
    return arch::block_index() / Cluster::kCount + turn * (arch::block_count() / Cluster::kCount);
  }

  JC_DEVICE void initialize(int /*reading_warps*/) const {}
  JC_DEVICE void start() {}
  JC_DEVICE uint32 for_producer(uint32 turn) { return unit_of(turn); }
  JC_DEVICE uint32 for_warp(uint32 turn) const { return unit_of(turn); }
  JC_DEVICE void drain(uint32 /*turns*/) const {}
};

inline constexpr int kUnitSlots = 4;
// Each slot has two barriers and a word.
inline constexpr int kUnitQueueBytes = kUnitSlots * (2 * 8 + 4);

// Claims a cluster's next unit from a counter in global memory, after `turn` earlier claims.
//
// The counter must start at 0 and serve no other kernel meanwhile. Each cluster makes exactly one
// claim too many, so the number of claims is known, and the last one leaves the counter at 0 again.
// With a null counter, the units come in the fixed turn.
template <class Cluster>
JC_DEVICE uint32 claim_unit(GlobalAddress counter, uint32 units, uint32 turn) {
  const uint32 last_claim = units + arch::block_count() / Cluster::kCount - 1;
  uint32 unit = FixedUnits<Cluster>::unit_of(turn);
  if (counter != 0) unit = arch::increment_global(counter, last_claim);
  return unit;
}

// Clusters claim units as they become free, so one that starts late finds nothing left. The
// producer of the cluster's first block claims, and passes each unit on through a queue in every
// block's shared memory.
template <class Cluster>
class ClaimedUnits {
 public:
  JC_DEVICE ClaimedUnits(const auto& schedule, SharedAddress queue)
      : counter_(schedule.counter), units_(schedule.units), queue_(queue) {}

  // For the producer, before the fence that publishes the block's barriers.
  JC_DEVICE void initialize(int reading_warps) const {
#pragma unroll
    for (int slot = 0; slot < kUnitSlots; ++slot) {
      arch::barrier_init(full(slot), 1);
      // The other blocks' producers read too.
      arch::barrier_init(empty(slot), Cluster::kCount * (reading_warps + 1) - 1);
    }
  }

  // For the producer, after that fence. The first claim travels while the cluster synchronises.
  JC_DEVICE void start() {
    if (is_first_block()) claim(0);
  }

  // The next claim travels while this unit's tile loads.
  JC_DEVICE uint32 for_producer(uint32 turn) {
    if (!is_first_block()) {
      arch::barrier_wait(full(turn), parity(turn));
      return read(turn);
    }
    const uint32 unit = claimed_;
    publish(turn, unit);
    if (unit < units_) claim(turn + 1);
    return unit;
  }

  // A unit is there once the producer has started all loads of the one before.
  JC_DEVICE uint32 for_warp(uint32 turn) const {
    arch::barrier_wait(full(turn), parity(turn));
    arch::sync_warp();
    return arch::or_of_lanes(arch::elect_one() ? read(turn) : 0);
  }

  // For the producer, after so many units. The first block must outlive the others' arrivals.
  JC_DEVICE void drain(uint32 turns) const {
    if constexpr (Cluster::kCount > 1) {
      if (!is_first_block()) return;
#pragma unroll 1
      for (int ahead = 1; ahead < kUnitSlots; ++ahead) wait_until_empty(turns + ahead);
    }
  }

 private:
  static JC_DEVICE bool is_first_block() { return ClusterPlace<Cluster>::rank() == 0; }

  JC_DEVICE void claim(uint32 turn) { claimed_ = claim_unit<Cluster>(counter_, units_, turn); }

  JC_DEVICE void publish(uint32 turn, uint32 unit) const {
    wait_until_empty(turn);
#pragma unroll
    for (int rank = 1; rank < Cluster::kCount; ++rank) {
      arch::barrier_send(full(turn), rank, word(turn), unit);
    }
    arch::store_shared<4>(word(turn), {unit});
    arch::barrier_arrive(full(turn));
  }

  // The slot that says that no unit is left is never released, as the first block may be gone.
  JC_DEVICE uint32 read(uint32 turn) const {
    const uint32 unit = arch::load_shared<4>(word(turn)).word[0];
    if (unit >= units_) return unit;
    if constexpr (Cluster::kCount == 1) {
      arch::barrier_arrive(empty(turn));
    } else {
      arch::barrier_arrive_at(empty(turn), 0);
    }
    return unit;
  }

  JC_DEVICE void wait_until_empty(uint32 turn) const {
    arch::barrier_wait(empty(turn), parity(turn) ^ 1);
  }

  static JC_DEVICE uint32 slot(uint32 turn) { return turn % kUnitSlots; }
  static JC_DEVICE uint32 parity(uint32 turn) { return turn / kUnitSlots % 2; }
  JC_DEVICE SharedAddress full(uint32 turn) const { return queue_ + 8 * slot(turn); }
  JC_DEVICE SharedAddress empty(uint32 turn) const { return full(turn) + 8 * kUnitSlots; }
  JC_DEVICE SharedAddress word(uint32 turn) const {
    return queue_ + 2 * 8 * kUnitSlots + 4 * slot(turn);
  }

  GlobalAddress counter_;
  uint32 units_;
  SharedAddress queue_;
  uint32 claimed_ = 0;
};

}  // namespace jax_cutlass
