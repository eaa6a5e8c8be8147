// Writes a square tile of bfloat16 from shared memory in float8, with K along either axis.
#pragma once

#include <jax_cutlass/core/float8_recipe.h>
#include <jax_cutlass/core/shared_layout.h>
#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

// One quantised copy of the `Output`th tile in shared memory. Its lines are the rows, or the
// columns if `Transposed`, padded with zeros to whole tiles. With `Blocks` it writes a scale for
// each tile's part of a line. Otherwise it reads one for each whole line. Without `Values` it
// writes only those scales.
template <int Output, bool Transposed, bool Blocks, bool Values>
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
    const auto destination = values.template matrix<Float8E4M3, RowMajor>(tile.batch);
    const auto table = scales.template matrix<float, RowMajor>(tile.batch);
    const int along = arch::thread_index() % kParts * kPart;
    const Coord origin = Transposed ? Coord{tile.origin.column, tile.origin.row} : tile.origin;
#pragma unroll
    for (int first = 0; first < kSide; first += kLines * kThreads / kParts) {
      const int line = first + arch::thread_index() / kParts * kLines;
      const Parts parts = read(line, along);
      const Packed<BFloat16, 2> greatest{{{Blocks ? greatest_magnitudes(parts) : 0}}};
#pragma unroll
      for (int own = 0; own < kLines; ++own) {
        const Coord at = origin + Coord{line + own, along};
        const bool valid = at.row < (Transposed ? extent.column : extent.row);
        float scale;
        if constexpr (Blocks) {
          scale = Float8Recipe::scale_for(Transposed ? greatest[own]
                                                     : arch::maximum(greatest[0], greatest[1]));
          table.store({at.row, origin.column / kSide}, scale, valid && along == 0);
        } else {
          scale = table.load({at.row, 0}, valid)[0];
        }
        if constexpr (Values) {
          arch::store_global(destination.address(at), encode(parts, own, 1 / scale), valid);
        }
      }
    }
  }

 private:
  // A word of shared memory holds two columns, so a thread takes both. Their elements alternate.
  static constexpr int kLines = Transposed ? 2 : 1;
  static constexpr int kWords = kLines * kPart / 2;
  using Parts = Packed<BFloat16, kLines * kPart>;

  static JC_DEVICE Parts read(int line, int along) {
    const SharedAddress tile = arch::shared_base() + Output * Shared::kBytes;
    Parts parts;
#pragma unroll
    for (int word = 0; word < kWords; word += Transposed ? 1 : 4) {
      if constexpr (Transposed) {
        const SharedAddress top = tile + Shared::offset({along, line});
        parts.words.word[word] = arch::load_shared<4>(top + word * Shared::kLineBytes).word[0];
      } else {
        const auto run = arch::load_shared<16>(tile + Shared::offset({line, along + 2 * word}));
#pragma unroll
        for (int each = 0; each < 4; ++each) parts.words.word[word + each] = run.word[each];
      }
    }
    return parts;
  }

  // Of the low halves and of the high ones, among all the threads of a line.
  static JC_DEVICE uint32 greatest_magnitudes(const Parts& parts) {
    uint32 greatest = parts.words.word[0];
#pragma unroll
    for (int word = 1; word < kWords; ++word) {
      greatest = arch::greater_magnitudes(greatest, parts.words.word[word]);
    }
#pragma unroll
    for (int mask = 1; mask < kParts; mask *= 2) {
      greatest = arch::greater_magnitudes(greatest, arch::shuffle_xor(greatest, mask));
    }
    return greatest & 0x7fff7fff;
  }

  static JC_DEVICE Words<kPart> encode(const Parts& parts, int own, float factor) {
    const auto scaled = [&](int index) { return parts[index * kLines + own] * factor; };
    Words<kPart> words;
#pragma unroll
    for (int index = 0; index < kPart; index += 4) {
      words.word[index / 4] = Float8Recipe::word(scaled(index), scaled(index + 1),
                                                 scaled(index + 2), scaled(index + 3));
    }
    return words;
  }
};

}  // namespace jax_cutlass
