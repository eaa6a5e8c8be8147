// The scales and zero points of a quantised factor.
#pragma once

#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

struct Absent {};
// Sixteen floats, which the stored values index.
struct Codebook {};
// One float, which multiplies the whole matrix.
struct TensorScale {};

inline constexpr int kCodebookEntries = 16;

// A factor's stored values stand for `(value - zero point) * scale`, rounded to `Dequantized`.
// Either array may be `Absent`. Each of their elements serves a `Block` of the factor, in which 0
// spans the whole axis. In every tile of the kernel, the cells of the shape `Step` lie within one
// block each.
//
// Without zero points, each matrix may have a Codebook or a TensorScale as its `Extra`. One aligned
// load can bring `Vector` scales of a row.
template <class Dequantized_, class Scale_, class ZeroPoint_, class Block_, class Step_,
          class Extra = Absent, int Vector = 1>
struct Scaling {
  using Dequantized = Dequantized_;
  using Scale = Scale_;
  using ZeroPoint = ZeroPoint_;
  using Block = Block_;
  using Step = Step_;
  static constexpr bool kHasScale = !kSame<Scale, Absent>;
  static constexpr bool kHasZeroPoint = !kSame<ZeroPoint, Absent>;
  static constexpr bool kHasCodebook = kSame<Extra, Codebook>;
  static constexpr bool kHasTensorScale = kSame<Extra, TensorScale>;
  static constexpr int kVector = Vector;
  static_assert(!kHasZeroPoint || (kSame<Extra, Absent> && Vector == 1));
};

// For a factor that is multiplied as it is stored.
using Unscaled = Scaling<Absent, Absent, Absent, Shape<0, 0>, Shape<1, 1>>;

// Whether a 16-bit float is known to hold every value of a scale's or a zero point's format.
template <class Wide, class T>
inline constexpr bool kHolds =
    kSame<T, Absent> || kSame<T, Wide> || kSame<T, Int4> || kSame<T, UInt4> || kSame<T, int8> ||
    kSame<T, uint8> || kIsFloat8<T> || (kSame<T, Float8E8M0> && kSame<Wide, BFloat16>);

// What applies to one block.
struct BlockScale {
  float scale;
  float zero_point;

  JC_DEVICE float apply(float value) const { return (value - zero_point) * scale; }
};

// One element of any format, from its load until it is needed.
template <class Element>
struct PendingElement {
  Packed<Element, 1> bits;
  uint32 shift;

  JC_DEVICE void load(const TensorRef<Element, Strided>& matrix, Coord at, bool valid) {
    const int64 offset = matrix.start + matrix.layout(at);
    constexpr bool kIsNibble = kBits<Element> == 4;
    const int64 bytes = kIsNibble ? offset >> 1 : offset * (kBits<Element> / 8);
    bits.words = arch::load_global<Packed<Element, 1>::kBytes>(matrix.data + bytes, valid);
    shift = kIsNibble ? uint32(offset) % 2 * 4 : 0;
  }

  JC_DEVICE float value_or(float) const {
    auto shifted = bits;
    shifted.words.word[0] >>= shift;
    return float(shifted[0]);
  }
};

template <>
struct PendingElement<Absent> {
  JC_DEVICE void load(const auto&, Coord, bool) {}
  JC_DEVICE float value_or(float absent) const { return absent; }
};

// The scales of one matrix, by the coordinates of its values.
template <class Scaling>
struct ScalesRef {
  TensorRef<typename Scaling::Scale, Strided> scales;
  TensorRef<typename Scaling::ZeroPoint, Strided> zero_points;
  // One row: the codebook or the tensor scale.
  TensorRef<float, Strided> extra;

  struct Pending {
    PendingElement<typename Scaling::Scale> scale;
    PendingElement<typename Scaling::ZeroPoint> zero_point;

    JC_DEVICE BlockScale get() const { return {scale.value_or(1), zero_point.value_or(0)}; }
  };

  // Zeros unless `valid`.
  JC_DEVICE void load(Pending& pending, Coord at, bool valid) const {
    pending.scale.load(scales, block_of(at), valid);
    pending.zero_point.load(zero_points, block_of(at), valid);
  }

  // The scales of `Scaling::kVector` blocks along K, from a multiple of as many.
  JC_DEVICE auto load_vector(Coord at, bool valid) const {
    using Vector = Packed<typename Scaling::Scale, Scaling::kVector>;
    return Vector{arch::load_global<Vector::kBytes>(scales.address(block_of(at)), valid)};
  }

  // For `Count` blocks along K from `at` on, with no zero points. The matrix goes on for `length`
  // columns. It takes one load if they are an aligned vector in every row.
  template <int Count>
  JC_DEVICE void load_along_k(Pending (&pending)[Count], Coord at, int length, bool valid) const {
    using Vector = Packed<typename Scaling::Scale, Count>;
    constexpr int kBlock = Scaling::Block::kColumns;
    const auto rest = scales.from(block_of({0, at.column}));
    const auto line = rest.from(block_of({at.row, 0}));
    if (length > (Count - 1) * kBlock && rest.layout.column_stride == 1 &&
        rest.layout.row_stride % Count == 0 && rest.data % Vector::kBytes == 0) {
      const auto words = arch::load_global<Vector::kBytes>(line.data, valid);
#pragma unroll
      for (int block = 0; block < Count; ++block) {
        const uint32 bit = block * Vector::kWidth;
        pending[block].scale = {{{words.word[bit / 32]}}, bit % 32};
      }
    } else {
#pragma unroll
      for (int block = 0; block < Count; ++block) {
        pending[block].scale.load(line, {0, block}, valid && block * kBlock < length);
      }
    }
  }

 private:
  static JC_DEVICE Coord block_of(Coord at) {
    using Block = typename Scaling::Block;
    return {index<Block::kRows>(at.row), index<Block::kColumns>(at.column)};
  }

  template <int Length>
  static JC_DEVICE int index(uint32 position) {
    return Length == 0 ? 0 : position / larger(Length, 1);
  }
};

// Those that a problem's description has for a factor. `factor` counts A as 0, and the Bs from 1.
template <class Scaling, class Desc>
JC_DEVICE ScalesRef<Scaling> scales_of(const Desc& desc, int factor,
                                       const BatchCoord<Desc::kBatchRank>& batch) {
  if constexpr (Scaling::kHasScale) {
    const auto& [first, second] = desc.scales[factor];
    return {first.template matrix<typename Scaling::Scale, Strided>(batch),
            second.template matrix<typename Scaling::ZeroPoint, Strided>(batch),
            second.template matrix<float, Strided>(batch)};
  } else {
    return {};
  }
}

}  // namespace jax_cutlass
