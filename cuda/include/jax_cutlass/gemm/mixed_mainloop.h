// The `mixed` main loop: A has 16 bits, and B is dequantised in registers on its way to wgmma.
//
// Only wgmma's first operand can come from registers, so the instructions compute the transposed
// tile. Each warp takes a few columns and all the rows, and turns its sums round at the end.
#pragma once

#include <jax_cutlass/gemm/accumulators.h>
#include <jax_cutlass/gemm/ring_mainloop.h>
#include <jax_cutlass/tile/dequantizing_fragment_stream.h>
#include <jax_cutlass/tile/tma_box_stream.h>
#include <jax_cutlass/tile/tma_load_stream.h>

namespace jax_cutlass {

// `Warpgroups` of them share the columns of each tile, and a cluster is one row of blocks. TMA
// loads `LoadedA` rows, as in HopperMainloop.
template <class A, class B, int Products, class TileShape_, int Warpgroups, class Cluster_,
          int Stages, int LoadedA = TileShape_::kM>
class MixedMainloop
    : public RingMainloop<A, B, Products, TileShape_, Warpgroups, Cluster_, Stages> {
  using Base = RingMainloop<A, B, Products, TileShape_, Warpgroups, Cluster_, Stages>;
  using Base::ring_, Base::stages_, Base::steps, Base::tables_;

 public:
  using Base::Base;
  using TileShape = TileShape_;
  using Cluster = Cluster_;

 private:
  static constexpr int kWarpColumns = TileShape::kN / Warpgroups / 4;
  using Input = typename A::Element;
  using StreamA = TmaLoadStream<Input, typename A::Layout, LoadedA, Cluster::kColumns>;
  using StreamB = TmaBoxStream<typename B::Element, typename B::Layout,
                               Shape<4 * kWarpColumns, TileShape::kK>, Warpgroups>;
  using FragmentStream =
      DequantizingFragmentStream<typename StreamB::SharedLayout, typename B::Scaling,
                                 typename Base::Tables::OfB, kWarpColumns>;
  using Instruction = arch::Wgmma<Input, Input, TileShape::kM, false, !StreamA::kKMajor>;
  static_assert(Cluster::kRows == 1);

  // A stage holds A in parts of 64 along K, and then each B.
  static constexpr int kParts = TileShape::kK / StreamA::kDepth;
  static constexpr int kPartBytes = TileShape::kM * 128;
  static constexpr int kBytesA = kParts * kPartBytes;
  static constexpr int kStageBytes = kBytesA + Products * StreamB::kBytes;

  // One instruction takes a strip of 16 columns from each warp, and 16 of K. They go out in batches
  // of four, and the next batch is dequantised meanwhile.
  static constexpr int kStrips = kWarpColumns / 16;
  static constexpr int kBatchSteps = larger(1, 4 / (Products * kStrips));
  static constexpr int kBatches = TileShape::kK / 16 / kBatchSteps;
  using Batch = typename FragmentStream::Fragment[kBatchSteps][Products];
  using TransposedSums = float[Products][kStrips][TileShape::kM / 2];
  static constexpr int kRun = FragmentStream::kRun;

 public:
  using Accumulators =
      jax_cutlass::Accumulators<float, Products, Shape<TileShape::kM / 8, kWarpColumns / 4>,
                                Shape<1, 2 * kRun>>;
  static constexpr int kSharedBytes = Stages * kStageBytes;
  // What it can spare for each thread that loads scales.
  static constexpr int kScaleRegisters = TileShape::kM * kStrips * Products > 128 ? 88 : 120;

  // Warps count from the first one that works on the tile.
  static JC_DEVICE Coord warp_origin(int warp) { return {0, warp * kWarpColumns}; }

  // For the producer's one thread.
  template <class Arguments, class Tile>
  JC_DEVICE void load(const Arguments& arguments, const Tile& tile) {
    const auto& desc = arguments.desc;
    const Coord origin_b{tile.origin.column, tile.k_begin};
    StreamA a(arguments.maps[0], {desc.a, tile.batch, {tile.origin.row, tile.k_begin}});
    StreamB b(arguments.maps[1], {desc.b[0], tile.batch, origin_b});
    StreamB second_b(arguments.maps[Products], {desc.b[Products - 1], tile.batch, origin_b});
    const Sharers row = ClusterPlace<Cluster>::in_row();

#pragma unroll 1
    for (int step = steps(tile); step > 0; --step) {
      const SharedAddress barrier =
          ring_.acquire(kParts * StreamA::kBytes + Products * StreamB::kBytes);
      const SharedAddress stage = stages_ + ring_.stage() * kStageBytes;
      b.copy(stage + kBytesA, barrier);
      if constexpr (Products == 2) second_b.copy(stage + kBytesA + StreamB::kBytes, barrier);
#pragma unroll
      for (int part = 0; part < kParts; ++part) a.copy(stage + part * kPartBytes, barrier, row);
      ring_.advance();
    }
  }

  // As in HopperMainloop.
  template <class Tile>
  JC_DEVICE void multiply(const Tile& tile, int warpgroup, Accumulators& sums, auto started,
                          auto issued) {
    started();
    const int first_column = arch::thread_index() / kWarpSize % 4 * kWarpColumns;
    const FragmentStream stream(first_column, 4 * warpgroup * kWarpColumns + first_column,
                                arch::lane_index());
    const SharedAddress b = stages_ + kBytesA + warpgroup * StreamB::SharedLayout::kBytes;
    TransposedSums transposed = {};
    float scales[Products][2 * kStrips] = {};
    pin_all(transposed);
#pragma unroll 1
    for (int step = steps(tile); step > 0; --step) {
      ring_.wait_until_full();
      if constexpr (FragmentStream::kLeavesScales) read_scales(stream, scales);
      multiply_stage(stream, b, transposed);
      // The instructions have ended, and they took all that the warp read from the stage.
      arch::shared_reads_have_ended();
      arch::sync_warp();
      ring_.release(ring_.stage());
      ring_.advance();
    }
    issued();
    pin_all(transposed);
    if constexpr (FragmentStream::kLeavesScales) apply_scales(scales, transposed);
    transpose(transposed, sums);
  }

 private:
  JC_DEVICE void read_scales(const FragmentStream& stream,
                             float (&scales)[Products][2 * kStrips]) const {
#pragma unroll
    for (int index = 0; index < Products * 2 * kStrips; ++index) {
      const int product = index / (2 * kStrips), group = index % (2 * kStrips);
      scales[product][group] = stream.scale(tables_.of_b(ring_.stage(), product), group);
    }
  }

  static JC_DEVICE void apply_scales(const float (&scales)[Products][2 * kStrips],
                                     TransposedSums& sums) {
#pragma unroll
    for (int index = 0; index < Products * kStrips; ++index) {
      const int product = index / kStrips, strip = index % kStrips;
#pragma unroll
      for (int item = 0; item < TileShape::kM / 2; ++item) {
        float& sum = sums[product][strip][item];
        sum = FragmentStream::scaled(sum, scales[product][2 * strip + item / 2 % 2]);
      }
    }
  }

  // No instruction outlives its stage. The assembler serialises them all if one that reads
  // registers is in flight at a branch, and the other warpgroup fills the gap.
  JC_DEVICE void multiply_stage(const FragmentStream& stream, SharedAddress b,
                                TransposedSums& sums) const {
    FragmentStream streams[] = {stream, stream};
    Batch batches[2];
    const auto copy = [&](int batch) {
#pragma unroll
      for (int index = 0; index < kBatchSteps * Products; ++index) {
        const int step = index / Products, product = index % Products;
        stream.copy(b + ring_.stage() * kStageBytes + product * StreamB::kBytes,
                    batch * kBatchSteps + step, batches[batch % 2][step][product]);
      }
    };
    copy(0);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      uint32 registers[kBatchSteps][Products][kStrips][4];
#pragma unroll
      for (int index = 0; index < kBatchSteps * Products; ++index) {
        const int step = index / Products, product = index % Products;
        auto& fragment = batches[batch % 2][step][product];
        if (index == 0 && batch + 1 < kBatches) copy(batch + 1);
        streams[product].commit(tables_.of_b(ring_.stage(), product), batch * kBatchSteps + step,
                                fragment);
#pragma unroll
        for (int item = 0; item < 4 * kStrips; ++item) {
          uint32& own = registers[step][product][item / 4][item % 4];
          own = fragment.group[item / 4 * 2 + item % 2][item / 2 % 2];
          arch::pin_register(own);
        }
      }
      issue(batch, registers, sums);
      if (batch + 1 < kBatches) arch::wgmma_wait<1>();
    }
    arch::wgmma_wait<0>();
  }

  JC_DEVICE void issue(int batch, const uint32 (&registers)[kBatchSteps][Products][kStrips][4],
                       TransposedSums& sums) const {
    const uint64 a =
        moved_descriptor(StreamA::descriptor(stages_), ring_.stage() * (kStageBytes / 16));
    arch::wgmma_fence();
#pragma unroll
    for (int index = 0; index < kBatchSteps * Products * kStrips; ++index) {
      const int own = index / kStrips / Products, step = batch * kBatchSteps + own;
      const int product = index / kStrips % Products, strip = index % kStrips;
      const uint32 offset = step / 4 * (kPartBytes / 16) + StreamA::descriptor_step(0, step % 4);
      Instruction::multiply(sums[product][strip], registers[own][product][strip],
                            moved_descriptor(a, offset), true);
    }
    arch::wgmma_commit();
  }

  static JC_DEVICE void pin_all(TransposedSums& sums) {
#pragma unroll
    for (int index = 0; index < Products * kStrips; ++index)
      pin(sums[index / kStrips][index % kStrips]);
  }

  // A lane holds two rows of one column in each 8 x 8 block, and gets two columns of one row.
  static JC_DEVICE void transpose(const TransposedSums& transposed, Accumulators& sums) {
    const int lane = arch::lane_index();
    const bool is_odd = lane / 4 % 2;
    const int source = lane % 4 * 8 + lane / 8;
#pragma unroll
    for (int product = 0; product < Products; ++product) {
#pragma unroll
      for (int group = 0; group < 2 * kStrips; ++group) {
        const auto& strip = transposed[product][group / 2];
        const int left = group / kRun * 2 * kRun + group % kRun;
#pragma unroll
        for (int row = 0; row < TileShape::kM / 8; ++row) {
          const uint32 even = bit_cast<uint32>(strip[4 * row + group % 2 * 2]);
          const uint32 odd = bit_cast<uint32>(strip[4 * row + group % 2 * 2 + 1]);
          const uint32 same = arch::shuffle(is_odd ? odd : even, source + 4 * is_odd);
          const uint32 other = arch::shuffle(is_odd ? even : odd, source + 4 * !is_odd);
          sums.at(product, row, left) = bit_cast<float>(is_odd ? other : same);
          sums.at(product, row, left + kRun) = bit_cast<float>(is_odd ? same : other);
        }
      }
    }
  }
};

}  // namespace jax_cutlass
