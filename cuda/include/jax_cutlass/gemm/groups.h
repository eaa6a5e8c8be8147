// Schedules for a grouped GEMM, in which groups of sizes that only the device knows divide M or K.
// The last batch axis counts the groups.
#pragma once

#include <jax_cutlass/gemm/group_table.h>
#include <jax_cutlass/gemm/tile_scheduler.h>

namespace jax_cutlass {

// The tables that GroupTableKernel has written, one for each matrix.
struct GlobalGroupTable : SchedulerParams {
  int64 groups;
  GlobalAddress starts;

  JC_DEVICE GroupStart start(uint32 matrix, int group) const {
    const int64 entry = matrix * (groups + 2) + group;
    return bit_cast<GroupStart>(arch::load_global<8>(starts + 8 * entry, true));
  }
};

// The table of a single matrix, which each block of a persistent kernel works out for itself. That
// saves a launch, and a tile's search then never waits for L2.
template <int Run, int UnitHeight>
struct SharedGroupTable : SchedulerParams {
  int64 groups;
  GlobalAddress sizes;
  int64 length;
  // In shared memory, after all that the kernel itself uses.
  int64 table_offset;

  JC_DEVICE void prepare() const {
    GroupScan<Run>(groups, length, UnitHeight)
        .run({sizes, 0, Strided::from_strides(0, 1)},
             [&](int entry, Words<8> start) { arch::store_shared(address(entry), start); });
  }

  JC_DEVICE GroupStart start(uint32 /*matrix*/, int group) const {
    return bit_cast<GroupStart>(arch::load_shared<8>(address(group)));
  }

 private:
  JC_DEVICE SharedAddress address(int entry) const {
    return arch::shared_base() + uint32(table_offset) + 8 * entry;
  }
};

// Each group's tiles start at its own first row. The host allows for the most rows of units that
// any sizes can need, and gives the last batch axis the size 1.
template <class Table>
struct GroupsAlongM : Table {
  using Table::groups, Table::start;

  template <class Unit, int BatchRank>
  JC_DEVICE void adjust(Tile<BatchRank>& tile, uint32 matrix) const {
    const int unit_row = uint32(tile.origin.row) / Unit::kM;
    int group = 0;
    for (int count = groups + 1; count > 1; count -= count / 2) {
      if (start(matrix, group + count / 2).unit_row <= unit_row) group += count / 2;
    }
    const GroupStart first = start(matrix, group);
    const GroupStart next = start(matrix, group + 1);
    const bool is_spare = unit_row >= next.unit_row;
    tile.batch.index[BatchRank - 1] = group;
    tile.origin.row = is_spare ? 0 : tile.origin.row - first.unit_row * Unit::kM + first.index;
    tile.row_end = is_spare ? 0 : next.index;
    // One step that lies wholly outside the operands gives a product of zero.
    if (group == groups) tile.k_begin = tile.k_end = -Unit::kK;
  }
};

// Each group has a result of its own, and sums over its range of K.
template <class Table>
struct GroupsAlongK : Table {
  using Table::groups, Table::start;
  static constexpr bool kEndsInsideK = true;

  template <class Unit, int BatchRank>
  JC_DEVICE void adjust(Tile<BatchRank>& tile, uint32 matrix) const {
    const int group = tile.batch.index[BatchRank - 1];
    tile.k_begin = start(matrix / uint32(groups), group).index;
    tile.k_end = start(matrix / uint32(groups), group + 1).index;
  }
};

// For factors that are contiguous along K, in which TMA can start and stop only at whole steps. The
// main loop clears the parts of A that belong to other groups.
template <class Table>
struct AlignedGroupsAlongK : GroupsAlongK<Table> {
  static constexpr bool kEndsInsideK = false;

  template <class Unit, int BatchRank>
  JC_DEVICE void adjust(Tile<BatchRank>& tile, uint32 matrix) const {
    GroupsAlongK<Table>::template adjust<Unit>(tile, matrix);
    tile.k_skipped = uint32(tile.k_begin) % Unit::kK;
    tile.k_begin -= tile.k_skipped;
  }
};

}  // namespace jax_cutlass
