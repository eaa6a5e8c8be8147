// Static shapes and run-time positions.
#pragma once

#include <jax_cutlass/core/meta.h>

namespace jax_cutlass {

template <int Rows, int Columns>
struct Shape {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kCount = Rows * Columns;
};

template <int M, int N, int K>
struct GemmShape {
  static constexpr int kM = M;
  static constexpr int kN = N;
  static constexpr int kK = K;
};

struct Coord {
  int row;
  int column;

  JC_CONSTEXPR Coord operator+(Coord other) const {
    return {row + other.row, column + other.column};
  }
  JC_CONSTEXPR Coord operator-(Coord other) const {
    return {row - other.row, column - other.column};
  }
  JC_CONSTEXPR bool inside(Coord extent) const {
    return row < extent.row && column < extent.column;
  }
};

// One index for each batch axis, outermost first.
template <int Rank>
struct BatchCoord {
  uint32 index[Rank];
};

}  // namespace jax_cutlass
