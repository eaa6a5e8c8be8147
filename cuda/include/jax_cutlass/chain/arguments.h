// The one parameter of a chain kernel. Every field takes 8 bytes, as in GemmDesc.
#pragma once

#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

// A *unit* is one tile of rows of one matrix of the results. Its block *visits* each matrix of the
// batch axes that the results sum over, and takes a *step* for each tile of columns there.
struct ChainSchedule {
  int64 units;
  int64 row_tiles;
  // So many matrices take each tile of rows in turn, and their factors stay in L2 meanwhile.
  int64 band_matrices;
  // Whether the last tiles of rows come first, because they take the most steps.
  int64 is_descending;
  // Part p of a matrix has the `part_tiles` tiles of columns from p * part_stride on.
  int64 part_stride;
  int64 part_tiles;
  // See claim_unit.
  GlobalAddress counter;
};

// What a table says of a tile.
enum class TileKind : uint32 {
  // Another part has it.
  kForeign,
  // The mask hides all of it.
  kClosed,
  // The mask must be evaluated.
  kPartial,
  // The mask hides none of it.
  kOpen,
};

// The results have the first `OuterRank` batch axes, of which the last one numbers the parts.
template <int OuterRank, int InnerRank, int Factors, int Tensors>
struct ChainArguments {
  static constexpr int kOuterRank = OuterRank;
  static constexpr int kBatchRank = OuterRank + InnerRank;

  TensorMap maps[Factors];
  int64 m;
  int64 n;
  int64 batch_sizes[kBatchRank];
  TensorDesc<kBatchRank> factors[Factors];
  // The program's operands, the results, a softmax's maxima and totals, and the epilogues'
  // operands.
  TensorDesc<kBatchRank> tensors[Tensors];
  // How many columns each of those has.
  int64 widths[Tensors];
  // A byte for each tile, which is its TileKind. If its data is null, every tile is open.
  TensorDesc<kBatchRank> table;
  ChainSchedule schedule;
};

}  // namespace jax_cutlass
