// The table of where each group starts, and the warp that works it out from their sizes.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

// Where a group starts: along its axis, and among the rows of units.
struct GroupStart {
  int index;
  int unit_row;
};

// Finds the start of each group, of the rows that are left over, and of nothing. The groups divide
// an axis of this `length` into units of this `height`. Negative sizes count as zero and groups are
// clipped at `length`, so no sizes can send a kernel out of bounds.
//
// Each lane takes `Run` neighbouring groups at a time, whose sizes it loads at once.
template <int Run>
class GroupScan {
 public:
  JC_DEVICE GroupScan(int groups, uint32 length, uint32 height)
      : groups_(groups), length_(length), height_(height) {}

  // Calls `store(entry, start)` for each entry of the table.
  JC_DEVICE void run(const TensorRef<int32, Strided>& sizes, auto store) const {
    uint32 indices = 0;
    uint32 units = 0;
    for (int done = 0; done < groups_ + 2; done += Run * kWarpSize) {
      const int first = done + Run * arch::lane_index();
      uint32 wanted[Run];
#pragma unroll
      for (int each = 0; each < Run; ++each) {
        wanted[each] = sizes.load({0, first + each}, first + each < groups_)[0];
      }
#pragma unroll
      for (int each = 0; each < Run; ++each) {
        const uint32 size = smaller<uint32>(larger(int(wanted[each]), 0), length_);
        wanted[each] = first + each < groups_ ? size : length_;
      }
      uint32 starts[Run];
      uint32 unit_rows[Run];
      scan(wanted, indices, starts);
#pragma unroll
      for (int each = 0; each < Run; ++each) {
        wanted[each] = (smaller(wanted[each], length_ - starts[each]) + height_ - 1) / height_;
      }
      scan(wanted, units, unit_rows);
#pragma unroll
      for (int each = 0; each < Run; ++each) {
        const GroupStart start{int(starts[each]), int(unit_rows[each])};
        if (first + each < groups_ + 2) store(first + each, bit_cast<Words<8>>(start));
      }
    }
  }

 private:
  JC_DEVICE uint32 add(uint32 one, uint32 other) const { return smaller(one + other, length_); }

  // Gives each value the sum of `total` and all values before it, and adds them all to `total`.
  JC_DEVICE void scan(const uint32 (&values)[Run], uint32& total, uint32 (&sums)[Run]) const {
    uint32 own = 0;
#pragma unroll
    for (const uint32 value : values) own = add(own, value);
    uint32 before = total;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      const uint32 other = arch::shuffle_xor(own, mask);
      if (arch::lane_index() & mask) before = add(before, other);
      own = add(own, other);
    }
    total = add(total, own);
#pragma unroll
    for (int each = 0; each < Run; ++each) {
      sums[each] = before;
      before = add(before, values[each]);
    }
  }

  int groups_;
  uint32 length_;
  uint32 height_;
};

}  // namespace jax_cutlass
