// The `hopper` main loop: TMA fills a ring of stages, and warpgroups multiply them with wgmma.
#pragma once

#include <jax_cutlass/gemm/accumulators.h>
#include <jax_cutlass/gemm/alternating.h>
#include <jax_cutlass/gemm/promotion.h>
#include <jax_cutlass/gemm/ring_mainloop.h>
#include <jax_cutlass/tile/gather_load_stream.h>
#include <jax_cutlass/tile/tma_load_stream.h>
#include <jax_cutlass/tile/trim.h>

namespace jax_cutlass {

// `Warpgroups` of them share the rows of each tile. TMA loads `LoadedA` and `LoadedB`
// rows. That is less than the tile if M is small: the other rows of a stage hold anything,
// and reach only sums that the epilogue drops. It is more than the tile where B's boxes overhang.
template <class A, class B, int Products, class TileShape_, int Warpgroups, class Cluster_,
          int Stages, int LoadedA = TileShape_::kM, int LoadedB = TileShape_::kN>
class HopperMainloop
    : public RingMainloop<A, B, Products, TileShape_, Warpgroups, Cluster_, Stages> {
  using Base = RingMainloop<A, B, Products, TileShape_, Warpgroups, Cluster_, Stages>;
  using Base::ring_, Base::stages_, Base::steps, Base::tables_;

 public:
  using Base::Base;
  using TileShape = TileShape_;
  using Cluster = Cluster_;

 private:
  using StreamA =
      TmaLoadStream<typename A::Element, typename A::Layout, LoadedA, Cluster::kColumns>;
  // Alternating Bs are loaded and multiplied as one.
  static constexpr int kStreamsB = B::kAlternates ? 1 : Products;
  using StreamB = TmaLoadStream<typename B::Element, typename B::Layout,
                                Products / kStreamsB * LoadedB, Cluster::kRows>;
  // One instruction reads both Bs. But in fp8, a wide pair has scratch accumulators for only one.
  static constexpr int kTurns = kIsFloat8<typename A::Element> && TileShape::kN > 96 ? Products : 1;
  static constexpr int kWidth = Products * TileShape::kN / kTurns;
  using Instruction = arch::Wgmma<typename A::Element, typename B::Element, kWidth,
                                  !StreamA::kKMajor, !StreamB::kKMajor>;
  using Sum = AccumulatorOf<typename A::Element>;

  static constexpr int kWarpgroupRows = TileShape::kM / Warpgroups;
  static constexpr int kStrips = kWarpgroupRows / 64;
  // For each strip and stage.
  static constexpr int kInstructions = 4;
  static constexpr int kLeadingInstructions = 2;
  // By then, TMA has taken what the previous tile's epilogue staged.
  static constexpr int kStartedStep = 5;
  static constexpr int kBytesA = TileShape::kM * 128;
  static constexpr int kStageBytes = kBytesA + kStreamsB * StreamB::kBytes;
  static constexpr int kTmaBytes =
      !A::kIsGathered * StreamA::kBytes + !B::kIsGathered * kStreamsB * StreamB::kBytes;
  static_assert(!A::kIsGathered || (Cluster::kColumns == 1 && !B::kIsGathered));
  static_assert(!B::kIsGathered || (Cluster::kRows == 1 && Products == 1));
  static_assert(TileShape::kK == StreamA::kDepth);
  static_assert(Products == 1 || LoadedB == TileShape::kN, "one wgmma reads both Bs");

 public:
  using Accumulators =
      jax_cutlass::Accumulators<Sum, Products, Shape<2 * kStrips, TileShape::kN / 4>, Shape<1, 2>,
                                64>;
  static constexpr int kSharedBytes = Stages * kStageBytes;
  // What it can spare for each thread that loads scales.
  static constexpr int kScaleRegisters = 56;

  // Where the rows of a warp start. Warps count from the first one that works on the tile.
  static JC_DEVICE Coord warp_origin(int warp) {
    return {warp / 4 * kWarpgroupRows + warp % 4 * 16, 0};
  }

  // For the producer's one thread.
  template <class Arguments, class Tile>
  JC_DEVICE void load(const Arguments& arguments, const Tile& tile) {
    using Schedule = typename Arguments::Schedule;
    if constexpr (Schedule::kEndsInsideK) {
      // TMA cannot stop at the end of a group. So each line of K also starts a plane of the map,
      // and the steps end with the group: what the first holds before the plane's start reads as
      // zero.
      const int k = first_k<Schedule>(tile) - tile.k_begin;
      load_steps(arguments.desc, arguments.maps, tile, k, steps(tile), tile.k_begin);
    } else if constexpr (Schedule::kFurtherTerms == 0) {
      load_steps(arguments.desc, arguments.maps, tile, tile.k_begin, steps(tile));
    } else {
      constexpr int kCount = Schedule::kFurtherTerms;
      if (tile.k_begin == tile.k_end)
        load_steps(arguments.desc, arguments.maps, tile, tile.k_begin, 1);
#pragma unroll
      for (int term = 0; term <= kCount; ++term) {
        const int start = term == 0 ? 0 : int(arguments.scheduler.term_starts[term - 1]);
        const int next = term == kCount ? tile.k_end : int(arguments.scheduler.term_starts[term]);
        const int first = larger(start, tile.k_begin);
        const int length = smaller(next, tile.k_end) - first;
        const int map = term == 0 ? 0 : Arguments::kMaps - (kCount + 1 - term) * (1 + Products);
        if (length <= 0) continue;
        load_steps(arguments.desc, arguments.maps + map, tile, first - start,
                   divide_up(length, TileShape::kK));
      }
    }
  }

  // For the threads of the warps that gather A or B.
  template <class Arguments, class Tile>
  JC_DEVICE void gather(const Arguments& arguments, const Tile& tile, int thread) {
    using Source = Conditional<A::kIsGathered, A, B>;
    using Stream = GatherLoadStream<typename Source::Element, typename Source::Layout,
                                    A::kIsGathered ? LoadedA : LoadedB>;
    const auto& desc = arguments.desc;
    const int row = A::kIsGathered ? tile.origin.row : tile.origin.column;
    Stream stream({A::kIsGathered ? desc.a : desc.b[0],
                   desc.indices[B::kIsGathered],
                   {row, first_k<typename Arguments::Schedule>(tile)},
                   {0, larger(tile.k_begin, 0)},
                   {A::kIsGathered ? tile.row_end : int(desc.n), tile.k_end},
                   thread});
#pragma unroll 1
    for (int step = steps(tile); step > 0; --step) {
      ring_.wait_until_empty();
      stream.copy(stages_ + ring_.stage() * kStageBytes + B::kIsGathered * kBytesA);
      ring_.fill_when_copied();
      ring_.advance();
    }
  }

  // Calls `started` once the tensor cores have work, and `issued` once the tile's last instruction
  // is on its way.
  template <class Tile>
  JC_DEVICE void multiply(const Tile& tile, int warpgroup, Accumulators& sums, auto started,
                          auto issued) {
    const uint64 a = StreamA::descriptor(stages_ + warpgroup * kWarpgroupRows * 128);
    const uint64 b = StreamB::descriptor(stages_ + kBytesA);
    if constexpr (kIsFloat8<typename A::Element>) {
      started();
      multiply_promoting(tile, warpgroup, a, b, sums);
      issued();
    } else {
      multiply_in_place(steps(tile), a, b, sums, started, issued);
    }
    if constexpr (B::kAlternates) {
#pragma unroll
      for (auto& strip : sums.row_pairs) separate_alternating(strip);
    }
  }

 private:
  template <class Schedule, class Tile>
  static JC_DEVICE int first_k(const Tile& tile) {
    return Schedule::kEndsInsideK ? tile.k_end - steps(tile) * TileShape::kK : tile.k_begin;
  }

  // `maps` are those of A and each B.
  template <class Desc, class Tile>
  JC_DEVICE void load_steps(const Desc& desc, const TensorMap* maps, const Tile& tile, int k,
                            int count, int planes = 0) {
    const Coord origin_b{Products / kStreamsB * tile.origin.column, k};
    StreamA a(maps[0], {desc.a, tile.batch, {tile.origin.row, k}, planes});
    StreamB b(maps[1], {desc.b[0], tile.batch, origin_b, planes});
    StreamB second_b(maps[Products], {desc.b[Products - 1], tile.batch, origin_b, planes});
    const Sharers row = ClusterPlace<Cluster>::in_row();
    const Sharers column = ClusterPlace<Cluster>::in_column();

#pragma unroll 1
    for (int step = count; step > 0; --step) {
      const SharedAddress barrier = ring_.acquire(kTmaBytes);
      const SharedAddress stage = stages_ + ring_.stage() * kStageBytes;
      if constexpr (!A::kIsGathered) a.copy(stage, barrier, row);
      if constexpr (!B::kIsGathered) b.copy(stage + kBytesA, barrier, column);
      if constexpr (kStreamsB == 2) {
        second_b.copy(stage + kBytesA + StreamB::kBytes, barrier, column);
      }
      ring_.advance();
    }
  }

  // Issuing blocks while the tensor cores are busy. So the previous stage is released after only
  // the first two of a stage's instructions, which keep them busy meanwhile.
  JC_DEVICE void multiply_in_place(int steps, uint64 a, uint64 b, Accumulators& sums, auto started,
                                   auto issued) {
    if constexpr (arch::kWgmmaNeedsClearing) sums.clear();
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      ring_.wait_until_full();
      // cp.async writes through the generic proxy, and wgmma reads through the asynchronous one.
      if constexpr (A::kIsGathered || B::kIsGathered) arch::fence_async_proxy();
      arch::wgmma_fence();
#pragma unroll
      for (int index = 0; index < kStrips * kInstructions; ++index) {
        const int strip = index / kInstructions;
        issue(sums.row_pairs[strip], a, b, strip, index % kInstructions,
              step > 0 || index % kInstructions > 0);
        if (index + 1 == kLeadingInstructions) {
          arch::wgmma_commit();
          arch::wgmma_wait<1>();
          if (step > 0) ring_.release(previous);
          arch::wgmma_fence();
        }
      }
      arch::wgmma_commit();
      if (step == steps - 1) issued();
      if (step == smaller(steps - 1, kStartedStep)) started();
      previous = ring_.stage();
      ring_.advance();
    }
    arch::wgmma_wait<0>();
    ring_.release(previous);
#pragma unroll
    for (auto& strip : sums.row_pairs) pin(strip);
  }

  // fp8 instructions keep about 14 bits of a sum, so each stage's goes into a float32 one. Where
  // the scales change within a stage, that happens more often. A warpgroup has nothing in flight
  // while it adds, so it looks at the next stage's barrier before that.
  JC_DEVICE void multiply_promoting(const auto& tile, int warpgroup, uint64 a, uint64 b,
                                    Accumulators& sums) {
    using Promoter = Promotion<typename Base::Tables, Products, TileShape>;
    constexpr int kInterval = Promoter::kDepth / 32;
    Promoter promotion(warp_origin(4 * warpgroup + arch::thread_index() / kWarpSize % 4).row);
    sums.clear();
    Sum partial[kWidth / 2];
    bool is_full = false;
#pragma unroll 1
    for (int step = 0; step < steps(tile); ++step) {
      if (!is_full) ring_.wait_until_full();
      if constexpr (A::kIsTrimmed) trim(tile, step, warpgroup);
#pragma unroll
      for (int first = 0; first < kStrips * kInstructions; first += kInterval) {
        const int strip = first / kInstructions;
        const Coord at{64 * strip, 32 * (first % kInstructions)};
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          const uint64 own = turn == 0 ? b : moved_descriptor(b, StreamB::kBytes / 16);
          pin(partial);
          arch::wgmma_fence();
#pragma unroll
          for (int index = 0; index < kInterval; ++index) {
            issue(partial, a, own, strip, first % kInstructions + index, index > 0);
          }
          arch::wgmma_commit();
          const bool is_last = first + kInterval == kStrips * kInstructions && turn + 1 == kTurns;
          if (is_last) is_full = ring_.next_is_full();
          if (turn == 0) promotion.prepare(tables_, ring_.stage(), at);
          arch::wgmma_wait<0>();
          pin(partial);
          if (is_last && !Promoter::kReadsLate) ring_.release(ring_.stage());
          promotion.add(tables_, ring_.stage(), at, partial, sums.row_pairs[strip],
                        turn * kWidth / 2);
          if (is_last && Promoter::kReadsLate) ring_.release(ring_.stage());
        }
      }
      ring_.advance();
    }
  }

  JC_DEVICE void trim(const auto& tile, int step, int warpgroup) const {
    const int begin = tile.k_skipped - step * TileShape::kK;
    const int end = tile.k_end - tile.k_begin - step * TileShape::kK;
    if (begin <= 0 && end >= TileShape::kK) return;
    // HopperKernel has the named barriers 1 and 2.
    trim_lines<kWarpgroupRows>(
        stages_ + ring_.stage() * kStageBytes + warpgroup * kWarpgroupRows * 128, begin, end,
        2 + arch::warp_index() / 4);
  }

  JC_DEVICE void issue(Sum (&sums)[kWidth / 2], uint64 a, uint64 b, int strip, int instruction,
                       bool accumulate) const {
    const uint32 stage = ring_.stage() * (kStageBytes / 16);
    Instruction::multiply(
        sums, moved_descriptor(a, stage + StreamA::descriptor_step(64 * strip, instruction)),
        moved_descriptor(b, stage + StreamB::descriptor_step(0, instruction)), accumulate);
  }
};

}  // namespace jax_cutlass
