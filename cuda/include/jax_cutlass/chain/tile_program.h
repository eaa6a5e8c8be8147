// Applies generated functions to each element of a chain's tiles, with operands from ports.
#pragma once

#include <jax_cutlass/chain/ring_operands.h>
#include <jax_cutlass/core/math.h>
#include <jax_cutlass/epilogue/operands.h>

namespace jax_cutlass {

// A function has
//
//   using Reads = Indices<...>;
//   static Tuple<float...> apply(an element of each tile..., one of each operand that it reads...);
//
// A mask gives it two forms: `General` is right for any tile, and `Open` where the mask hides
// nothing. The first `SureColumns` of every tile are right as they come, and the rest may lie
// beyond the last column.
template <class General_, class Open_, int SureColumns>
struct Forms {
  using General = General_;
  using Open = Open_;
  static constexpr int kSureColumns = SureColumns;
};

template <class Operand>
concept IsInRing = requires { typename Operand::Factor; };

// One warp's ports. They read the arguments' tensors from `First` on.
template <class Fragments, class Operands, int First = 0, class = IndicesBelow<Operands::kSize>>
class TileProgram;

template <class Fragments, class... Operands, int First, int... O>
class TileProgram<Fragments, List<Operands...>, First, Indices<O...>> {
  using Tile = typename Fragments::Accumulators;
  static constexpr int kColumns = Fragments::kWarpColumns;

 public:
  static constexpr bool kReadsLateStage = (IsInRing<Operands> || ...);

  // Starts to load the operands that have one value for each row, or for each matrix.
  JC_DEVICE void start_visit(const auto& arguments, const auto& place) {
    (get<O>(ports_).prefetch(access<O>(arguments, place), true), ...);
  }

  // The warp's rows start `first_row` into the tile.
  JC_DEVICE void start_step(const auto& pipeline, int first_row) {
    (attach(get<O>(ports_), pipeline, first_row), ...);
  }

  // The value of a function that reads only scalar operands.
  template <class Function>
  JC_DEVICE float scalar() const {
    return scalar<Function>(typename Function::Reads());
  }

  // Fills `outputs` from the tiles `inputs`, and with `filler` beyond the last column.
  template <class Function, int Count, class... Inputs>
  JC_DEVICE void apply(const auto& arguments, const auto& place, bool is_open, float filler,
                       Tile (&outputs)[Count], Inputs&... inputs) {
    using General = typename Function::General;
    using Open = typename Function::Open;
    if (kSame<General, Open> || is_open) {
      map<Open>(typename Open::Reads(), arguments, place, outputs, inputs...);
    } else {
      map<General>(typename General::Reads(), arguments, place, outputs, inputs...);
    }
    if (Function::kSureColumns < kColumns && place.remaining({0, 0}).column < kColumns) {
      const int columns = place.remaining(Fragments::lane_origin(arch::lane_index())).column;
#pragma unroll
      for (Tile& output : outputs) fill_beyond<Function::kSureColumns>(columns, filler, output);
    }
  }

 private:
  template <class Operand>
  static JC_DEVICE void attach(Operand& port, const auto& pipeline, int first_row) {
    if constexpr (IsInRing<Operand>) {
      port.attach(pipeline.template tile_of<typename Operand::Factor>(), first_row);
    }
  }

  template <int Index, int BatchRank>
  static JC_DEVICE Access<BatchRank> access(const auto& arguments, const Place<BatchRank>& place) {
    return {place, arguments.tensors[First + Index], nullptr};
  }

  template <class Function, int... Read>
  JC_DEVICE float scalar(Indices<Read...>) const {
    return get<0>(Function::apply(get<Read>(ports_).value()...));
  }

  template <class Function, int... Read, int Count, class... Inputs>
  JC_DEVICE void map(Indices<Read...>, const auto& arguments, const auto& place,
                     Tile (&outputs)[Count], Inputs&... inputs) {
#pragma unroll
    for (int slice = 0; slice < Fragments::kSlices; ++slice) {
      map_slice<Function>(slice, outputs, Fragments::read(inputs, slice)...,
                          get<Read>(ports_).read(access<Read>(arguments, place), slice)...);
    }
  }

  template <class Function, int Count, class... Values>
  static JC_DEVICE void map_slice(int slice, Tile (&outputs)[Count], const Values&... values) {
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      write(IndicesBelow<Count>(), Function::apply(values[element]...), outputs, slice, element);
    }
  }

  template <int... Output>
  static JC_DEVICE void write(Indices<Output...>, const auto& values, Tile* outputs, int slice,
                              int element) {
    ((Fragments::at(outputs[Output], 0, slice, element) = get<Output>(values)), ...);
  }

  template <int Sure>
  static JC_DEVICE void fill_beyond(int columns, float filler, Tile& tile) {
#pragma unroll
    for (int slice = 0; slice < Fragments::kSlices; ++slice) {
#pragma unroll
      for (int element = 0; element < Fragments::kElements; ++element) {
        const Coord at = Fragments::slice_origin(slice) + Fragments::step(element);
        if (at.column >= Sure && at.column >= columns)
          Fragments::at(tile, 0, slice, element) = filler;
      }
    }
  }

  Tuple<Operands...> ports_;
};

}  // namespace jax_cutlass
