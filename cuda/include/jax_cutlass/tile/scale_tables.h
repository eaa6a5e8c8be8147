// Streams the scales of each stage into shared memory, beside the values that TMA brings.
//
// TMA takes only a few layouts, and scales come in many. So the producer's three spare warps load
// them, and write each as float32.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/scales.h>

namespace jax_cutlass {

inline constexpr int kScaleLoadingWarps = 3;
// The stages whose scales they load at once, if they have the registers.
inline constexpr int kMostScaleSteps = 4;

// One factor's entries for a stage of `Rows` by `Depth` values: one for each `Scaling::Step`.
template <class Scaling, int Rows, int Depth>
class ScaleTable {
  static constexpr int kThreads = kScaleLoadingWarps * kWarpSize;
  static constexpr int kRows = Rows / Scaling::Step::kRows;
  static constexpr int kColumns = Depth / Scaling::Step::kColumns;
  static constexpr int kEntries = Scaling::kHasScale ? kRows * kColumns : 0;
  static constexpr int kEntryBytes = Scaling::kHasZeroPoint ? 8 : 4;
  static constexpr int kLoads = (kEntries + kThreads - 1) / kThreads;
  // Neighbouring threads take neighbours along the longer side.
  static constexpr bool kRowsFirst = kRows >= kColumns;

  // Then a line's next stages may be one vector. The loading warps share their schedulers with the
  // multiplying ones, so fewer loads make an fp8 kernel several percent faster.
  static JC_CONSTEXPR bool has_one_scale_in_a_line() {
    if constexpr (!Scaling::kHasScale || Scaling::kHasZeroPoint) {
      return false;
    } else {
      constexpr int kWidth = kBits<typename Scaling::Scale>;
      return kColumns == 1 && Scaling::Block::kColumns == Depth && kWidth >= 8 && kWidth <= 32;
    }
  }

 public:
  using Step = typename Scaling::Step;
  static constexpr int kBytes = round_up(kEntries * kEntryBytes, 16);
  static constexpr int kRegisters = kLoads * kEntryBytes / 4;

  // A thread's entries for several stages in a row.
  template <int Steps>
  struct Fragment {
    typename ScalesRef<Scaling>::Pending entries[larger(1, kLoads)][Steps];
  };

  template <int Steps>
  static JC_DEVICE void copy(const ScalesRef<Scaling>& scales, Coord origin, Coord extent,
                             int thread, Fragment<Steps>& fragment) {
    if constexpr (Steps == kMostScaleSteps && has_one_scale_in_a_line()) {
      const Coord left = extent - origin;
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int row = (load * kThreads + thread) * Step::kRows;
        scales.load_along_k(fragment.entries[load], origin + Coord{row, 0}, left.column,
                            row < smaller(Rows, left.row));
      }
    } else {
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const uint32 entry = load * kThreads + thread;
          const int row = kRowsFirst ? entry % kRows : entry / kColumns;
          const int column = kRowsFirst ? entry / kRows : entry % kColumns;
          const Coord at =
              origin + Coord{row * Step::kRows, step * Depth + column * Step::kColumns};
          scales.load(fragment.entries[load][step], at, int(entry) < kEntries && at.inside(extent));
        }
      }
    }
  }

  template <int Steps>
  static JC_DEVICE void commit(SharedAddress table, int thread, const Fragment<Steps>& fragment,
                               int step) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int entry = load * kThreads + thread;
      const BlockScale block = fragment.entries[load][step].get();
      const float values[] = {block.scale, block.zero_point};
      if (entry < kEntries) {
        arch::store_shared(table + entry * kEntryBytes,
                           Packed<float, kEntryBytes / 4>::from(values).words);
      }
    }
  }

  // For the value at `at` in the stage. Offsets add up, as long as only one of two places lies
  // inside a step.
  static JC_CONSTEXPR uint32 offset(Coord at) {
    const uint32 row = uint32(at.row) / Step::kRows;
    const uint32 column = uint32(at.column) / Step::kColumns;
    return (kRowsFirst ? column * kRows + row : row * kColumns + column) * kEntryBytes;
  }

  static JC_DEVICE BlockScale read(SharedAddress entry) {
    if constexpr (Scaling::kHasScale) {
      const Packed<float, kEntryBytes / 4> values{arch::load_shared<kEntryBytes>(entry)};
      return {values[0], Scaling::kHasZeroPoint ? values[kEntryBytes / 4 - 1] : 0};
    } else {
      return {1, 0};
    }
  }
};

// The tables of A and each B, for every stage of a ring.
template <class ScalingA, class ScalingB, int Products, class TileShape>
class ScaleTables {
 public:
  using OfA = ScaleTable<ScalingA, TileShape::kM, TileShape::kK>;
  using OfB = ScaleTable<ScalingB, TileShape::kN, TileShape::kK>;
  static constexpr int kStageBytes = OfA::kBytes + Products * OfB::kBytes;

  JC_DEVICE explicit ScaleTables(SharedAddress start) : start_(start) {}

  JC_DEVICE SharedAddress of_a(int stage) const { return start_ + stage * kStageBytes; }
  JC_DEVICE SharedAddress of_b(int stage, int product) const {
    return of_a(stage) + OfA::kBytes + product * OfB::kBytes;
  }

  // For the loading warps. Several steps are in flight at once, to hide the latency of memory.
  template <class Desc, class Tile, class Ring>
  JC_DEVICE void load(const Desc& desc, const Tile& tile, int thread, Ring& ring) const {
    const auto a = scales_of<ScalingA>(desc, 0, tile.batch);
    const ScalesRef<ScalingB> b[] = {scales_of<ScalingB>(desc, 1, tile.batch),
                                     scales_of<ScalingB>(desc, Products, tile.batch)};
    const Coord extent = desc.extent();
    int k = tile.k_begin;
#pragma unroll 1
    for (int left = divide_up(tile.k_end - k, TileShape::kK); left > 0; left -= kAhead) {
      typename OfA::template Fragment<kAhead> of_as;
      typename OfB::template Fragment<kAhead> of_bs[Products];
      OfA::copy(a, {tile.origin.row, k}, {extent.row, tile.k_end}, thread, of_as);
#pragma unroll
      for (int product = 0; product < Products; ++product) {
        OfB::copy(b[product], {tile.origin.column, k}, {extent.column, tile.k_end}, thread,
                  of_bs[product]);
      }
      k += kAhead * TileShape::kK;
#pragma unroll
      for (int step = 0; step < kAhead; ++step) {
        if (step >= left) break;
        ring.wait_until_empty();
        OfA::commit(of_a(ring.stage()), thread, of_as, step);
#pragma unroll
        for (int product = 0; product < Products; ++product) {
          OfB::commit(of_b(ring.stage(), product), thread, of_bs[product], step);
        }
        ring.fill();
        ring.advance();
      }
    }
  }

 private:
  // The rows of A's loads take registers too.
  static constexpr int kRoom = 19 - OfA::kRegisters;
  static constexpr int kAhead = larger(
      1, smaller(kMostScaleSteps, kRoom / larger(1, OfA::kRegisters + Products * OfB::kRegisters)));

  SharedAddress start_;
};

}  // namespace jax_cutlass
