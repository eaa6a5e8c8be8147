// The persistent, warp-specialised kernel around the `hopper` and `mixed` main loops.
#pragma once

#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/gemm/unit_sources.h>

namespace jax_cutlass {

// One warpgroup produces and two consume. If the main loop gives a tile to both, they cooperate.
// Otherwise they play ping-pong: one multiplies while the other runs its epilogue.
template <class Mainloop, class Epilogue>
class HopperKernel {
  using Ring = typename Mainloop::Ring;
  using Cluster = typename Mainloop::Cluster;
  static constexpr bool kPingPong = Mainloop::kWarpgroups == 1;
  static constexpr int kConsumerWarps = 8;
  static constexpr int kTileWarps = 4 * Mainloop::kWarpgroups;
  static constexpr int kTablesAt = Mainloop::kSharedBytes + Epilogue::shared_bytes(kConsumerWarps);
  static constexpr int kTableBytes = Ring::kStages * Mainloop::Tables::kStageBytes;
  static constexpr int kBarriersAt = kTablesAt + kTableBytes;
  static constexpr int kQueueAt = kBarriersAt + Ring::kSharedBytes;
  // The producer's spare warps that load scales, or gather a factor.
  static constexpr int kAssistingWarps = Ring::kFillingWarps + Ring::kCopyingWarps;
  static constexpr int kProducerRegisters =
      Ring::kFillingWarps > 0 ? Mainloop::kScaleRegisters : 40;

 public:
  static constexpr int kThreads = 3 * kWarpgroupSize;
  static constexpr int kSharedBytes = kQueueAt + kUnitQueueBytes;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    constexpr bool kSplitsK = Arguments::Schedule::kClusterSplits > 1;
    const int warp = arch::warp_index();
    const Ring ring(arch::shared_base() + kBarriersAt);
    using Units =
        Conditional<Arguments::Schedule::kHasCounter, ClaimedUnits<Cluster>, FixedUnits<Cluster>>;
    Units units(arguments.scheduler, arch::shared_base() + kQueueAt);
    if (warp == 0 && arch::elect_one()) {
#pragma unroll
      for (const TensorMap& map : arguments.maps) arch::tma_prefetch_map(map);
      units.initialize(kConsumerWarps + kAssistingWarps);
      if constexpr (kSplitsK) {
        Epilogue::initialize(arch::shared_base() + Mainloop::kSharedBytes, kConsumerWarps);
      }
      ring.initialize(kTileWarps);
      units.start();
    }
    if (warp == 1) arguments.scheduler.prepare();
    if constexpr (Cluster::kCount > 1 || kSplitsK) {
      arch::cluster_arrive();
      arch::cluster_wait();
    }
    arch::sync_block();

    Mainloop mainloop(arch::shared_base(), arch::shared_base() + kTablesAt, ring);
    const auto scheduler = arguments.template tiles<typename Mainloop::TileShape, Cluster>();
    if (warp < 4) {
      arch::shrink_registers<kProducerRegisters>();
      if (warp == 0) {
        if (arch::elect_one()) produce(arguments, scheduler, units, mainloop);
      } else if constexpr (kAssistingWarps > 0) {
        if (warp <= kAssistingWarps) assist(arguments, scheduler, units, mainloop);
      }
    } else {
      arch::grow_registers<252 - kProducerRegisters / 2>();
      consume(arguments, scheduler, units, mainloop, warp - 4);
    }
  }

 private:
  static JC_DEVICE void produce(const auto& arguments, const auto& scheduler, auto& units,
                                Mainloop& mainloop) {
    uint32 turn = 0;
    for (uint32 unit; (unit = units.for_producer(turn)) < scheduler.end(); ++turn) {
      mainloop.load(arguments, scheduler.tile(unit));
    }
    units.drain(turn);
    // Its peers still signal these barriers, so the block must outlive their last arrival.
    if constexpr (Cluster::kCount > 1) mainloop.drain();
  }

  static JC_DEVICE void assist(const auto& arguments, const auto& scheduler, const auto& units,
                               Mainloop& mainloop) {
    const int thread = arch::thread_index() - kWarpSize;
    for (uint32 turn = 0, unit; (unit = units.for_warp(turn)) < scheduler.end(); ++turn) {
      if constexpr (Ring::kCopyingWarps > 0) {
        mainloop.gather(arguments, scheduler.tile(unit), thread);
      } else {
        mainloop.load_scales(arguments.desc, scheduler.tile(unit), thread);
      }
    }
    if constexpr (Ring::kCopyingWarps > 0) {
      arch::copy_async_commit();
      arch::copy_async_wait<0>();
    }
  }

  static JC_DEVICE void consume(const auto& arguments, const auto& scheduler, const auto& units,
                                Mainloop& mainloop, int warp) {
    const int warpgroup = warp / 4;
    const int tile_warp = warp % kTileWarps;
    Epilogue epilogue(arguments, arch::shared_base() + Mainloop::kSharedBytes, kConsumerWarps,
                      warp);

    const auto is_own = [&](uint32 turn) { return !kPingPong || turn % 2 == warpgroup; };
    // Taking turns also keeps a warpgroup from mistaking an earlier phase of a stage for its own.
    const auto take_over = [&](uint32 turn) {
      if (kPingPong && turn > 0) arch::named_barrier_sync(1 + warpgroup, 2 * kWarpgroupSize);
    };

    uint32 turn = 0;
    for (uint32 unit = units.for_warp(0); unit < scheduler.end(); ++turn) {
      const auto tile = scheduler.tile(unit);
      if (!is_own(turn)) {
        mainloop.skip(tile);
        unit = units.for_warp(turn + 1);
        continue;
      }
      const auto place = Epilogue::place(arguments, tile, Mainloop::warp_origin(tile_warp));
      epilogue.prefetch(arguments, place);

      take_over(turn);
      typename Mainloop::Accumulators sums;
      mainloop.multiply(
          tile, tile_warp / 4, sums, [&] { epilogue.resume(arguments); },
          [&] {
            if (kPingPong) arch::named_barrier_arrive(2 - warpgroup, 2 * kWarpgroupSize);
            // The next unit is read while the tensor cores are busy.
            unit = units.for_warp(turn + 1);
          });

      epilogue.store(arguments, place, sums);
    }
    // The other warpgroup handed over before it knew that no tile was left.
    if (is_own(turn)) take_over(turn);
    epilogue.resume(arguments);
    epilogue.drain();
  }
};

}  // namespace jax_cutlass
