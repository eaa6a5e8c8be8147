// A block's place in its cluster, and the blocks that it shares loads with.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

// The blocks that need the same tile of a factor, and this block's place among them.
struct Sharers {
  uint32 turn;
  uint16 ranks;
};

// Ranks run down the columns of a cluster of this shape. A row of blocks shares A, and a column B.
template <class Cluster>
class ClusterPlace {
 public:
  // The blocks in this one's row or column, itself included.
  static constexpr int kPeers = Cluster::kRows + Cluster::kColumns - 1;

  static JC_DEVICE uint32 rank() { return arch::block_index() % Cluster::kCount; }
  static JC_DEVICE uint32 row() { return rank() % Cluster::kRows; }
  static JC_DEVICE uint32 column() { return rank() / Cluster::kRows; }

  static JC_DEVICE Sharers in_row() {
    constexpr uint32 kFirstRow = ((1 << Cluster::kCount) - 1) / kFirstColumn;
    return {column(), uint16(kFirstRow << row())};
  }

  static JC_DEVICE Sharers in_column() {
    return {row(), uint16(kFirstColumn << column() * Cluster::kRows)};
  }

  // The rank of each peer: first those in the column, and then the rest of the row.
  static JC_DEVICE int peer(uint32 index) {
    if constexpr (kPeers == Cluster::kCount) return index;
    const uint32 along_row = rank() + (index - Cluster::kRows + 1) * Cluster::kRows;
    return index < Cluster::kRows ? rank() - row() + index : along_row % Cluster::kCount;
  }

 private:
  static constexpr uint32 kFirstColumn = (1 << Cluster::kRows) - 1;
};

}  // namespace jax_cutlass
