// The ports that round a result to bfloat16 and quantise it to float8, with a scale for each block
// of columns in each row. A warp's columns are whole blocks, so it needs no other warp's values.
#pragma once

#include <jax_cutlass/core/float8_recipe.h>
#include <jax_cutlass/epilogue/port.h>
#include <jax_cutlass/epilogue/reducers.h>

namespace jax_cutlass {

// Follows the greatest magnitude in each of a lane's rows, through the slices of a block.
template <class Fragments>
class BlockPort : public Port {
 public:
  using Value = float;

 protected:
  using Values = typename Fragments::template Values<float>;
  static constexpr int kParts = Float8Recipe::kBlock / Fragments::Slice::kColumns;
  static_assert(Fragments::kMatrixOrder && Fragments::kWarpColumns % Float8Recipe::kBlock == 0);

  // Which of its block's slices this is.
  static JC_CONSTEXPR int part(int slice) { return slice / Fragments::kStrips % kParts; }

  // Where the block of a slice starts, in one of the lane's rows.
  static JC_DEVICE Coord start(const auto& access, int slice, int row) {
    const int own = Fragments::lane_origin(arch::lane_index()).row +
                    Fragments::step(Fragments::element_at(row, 0)).row;
    return access.origin + Fragments::slice_origin(slice) +
           Coord{own, -part(slice) * Fragments::Slice::kColumns};
  }

  JC_DEVICE void follow(int slice, const Values& values) {
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      float& greatest = greatest_[Fragments::strip(slice)][Fragments::row_of(element)];
      const bool is_first = part(slice) == 0 && Fragments::column_of(element) == 0;
      const float magnitude = fabsf(values[element]);
      greatest = is_first ? magnitude : Greatest::combine(greatest, magnitude);
    }
  }

  // After a block's last slice. Rounding keeps the order, so it may come after the maximum.
  JC_DEVICE float scale(int slice, int row) const {
    const float greatest =
        Fragments::template reduce_row<Greatest>(greatest_[Fragments::strip(slice)][row]);
    return Float8Recipe::scale_for(Packed<BFloat16, 1>::from(&greatest)[0]);
  }

 private:
  using Greatest = Maximum<float>;

  float greatest_[Fragments::kStrips][Fragments::kRows] = {};
};

// Writes the scales: a matrix with a column for each block.
template <class Fragments>
class BlockScalesResult : public BlockPort<Fragments> {
  using Base = BlockPort<Fragments>;

 public:
  JC_DEVICE void write(const auto& access, int slice, const typename Base::Values& values) {
    this->follow(slice, values);
    if (Base::part(slice) + 1 < Base::kParts) return;
#pragma unroll
    for (int row = 0; row < Fragments::kRows; ++row) {
      const Coord at = Base::start(access, slice, row);
      const bool writes = Fragments::leads_row(arch::lane_index()) && at.inside(access.extent);
      access.template matrix<float, RowMajor>().store({at.row, at.column / Float8Recipe::kBlock},
                                                      this->scale(slice, row), writes);
    }
  }
};

// Writes the values. Slices wait in the registers that their sums have left, until the block's
// scale is known. It takes no shared memory, which a wide tile needs for its stages.
template <class Fragments>
class BlockValuesResult : public BlockPort<Fragments> {
  using Base = BlockPort<Fragments>;
  using Held = Packed<BFloat16, Fragments::kElements>;
  // The four lanes of a row store this many columns at a time, a vector each.
  static constexpr int kSpan = 64;

 public:
  JC_DEVICE void write(const auto& access, int slice, const typename Base::Values& values) {
    this->follow(slice, values);
    auto& block = held_[Fragments::strip(slice)];
    block[Base::part(slice)] = Held::from(&values[0]);
    if (Base::part(slice) + 1 < Base::kParts) return;
#pragma unroll
    for (int row = 0; row < Fragments::kRows; ++row) {
      const float factor = 1 / this->scale(slice, row);
      const Coord at = Base::start(access, slice, row) + Coord{0, arch::lane_index() % 4 * 16};
      const GlobalAddress address = access.template matrix<Float8E4M3, RowMajor>().address(at);
#pragma unroll
      for (int first = 0; first < Float8Recipe::kBlock; first += kSpan) {
        const auto vector = dealt_out(encode(block, row, first / 4, factor));
        arch::store_global(address + first, vector, at.inside(access.extent));
      }
    }
  }

 private:
  // Sixteen of the lane's own columns, from `first` on.
  static JC_DEVICE Words<16> encode(const Held (&block)[Base::kParts], int row, int first,
                                    float factor) {
    const auto scaled = [&](int column) {
      const Held& part = block[column / Fragments::kColumns];
      return part[Fragments::element_at(row, column % Fragments::kColumns)] * factor;
    };
    Words<16> words;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int column = first + 4 * index;
      words.word[index] = Float8Recipe::word(scaled(column), scaled(column + 1), scaled(column + 2),
                                             scaled(column + 3));
    }
    return words;
  }

  // A lane comes with two columns of every eight, and leaves with sixteen neighbours: lane l of a
  // row gets word l of each.
  static JC_DEVICE Words<16> dealt_out(Words<16> words) {
    uint32* word = words.word;
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) {
      const bool upper = arch::lane_index() & mask;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if (low & mask) continue;
        const uint32 other = arch::shuffle_xor(upper ? word[low] : word[low + mask], mask);
        word[low] = upper ? other : word[low];
        word[low + mask] = upper ? word[low + mask] : other;
      }
    }
    return {arch::permute_bytes(word[0], word[1], 0x5410),
            arch::permute_bytes(word[2], word[3], 0x5410),
            arch::permute_bytes(word[0], word[1], 0x7632),
            arch::permute_bytes(word[2], word[3], 0x7632)};
  }

  Held held_[Fragments::kStrips][Base::kParts] = {};
};

}  // namespace jax_cutlass
