// Computes a tile of some factors from their operands, and writes each in float8 along either axis.
#pragma once

#include <jax_cutlass/core/float8_recipe.h>
#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/gemm/arguments.h>
#include <jax_cutlass/tile/run_iterator.h>

namespace jax_cutlass {

// One quantised copy of the functor's result `Output`. Its lines are the rows, or the columns if
// `Transposed`, padded with zeros to whole tiles. With `Blocks` it writes a scale for each tile's
// part of a line. Otherwise it reads one for each whole line.
template <int Output, bool Transposed, bool Blocks>
struct Float8Copy {
  static constexpr int kSide = Float8Recipe::kBlock;
  static constexpr int kThreads = 256;
  // A thread takes this much of a line.
  static constexpr int kPart = 16;
  static constexpr int kParts = kSide / kPart;
  // The threads of a column are kPart rows apart, so the swizzle changes that often.
  using Shared = Swizzled<BFloat16, Shape<kSide, kSide>, RowMajor, 2 * kSide * kPart>;

  template <class Tensor, class Tile>
  static JC_DEVICE void write(const Tensor& values, const Tensor& scales, const Tile& tile,
                              Coord extent) {
    constexpr int kLines = Transposed ? 2 : 1;
    const SharedAddress staged = arch::shared_base() + Output * Shared::kBytes;
    const int along = arch::thread_index() % kParts * kPart;
    const Coord origin = Transposed ? Coord{tile.origin.column, tile.origin.row} : tile.origin;
#pragma unroll 1
    for (int first = 0; first < kSide; first += kLines * kThreads / kParts) {
      const int line = first + arch::thread_index() / kParts * kLines;
      float parts[kLines][kPart];
#pragma unroll
      for (int index = 0; index < kPart; index += Transposed ? 1 : 8) {
        if constexpr (Transposed) {
          const Packed<BFloat16, 2> pair{
              arch::load_shared<4>(staged + Shared::offset({along + index, line}))};
          parts[0][index] = pair[0];
          parts[1][index] = pair[1];
        } else {
          const Packed<BFloat16, 8> run{
              arch::load_shared<16>(staged + Shared::offset({line, along + index}))};
#pragma unroll
          for (int each = 0; each < 8; ++each) parts[0][index + each] = run[each];
        }
      }
#pragma unroll
      for (int own = 0; own < kLines; ++own) {
        const Coord at = origin + Coord{line + own, along};
        const bool valid = at.row < (Transposed ? extent.column : extent.row);
        const float scale =
            scale_of(parts[own], scales.template matrix<float, RowMajor>(tile.batch), at, valid);
        const auto destination = values.template matrix<Float8E4M3, RowMajor>(tile.batch);
        arch::store_global(destination.address(at), encode(parts[own], 1 / scale), valid);
      }
    }
  }

 private:
  static JC_DEVICE float scale_of(const float (&part)[kPart],
                                  const TensorRef<float, RowMajor>& scales, Coord at, bool valid) {
    if constexpr (!Blocks) return scales.load({at.row, 0}, valid)[0];
    float greatest = 0;
#pragma unroll
    for (int index = 0; index < kPart; ++index)
      greatest = arch::maximum(greatest, fabsf(part[index]));
#pragma unroll
    for (int mask = 1; mask < kParts; mask *= 2) {
      const uint32 other = arch::shuffle_xor(bit_cast<uint32>(greatest), mask);
      greatest = arch::maximum(greatest, bit_cast<float>(other));
    }
    const float scale = Float8Recipe::scale_for(greatest);
    scales.store({at.row, at.column / kSide}, scale, valid && at.column % kSide == 0);
    return scale;
  }

  static JC_DEVICE Words<kPart> encode(const float (&part)[kPart], float factor) {
    Words<kPart> words;
#pragma unroll
    for (int index = 0; index < kPart; index += 4) {
      const uint32 low = Float8Recipe::pair(part[index] * factor, part[index + 1] * factor);
      const uint32 high = Float8Recipe::pair(part[index + 2] * factor, part[index + 3] * factor);
      words.word[index / 4] = arch::permute_bytes(low, high, 0x5410);
    }
    return words;
  }
};

template <class Generated, int Outputs, class Operands, class Copies>
struct QuantizeKernel;

// The problem is m x n. Its epilogue's tensors are the operands, and then each copy's values and
// scales. The functor's results are rounded to bfloat16, and wait in shared memory.
template <class Generated, int Outputs, class... Operands, class... Copies>
struct QuantizeKernel<Generated, Outputs, List<Operands...>, List<Copies...>> {
  using Any = Float8Copy<0, false, false>;
  using Shared = typename Any::Shared;
  static constexpr int kThreads = Any::kThreads;
  static constexpr int kSharedBytes = Outputs * Shared::kBytes;

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const auto scheduler = arguments.template tiles<GemmShape<Any::kSide, Any::kSide, 1>>();
    const auto tile = *scheduler.begin();
    stage(arguments.desc, tile, IndicesBelow<sizeof...(Operands)>{}, IndicesBelow<Outputs>{});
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

  template <class Desc, class Tile, int... Operand, int... Output>
  static JC_DEVICE void stage(const Desc& desc, const Tile& tile, Indices<Operand...>,
                              Indices<Output...>) {
    const int thread = arch::thread_index();
    const auto place = [&](int pass) {
      return Coord{pass * kRowsAtOnce + thread / kRunsInRow, thread % kRunsInRow * kRun};
    };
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
        const Coord left = desc.extent() - tile.origin - place(first + pass);
        const int inside = left.row > 0 ? left.column : 0;
        float values[Outputs][kRun];
#pragma unroll
        for (int index = 0; index < kRun; ++index) {
          const auto results = Generated::apply(get<Operand>(fetched[pass])[index]...);
          ((values[Output][index] = get<Output>(results)), ...);
        }
        if (inside < kRun) {
#pragma unroll
          for (int index = 0; index < kRun; ++index) {
            ((values[Output][index] = index < inside ? values[Output][index] : 0), ...);
          }
        }
        const SharedAddress own = arch::shared_base() + Shared::offset(place(first + pass));
        (arch::store_shared(own + Output * Shared::kBytes,
                            Packed<BFloat16, kRun>::from(values[Output]).words),
         ...);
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
