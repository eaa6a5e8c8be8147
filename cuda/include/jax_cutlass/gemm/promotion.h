// Adds the sums of a few fp8 instructions to the float32 ones, times both factors' scales.
#pragma once

#include <jax_cutlass/tile/scale_tables.h>

namespace jax_cutlass {

template <class Tables, int Products, class TileShape>
class Promotion {
  using OfA = typename Tables::OfA;
  using OfB = typename Tables::OfB;
  static constexpr bool kScalesA = OfA::kBytes > 0;
  static constexpr bool kScalesB = OfB::kBytes > 0;
  // So many neighbouring columns share a scale: one, or a multiple of eight.
  static constexpr int kRun = kScalesB ? OfB::Step::kRows : TileShape::kN;
  static constexpr int kRuns = TileShape::kN / kRun;
  static_assert(kRun == 1 || kRun % 8 == 0);

 public:
  // How much of K the instructions may sum in between.
  static constexpr int kDepth = smaller(kScalesA ? OfA::Step::kColumns : TileShape::kK,
                                        kScalesB ? OfB::Step::kColumns : TileShape::kK);
  // Whether B has too many scales to wait in registers, so that `add` reads them.
  static constexpr bool kReadsLate = kRun == 1 || Products * kRuns > 8;

  JC_DEVICE explicit Promotion(int warp_row) : row_(warp_row + arch::lane_index() / 4) {}

  // While the instructions run. `at` is where their strip and their range of K start in the stage.
  JC_DEVICE void prepare(const Tables& tables, int stage, Coord at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Coord own = at + Coord{row_ + 8 * half, 0};
      rows_[half] = OfA::read(tables.of_a(stage) + OfA::offset(own)).scale;
    }
    if constexpr (!kReadsLate) {
#pragma unroll
      for (int run = 0; run < Products * kRuns; ++run) {
        runs_[run] = scale_of_b(tables, stage, run * kRun, at.column);
      }
    }
  }

  // The registers are in a wgmma's order, with both products side by side. `partial` belongs to
  // the sums from `start` on.
  template <int Count, int All>
  JC_DEVICE void add(const Tables& tables, int stage, Coord at, const float (&partial)[Count],
                     float (&sums)[All], int start) const {
    float columns[2];
#pragma unroll
    for (int first = start; first < start + Count; first += 4) {
      const int column = 2 * first;
      if (column % kRun == 0) {
        columns[0] = kReadsLate ? scale_of_b(tables, stage, column, at.column)
                                : runs_[kReadsLate ? 0 : column / kRun];
        columns[1] = kRun == 1 ? scale_of_b(tables, stage, column + 1, at.column) : columns[0];
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float scale = rows_[index / 2] * columns[index % 2];
        sums[first + index] += partial[first - start + index] * scale;
      }
    }
  }

 private:
  // `column` is that of the warp's first lane.
  static JC_DEVICE float scale_of_b(const Tables& tables, int stage, int column, int k) {
    const SharedAddress own = tables.of_b(stage, column / TileShape::kN) +
                              (kRun == 1 ? OfB::offset({arch::lane_index() % 4 * 2, 0}) : 0);
    return OfB::read(own + OfB::offset({column % TileShape::kN, k})).scale;
  }

  int row_;
  float rows_[2] = {};
  float runs_[kReadsLate ? 1 : Products * kRuns] = {};
};

}  // namespace jax_cutlass
