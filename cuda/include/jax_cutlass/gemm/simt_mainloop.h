// The `simt` main loop: outer products in registers, with ordinary fused multiply-adds.
#pragma once

#include <jax_cutlass/gemm/accumulators.h>
#include <jax_cutlass/gemm/multistage_mainloop.h>

namespace jax_cutlass {

// A warp's tile. Both operands lie in shared memory as sums do, with M or N contiguous, so a thread
// reads its rows and columns in vectors.
template <class SharedA, class SharedB, int Products, class WarpTile>
class FmaProduct {
  using Sum = typename SharedA::Element;
  static constexpr int kRun = 16 / sizeof(Sum);
  static constexpr int kRows = WarpTile::kRows / 8;
  static constexpr int kColumns = WarpTile::kColumns / 4;
  using Run = Packed<Sum, kRun>;

 public:
  static constexpr int kDepth = 1;
  // Given a whole round at once, ptxas reads shared memory so far ahead that registers run out, and
  // then delays the loads from global memory until their data is needed.
  static constexpr bool kUnrolls = false;
  using Accumulators =
      jax_cutlass::Accumulators<Sum, Products, Shape<kRows, kColumns>, Shape<kRun, kRun>>;

  struct Fragments {
    Run a[kRows / kRun];
    Run b[Products][kColumns / kRun];
  };

  JC_DEVICE FmaProduct(Coord origin, int lane)
      : offset_a_(SharedA::offset({origin.row + lane / 4 * kRun, 0})),
        offset_b_(SharedB::offset({origin.column + lane % 4 * kRun, 0})) {}

  JC_DEVICE void copy(SharedAddress a, SharedAddress b, int step, Fragments& fragments) const {
#pragma unroll
    for (int run = 0; run < kRows / kRun; ++run) {
      fragments.a[run] = {
          arch::load_shared<16>(a + offset_a_ + SharedA::offset({8 * kRun * run, step}))};
    }
#pragma unroll
    for (int product = 0; product < Products; ++product) {
      const SharedAddress start = b + product * SharedB::kBytes + offset_b_;
#pragma unroll
      for (int run = 0; run < kColumns / kRun; ++run) {
        fragments.b[product][run] = {
            arch::load_shared<16>(start + SharedB::offset({4 * kRun * run, step}))};
      }
    }
  }

  JC_DEVICE void multiply(const Fragments& fragments, Accumulators& sums) const {
#pragma unroll
    for (int product = 0; product < Products; ++product) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const Sum b = fragments.b[product][column / kRun][column % kRun];
#pragma unroll
        for (int count = 0; count < kRows; ++count) {
          // Turning round at each end lets every instruction reuse an operand of the one before.
          const int row = column % 2 ? kRows - 1 - count : count;
          sums.at(product, row, column) += fragments.a[row / kRun][row % kRun] * b;
        }
      }
    }
  }

 private:
  uint32 offset_a_;
  uint32 offset_b_;
};

// Operands are converted, and transposed if they are K-major, on their way into shared memory.
template <class Operand, class Sum, class Tile, int Threads>
using SimtStream =
    TileLoadStream<FactorIterator<Operand, Tile, Threads, smaller(Operand::kAlignment, 4)>,
                   Skewed<Sum, Tile, ColumnMajor, 16>, Convert<Sum>>;

template <class A, class B, class Sum, int Products, class TileShape, class Warps>
struct SimtMainloopTraits {
  static constexpr int kThreads = Warps::kCount * kWarpSize;
  using StreamA = SimtStream<A, Sum, Shape<TileShape::kM, TileShape::kK>, kThreads>;
  using StreamB = SimtStream<B, Sum, Shape<TileShape::kN, TileShape::kK>, kThreads>;
  using Product =
      FmaProduct<typename StreamA::SharedLayout, typename StreamB::SharedLayout, Products,
                 Shape<TileShape::kM / Warps::kRows, TileShape::kN / Warps::kColumns>>;
  using Mainloop = MultistageMainloop<A, B, StreamA, StreamB, Product, TileShape, Warps, 2>;
};

template <class A, class B, class Sum, int Products, class TileShape, class Warps>
using SimtMainloop = typename SimtMainloopTraits<A, B, Sum, Products, TileShape, Warps>::Mainloop;

}  // namespace jax_cutlass
