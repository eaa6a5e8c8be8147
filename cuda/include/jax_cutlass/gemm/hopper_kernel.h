// The persistent, warp-specialised kernel around the `hopper` and `mixed` main loops.
#pragma once

#include <jax_cutlass/gemm/arguments.h>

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
  static constexpr int kScaleWarps = Ring::kFillingWarps;
  static constexpr int kProducerRegisters = kScaleWarps > 0 ? Mainloop::kScaleRegisters : 40;

 public:
  static constexpr int kThreads = 3 * kWarpgroupSize;
  static constexpr int kSharedBytes = kBarriersAt + Ring::kSharedBytes;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const int warp = arch::warp_index();
    const Ring ring(arch::shared_base() + kBarriersAt);
    if (warp == 0 && arch::elect_one()) {
#pragma unroll
      for (const TensorMap& map : arguments.maps) arch::tma_prefetch_map(map);
      ring.initialize(kTileWarps);
    }
    if constexpr (Cluster::kCount > 1) {
      arch::cluster_arrive();
      arch::cluster_wait();
    }
    arch::sync_block();

    Mainloop mainloop(arch::shared_base(), arch::shared_base() + kTablesAt, ring);
    const auto scheduler = arguments.template tiles<typename Mainloop::TileShape, Cluster>();
    if (warp < 4) {
      arch::shrink_registers<kProducerRegisters>();
      if (warp == 0 && arch::elect_one()) produce(arguments, scheduler, mainloop);
      if constexpr (kScaleWarps > 0) {
        if (warp == 0) return;
        const int thread = arch::thread_index() - kWarpSize;
        for (const auto tile : scheduler) mainloop.load_scales(arguments.desc, tile, thread);
      }
    } else {
      arch::grow_registers<252 - kProducerRegisters / 2>();
      consume(arguments, scheduler, mainloop, warp - 4);
    }
  }

 private:
  template <class Arguments, class Scheduler>
  static JC_DEVICE void produce(const Arguments& arguments, const Scheduler& scheduler,
                                Mainloop& mainloop) {
    for (const auto tile : scheduler) mainloop.load(arguments, tile);
    // Its peers still signal these barriers, so the block must outlive their last arrival.
    if constexpr (Cluster::kCount > 1) mainloop.drain();
  }

  template <class Arguments, class Scheduler>
  static JC_DEVICE void consume(const Arguments& arguments, const Scheduler& scheduler,
                                Mainloop& mainloop, int warp) {
    const int warpgroup = warp / 4;
    const int tile_warp = warp % kTileWarps;
    Epilogue epilogue(arguments, arch::shared_base() + Mainloop::kSharedBytes, kConsumerWarps,
                      warp);

    int turn = 0;
    for (auto next = scheduler.begin(); next != scheduler.end(); ++turn) {
      const auto tile = *next;
      ++next;
      if (kPingPong && turn % 2 != warpgroup) {
        mainloop.skip(tile);
        continue;
      }
      const auto place = Epilogue::place(arguments, tile, Mainloop::warp_origin(tile_warp));
      epilogue.prefetch(arguments, place);

      // Taking turns also keeps a warpgroup from mistaking an earlier phase of a stage for its own.
      if (kPingPong && turn > 0) arch::named_barrier_sync(1 + warpgroup, 2 * kWarpgroupSize);
      const bool hands_over = kPingPong && next != scheduler.end();
      typename Mainloop::Accumulators sums;
      mainloop.multiply(
          tile, tile_warp / 4, sums, [&] { epilogue.resume(arguments); },
          [&] {
            if (hands_over) arch::named_barrier_arrive(2 - warpgroup, 2 * kWarpgroupSize);
          });

      epilogue.store(arguments, place, sums);
    }
    epilogue.resume(arguments);
    epilogue.drain();
  }
};

}  // namespace jax_cutlass
