// The `warp` main loop: cp.async, ldmatrix and mma.sync.
#pragma once

#include <jax_cutlass/arch/mma.h>
#include <jax_cutlass/gemm/accumulators.h>
#include <jax_cutlass/gemm/multistage_mainloop.h>
#include <jax_cutlass/tile/mma_fragment_stream.h>

namespace jax_cutlass {

// A warp's tile, multiplied on tensor cores. The instruction takes `InputA` and `InputB`.
template <class SharedA, class SharedB, class InputA, class InputB, int Products, class WarpTile>
class MmaProduct {
  using StreamA = MmaFragmentStream<SharedA, InputA, WarpTile::kRows, true>;
  using StreamB = MmaFragmentStream<SharedB, InputB, WarpTile::kColumns, false>;
  static constexpr int kRunB = StreamB::kRun;

 public:
  static constexpr int kDepth = StreamA::kDepth;
  static constexpr bool kUnrolls = true;
  using Accumulators = jax_cutlass::Accumulators<AccumulatorOf<InputA>, Products,
                                                 Shape<StreamA::kGroups, 2 * StreamB::kGroups>,
                                                 Shape<StreamA::kRun, 2 * kRunB>>;

  struct Fragments {
    typename StreamA::Fragment a;
    typename StreamB::Fragment b[Products];
  };

  JC_DEVICE MmaProduct(Coord origin, int lane) : a_(origin.row, lane), b_(origin.column, lane) {}

  JC_DEVICE void copy(SharedAddress a, SharedAddress b, int step, Fragments& fragments) const {
    a_.copy(a, step, fragments.a);
#pragma unroll
    for (int product = 0; product < Products; ++product) {
      b_.copy(b + product * SharedB::kBytes, step, fragments.b[product]);
    }
  }

  JC_DEVICE void multiply(Fragments& fragments, Accumulators& sums) const {
    StreamA::commit(fragments.a);
    const auto& a = fragments.a.group;
#pragma unroll
    for (int product = 0; product < Products; ++product) {
      StreamB::commit(fragments.b[product]);
#pragma unroll
      for (int group = 0; group < StreamB::kGroups; ++group) {
        const int left = group / kRunB * 2 * kRunB + group % kRunB;
        const int right = left + kRunB;
#pragma unroll
        for (int row = 0; row < StreamA::kGroups; row += 2) {
          arch::mma<InputA, InputB>(sums.at(product, row, left), sums.at(product, row, right),
                                    sums.at(product, row + 1, left),
                                    sums.at(product, row + 1, right),
                                    {a[row][0], a[row + 1][0], a[row][1], a[row + 1][1]},
                                    fragments.b[product].group[group]);
        }
      }
    }
  }

 private:
  StreamA a_;
  StreamB b_;
};

// How one operand reaches shared memory: by cp.async, unless it is unaligned or has scales.
template <class Operand, class Tile, int Threads>
struct WarpOperandTraits {
  using Element = typename Operand::Nominal;
  using Layout = typename Operand::Layout;
  using Iterator = FactorIterator<Operand, Tile, Threads>;

  // Shared memory has no stores of half a byte, so unaligned 4-bit elements take a whole one.
  static constexpr int kVectorBits = Iterator::Map::kVector * kBits<Element>;
  using Stored = Conditional<kVectorBits == 4, int8, Element>;

  // Gathers touch four lines of 32 bytes at once, and ldmatrix eight of 16.
  static constexpr bool kWideSkew = kBits<Element> >= (Layout::kRowsContiguous ? 64 : 32);
  using Shared = Skewed<Stored, Tile, Layout, kWideSkew ? 32 : 16>;

  using Stream = Conditional<
      kVectorBits >= 32 && !Operand::kIsQuantized, AsyncTileLoadStream<Iterator, Shared>,
      TileLoadStream<Iterator, Shared, Conditional<kVectorBits == 4, Convert<int8>, Identity>>>;
};

template <class A, class B, class InputA, class InputB, int Products, class TileShape, class Warps,
          int Stages>
struct WarpMainloopTraits {
  static constexpr int kThreads = Warps::kCount * kWarpSize;
  using OfA = WarpOperandTraits<A, Shape<TileShape::kM, TileShape::kK>, kThreads>;
  using OfB = WarpOperandTraits<B, Shape<TileShape::kN, TileShape::kK>, kThreads>;
  using Product = MmaProduct<typename OfA::Shared, typename OfB::Shared, InputA, InputB, Products,
                             Shape<TileShape::kM / Warps::kRows, TileShape::kN / Warps::kColumns>>;
  using Mainloop = MultistageMainloop<A, B, typename OfA::Stream, typename OfB::Stream, Product,
                                      TileShape, Warps, Stages>;
};

template <class A, class B, class InputA, class InputB, int Products, class TileShape, class Warps,
          int Stages>
using WarpMainloop =
    typename WarpMainloopTraits<A, B, InputA, InputB, Products, TileShape, Warps, Stages>::Mainloop;

}  // namespace jax_cutlass
