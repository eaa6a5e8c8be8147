// Computes a tile of some factors from their operands, and writes each in float8 along either axis.
#pragma once

#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/tile/float8_copy.h>
#include <jax_cutlass/tile/run_iterator.h>

namespace jax_cutlass {

template <class Generated, int Outputs, class Operands, class Copies>
struct QuantizeKernel;

// The problem is m x n. Its epilogue's tensors are the operands, and then each copy's values and
// scales. The functor's results are rounded to bfloat16, and wait in shared memory.
template <class Generated, int Outputs, class... Operands, class... Copies>
struct QuantizeKernel<Generated, Outputs, List<Operands...>, List<Copies...>> {
  using Any = Float8Copy<0, false, false, true>;
  using Shared = typename Any::Shared;
  static constexpr int kThreads = Any::kThreads;
  static constexpr int kSharedBytes = Outputs * Shared::kBytes;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const auto scheduler = arguments.template tiles<GemmShape<Any::kSide, Any::kSide, 1>>();
    const auto tile = *scheduler.begin();
    stage(arguments.desc, tile, IndicesBelow<sizeof...(Operands)>{}, IndicesBelow<Outputs>{});
    clear_padding(arguments.desc.extent() - tile.origin);
    arch::sync_block();
    write(arguments.desc, tile, IndicesBelow<sizeof...(Copies)>{});
  }

 private:
  static constexpr int kRun = 8;
  static constexpr int kRunsInRow = Any::kSide / kRun;
  static constexpr int kRowsAtOnce = kThreads / kRunsInRow;
  // Rows whose loads are in flight together, as the registers allow.
  static constexpr int kBytes = (sizeof(Operands) + ...);
  static constexpr int kAhead = kBytes <= 16 ? 8 : kBytes <= 48 ? 4 : 2;

  // Of this thread's run in the tile.
  static JC_DEVICE Coord place(int pass) {
    const int thread = arch::thread_index();
    return {pass * kRowsAtOnce + thread / kRunsInRow, thread % kRunsInRow * kRun};
  }

  template <class Desc, class Tile, int... Operand, int... Output>
  static JC_DEVICE void stage(const Desc& desc, const Tile& tile, Indices<Operand...>,
                              Indices<Output...>) {
#pragma unroll 1
    for (int first = 0; first < Any::kSide / kRowsAtOnce; first += kAhead) {
      Tuple<Operands...> fetched[kAhead];
#pragma unroll
      for (int pass = 0; pass < kAhead; ++pass) {
        const Coord at = tile.origin + place(first + pass);
        (get<Operand>(fetched[pass]).load(desc.epilogue[Operand], tile.batch, at, desc.extent()),
         ...);
      }
#pragma unroll
      for (int pass = 0; pass < kAhead; ++pass) {
        float values[Outputs][kRun];
#pragma unroll
        for (int index = 0; index < kRun; ++index) {
          const auto results = Generated::apply(get<Operand>(fetched[pass])[index]...);
          ((values[Output][index] = get<Output>(results)), ...);
        }
        const SharedAddress own = arch::shared_base() + Shared::offset(place(first + pass));
        (arch::store_shared(own + Output * Shared::kBytes,
                            Packed<BFloat16, kRun>::from(values[Output]).words),
         ...);
      }
    }
  }

  // Beyond the matrix, the functor need not give zero. Each thread mends the runs that it stored.
  static JC_DEVICE void clear_padding(Coord inside) {
    if (inside.row >= Any::kSide && inside.column >= Any::kSide) return;
#pragma unroll 1
    for (int pass = 0; pass < Any::kSide / kRowsAtOnce; ++pass) {
      const Coord at = place(pass);
      const int kept = at.row < inside.row ? larger(0, inside.column - at.column) : 0;
      const SharedAddress run = arch::shared_base() + Shared::offset(at);
#pragma unroll 1
      for (int index = kept; index < kRun; ++index) {
#pragma unroll
        for (int output = 0; output < Outputs; ++output) {
          arch::store_shared(run + output * Shared::kBytes + 2 * index, Words<2>{});
        }
      }
    }
  }

  template <class Desc, class Tile, int... Copy>
  static JC_DEVICE void write(const Desc& desc, const Tile& tile, Indices<Copy...>) {
    constexpr int kFirst = sizeof...(Operands);
    (Copies::write(desc.epilogue[kFirst + 2 * Copy], desc.epilogue[kFirst + 2 * Copy + 1], tile,
                   desc.extent()),
     ...);
  }
};

}  // namespace jax_cutlass
