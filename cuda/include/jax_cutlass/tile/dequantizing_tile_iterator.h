// Walks a tile of a quantised matrix, and gives its dequantised values.
#pragma once

#include <jax_cutlass/core/scales.h>
#include <jax_cutlass/tile/predicated_tile_iterator.h>

namespace jax_cutlass {

// A conversion instruction would take four times as long as these. Flipping the sign bit biases an
// integer, which then lies in the mantissa of 2^23.
template <class Stored, int Count>
JC_DEVICE float as_float(const Packed<Stored, Count>& values, int index) {
  if constexpr (!kIsNarrowInteger<Stored>) {
    return values[index];
  } else {
    constexpr int kWidth = kBits<Stored>;
    constexpr uint32 kBias = 0x4b000000 | (kIsNarrowUnsigned<Stored> ? 0 : 1u << (kWidth - 1));
    const uint32 bits = values.words.word[index * kWidth / 32] >> index * kWidth % 32;
    return bit_cast<float>(arch::mask_and_flip(bits, (1u << kWidth) - 1, kBias)) -
           bit_cast<float>(uint32(kBias));
  }
}

// It stands in for a PredicatedTileIterator of `Scaling::Dequantized`. A load only starts the reads
// of values and scales. The arithmetic happens when a vector is taken from the fragment.
template <class Stored, class Layout, class Tile, int Threads, int Alignment, class Scaling>
class DequantizingTileIterator {
 public:
  using Element = typename Scaling::Dequantized;

 private:
  using Values =
      PredicatedTileIterator<Stored, Layout, Tile, Threads, kVectorLength<Element, Alignment>>;
  using Scales = ScalesRef<Scaling>;

 public:
  using Map = typename Values::Map;
  using Vector = Packed<Element, Map::kVector>;

 private:
  static JC_CONSTEXPR int along(Coord at) { return Layout::kRowsContiguous ? at.column : at.row; }
  static JC_CONSTEXPR int across(Coord at) { return Layout::kRowsContiguous ? at.row : at.column; }

  // So many neighbours in a vector, and so many of a thread's accesses, share a scale.
  static constexpr Coord kStep{Scaling::Step::kRows, Scaling::Step::kColumns};
  static constexpr int kRun = smaller(along(kStep), Map::kVector);
  static constexpr int kSharers =
      along(Map::step(1)) > 0
          ? 1
          : smaller(Map::kAccesses, larger(1, across(kStep) / larger(1, across(Map::step(1)))));

 public:
  struct Fragment {
    static constexpr int kCount = Map::kAccesses;
    typename Values::Fragment values;
    typename Scales::Pending scales[kCount / kSharers][Map::kVector / kRun];
    bool valid[kCount];
    TensorRef<float, Strided> codebook;
    float tensor_scale;

    JC_DEVICE Vector operator[](int access) const {
      ValueOf<Element> results[Map::kVector];
#pragma unroll
      for (int index = 0; index < Map::kVector; ++index) {
        const BlockScale block = scales[access / kSharers][index / kRun].get();
        float value = as_float(values[access], index);
        if constexpr (Scaling::kHasCodebook) {
          value = codebook.load({0, values[access][index]}, valid[access])[0];
        }
        value = block.apply(value);
        results[index] = Scaling::kHasTensorScale ? value * tensor_scale : value;
      }
      // Beyond the edge, a zero point or a codebook would make the zeros into something else.
      Vector vector = Vector::from(results);
#pragma unroll
      for (uint32& word : vector.words.word) word &= -uint32(valid[access]);
      return vector;
    }
  };

  JC_DEVICE DequantizingTileIterator(const TensorRef<Stored, Layout>& values, const Scales& scales,
                                     Coord origin, Coord extent, int thread)
      : values_(values, origin, extent, thread),
        scales_(scales),
        first_(origin + Map::origin(thread)) {}

  JC_DEVICE void load(Fragment& fragment) const {
    values_.load(fragment.values);
    fragment.codebook = scales_.extra;
    // A thread's first access is inside the matrix if any is.
    fragment.tensor_scale =
        Scaling::kHasTensorScale ? scales_.extra.load({0, 0}, values_.valid(0))[0] : 1;
#pragma unroll
    for (int access = 0; access < Map::kAccesses; ++access) {
      fragment.valid[access] = values_.valid(access);
      if (access % kSharers != 0) continue;
#pragma unroll
      for (int index = 0; index < Map::kVector; index += kRun) {
        scales_.load(fragment.scales[access / kSharers][index / kRun],
                     first_ + Map::step(access) + Map::along(index), values_.valid(access));
      }
    }
  }

  // Moves one tile to the right.
  JC_DEVICE void advance() {
    values_.advance();
    first_.column += Tile::kColumns;
  }

 private:
  Values values_;
  Scales scales_;
  Coord first_;
};

}  // namespace jax_cutlass
