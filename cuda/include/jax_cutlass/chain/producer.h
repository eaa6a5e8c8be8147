// The warp that claims a chain's units, finds the tiles that are not closed, and loads them.
#pragma once

#include <jax_cutlass/chain/arguments.h>
#include <jax_cutlass/chain/pipeline.h>
#include <jax_cutlass/gemm/unit_sources.h>

namespace jax_cutlass {

// All lanes run it, so that they can read 32 entries of the table at once. One of them loads.
template <class Traits, class Pipeline, class Arguments>
class ChainProducer {
  using Visit = typename Pipeline::Visit;
  static constexpr int kOuterRank = Arguments::kOuterRank;
  static constexpr int kBatchRank = Arguments::kBatchRank;
  static constexpr uint32 kNoUnit = ~0u;

 public:
  JC_DEVICE ChainProducer(const Arguments& arguments, const Pipeline& pipeline)
      : arguments_(arguments), schedule_(arguments.schedule), pipeline_(pipeline) {}

  // A softmax may find that a row has no score above the mask's value, so that its closed tiles
  // count after all. Its unit then runs again with them. The consumers' answer is read only when
  // the visit's slot is needed again, so the producer still runs ahead.
  JC_DEVICE void run() {
    static_assert(Pipeline::kVisitSlots == 2);
    // The units in the older and the newer slot, if they left closed tiles out.
    uint32 older = kNoUnit, newer = kNoUnit;
    claim();
    while (true) {
      const bool repeats = older != kNoUnit && needs_closed_tiles();
      const uint32 unit = repeats ? older : next_unit();
      older = newer;
      newer = kNoUnit;
      if (unit < uint32(schedule_.units)) {
        const bool has_skipped = load_unit(unit, repeats ? TileKind::kClosed : TileKind::kPartial);
        if (Traits::Softmax::kMayNeedClosedTiles && has_skipped) newer = unit;
      } else if (older != kNoUnit) {
        // A unit beyond the last row passes the time until the other slot has its answer.
        const Visit idle{0, int(arguments_.m), true, {}};
        send(idle);
        load_rows(idle);
      } else {
        send({-1, 0, true, {}});
        return;
      }
    }
  }

 private:
  // One bit for each of 32 tiles in a row.
  struct Tiles {
    uint32 taken;
    uint32 open;
    uint32 skipped;
  };

  JC_DEVICE void claim() {
    if (arch::lane_index() == 0) {
      claimed_ = claim_unit<Shape<1, 1>>(schedule_.counter, schedule_.units, claims_++);
    }
  }

  // The next claim travels while this unit loads.
  JC_DEVICE uint32 next_unit() {
    const uint32 unit = arch::shuffle(claimed_, 0);
    if (unit < uint32(schedule_.units)) claim();
    return unit;
  }

  JC_DEVICE bool needs_closed_tiles() const {
    return arch::or_of_lanes(arch::elect_one() && pipeline_.needs_closed_tiles());
  }

  // Loads the tiles whose kind is at least `least`. Returns whether it left any closed one out.
  JC_DEVICE bool load_unit(uint32 unit, TileKind least) {
    Visit visit = first_visit(unit);
    const int first = visit.batch.index[kOuterRank - 1] * int(schedule_.part_stride);
    const int end =
        smaller(first + int(schedule_.part_tiles), divide_up(arguments_.n, Traits::kColumns));
    uint32 skipped = 0;
    for (bool is_first = true; !visit.is_last; is_first = false) {
      if (!is_first) advance_inner_axes(visit);
      visit.is_last = is_last_matrix(visit);
      visit.steps = 0;
#pragma unroll 1
      for (int start = first; start < end; start += kWarpSize) {
        const Tiles tiles = look_up(visit, start, end, least);
        visit.steps += arch::population_count(tiles.taken);
        skipped |= tiles.skipped;
      }
      send(visit);
      if (is_first || Traits::kLoadsRowsForEachVisit) load_rows(visit);
#pragma unroll 1
      for (int start = first; start < end; start += kWarpSize) {
        load_steps(visit, start, look_up(visit, start, end, least));
      }
    }
    return skipped;
  }

  JC_DEVICE Visit first_visit(uint32 unit) const {
    const uint32 row_tiles = schedule_.row_tiles;
    const uint32 band_units = uint32(schedule_.band_matrices) * row_tiles;
    const uint32 band_start = unit / band_units * band_units;
    const uint32 matrices = smaller(band_units, uint32(schedule_.units) - band_start) / row_tiles;
    const uint32 turn = (unit - band_start) / matrices;
    uint32 matrix = band_start / row_tiles + (unit - band_start) % matrices;

    Visit visit{};
    visit.row = (schedule_.is_descending ? row_tiles - 1 - turn : turn) * Traits::kRows;
#pragma unroll
    for (int axis = kOuterRank - 1; axis > 0; --axis) {
      visit.batch.index[axis] = matrix % uint32(arguments_.batch_sizes[axis]);
      matrix /= uint32(arguments_.batch_sizes[axis]);
    }
    visit.batch.index[0] = matrix;
    return visit;
  }

  JC_DEVICE void advance_inner_axes(Visit& visit) const {
    bool carries = true;
#pragma unroll
    for (int axis = kBatchRank - 1; axis >= kOuterRank; --axis) {
      uint32& index = visit.batch.index[axis];
      index += carries;
      carries = index == uint32(arguments_.batch_sizes[axis]);
      if (carries) index = 0;
    }
  }

  JC_DEVICE bool is_last_matrix(const Visit& visit) const {
    bool is_last = true;
#pragma unroll
    for (int axis = kOuterRank; axis < kBatchRank; ++axis) {
      is_last &= visit.batch.index[axis] + 1 == uint32(arguments_.batch_sizes[axis]);
    }
    return is_last;
  }

  JC_DEVICE Tiles look_up(const Visit& visit, int start, int end, TileKind least) const {
    const int lane = arch::lane_index();
    const bool is_inside = start + lane < end;
    TileKind kind = is_inside ? TileKind::kOpen : TileKind::kForeign;
    if (arguments_.table.data != 0) {
      const auto table = arguments_.table.template matrix<uint8, Strided>(visit.batch);
      kind = TileKind(table.load({visit.row / Traits::kRows, start + lane}, is_inside)[0]);
    }
    const auto lanes_with = [&](bool holds) { return arch::or_of_lanes(uint32(holds) << lane); };
    return {lanes_with(kind >= least), lanes_with(kind == TileKind::kOpen),
            lanes_with(kind < least && kind != TileKind::kForeign)};
  }

  JC_DEVICE void send(const Visit& visit) {
    if (arch::elect_one()) pipeline_.send(visit);
    pipeline_.visits.advance();
  }

  JC_DEVICE void load_rows(const Visit& visit) {
    if (arch::elect_one()) pipeline_.rows.load(arguments_, visit.batch, {visit.row, 0});
    pipeline_.rows.advance();
  }

  JC_DEVICE void load_steps(const Visit& visit, int start, Tiles tiles) {
#pragma unroll 1
    for (uint32 left = tiles.taken; left != 0; left &= left - 1) {
      const int tile = arch::population_count(~left & (left - 1));
      const Step step{(start + tile) * Traits::kColumns, bool(tiles.open >> tile & 1)};
      if (arch::elect_one()) {
        pipeline_.send(step);
        pipeline_.early.load(arguments_, visit.batch, {visit.row, step.column});
        pipeline_.late.load(arguments_, visit.batch, {visit.row, step.column});
      }
      pipeline_.early.advance();
      pipeline_.late.advance();
    }
  }

  const Arguments& arguments_;
  const ChainSchedule& schedule_;
  Pipeline pipeline_;
  uint32 claimed_ = 0;
  uint32 claims_ = 0;
};

}  // namespace jax_cutlass
