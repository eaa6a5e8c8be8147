// Layouts of global memory: each maps a Coord to an offset in elements.
//
// kRowsContiguous says that neighbours in a row are neighbours in memory, so that vectors run along
// rows. kLinear says that offset(a + b) = offset(a) + offset(b).
#pragma once

#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

struct RowMajor {
  static constexpr bool kRowsContiguous = true;
  static constexpr bool kLinear = true;
  int64 leading;

  static JC_DEVICE RowMajor from_strides(int64 row, int64) { return {row}; }
  JC_DEVICE int64 operator()(Coord at) const { return at.row * leading + at.column; }
};

struct ColumnMajor {
  static constexpr bool kRowsContiguous = false;
  static constexpr bool kLinear = true;
  int64 leading;

  static JC_DEVICE ColumnMajor from_strides(int64, int64 column) { return {column}; }
  JC_DEVICE int64 operator()(Coord at) const { return at.column * leading + at.row; }
};

// Panels of `Width` columns, each row-major, `leading` elements apart.
template <int Width>
struct ColumnMajorInterleaved {
  static constexpr bool kRowsContiguous = true;
  static constexpr bool kLinear = false;
  int64 leading;

  static JC_DEVICE ColumnMajorInterleaved from_strides(int64, int64 panel) { return {panel}; }
  JC_DEVICE int64 operator()(Coord at) const {
    const uint32 column = at.column;
    return column / Width * leading + int64(at.row) * Width + column % Width;
  }
};

// Any two strides, zero included. Accesses are of single elements.
struct Strided {
  static constexpr bool kRowsContiguous = true;
  static constexpr bool kLinear = true;
  int64 row_stride;
  int64 column_stride;

  static JC_DEVICE Strided from_strides(int64 row, int64 column) { return {row, column}; }
  JC_DEVICE int64 operator()(Coord at) const {
    return at.row * row_stride + at.column * column_stride;
  }
};

}  // namespace jax_cutlass
