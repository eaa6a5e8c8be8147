// Numbers the tiles of a problem, and says where each lies.
#pragma once

#include <jax_cutlass/core/shape.h>
#include <jax_cutlass/tile/cluster.h>

namespace jax_cutlass {

template <int BatchRank>
struct Tile {
  Coord origin;
  // The rows from here on are not this tile's to store.
  int row_end;
  // Where it would start if the tiles lay end to end, as they do unless groups divide M.
  int regular_row;
  int k_begin;
  int k_end;
  // So many elements from `k_begin` on are another group's. See AlignedGroupsAlongK.
  int k_skipped = 0;
  BatchCoord<BatchRank> batch;
};

// What the scheduler divides by: the units of a matrix and of a band, and the rows of a whole band
// and of the last one.
enum class Divisor { kMatrix, kBand, kRows, kLastRows };

// A unit of work is one tile for each block of a cluster.
struct SchedulerParams {
  int64 units;
  int64 unit_rows;
  int64 unit_columns;
  int64 band_rows;
  // If not 0, K is split into ranges of this length, by the outermost batch axis or in a cluster.
  int64 split_length;

  // Whether a range of K can stop at any index, with other data after it.
  static constexpr bool kEndsInsideK = false;
  static constexpr int kFurtherTerms = 0;
  static constexpr bool kHasCounter = false;
  static constexpr int kClusterSplits = 1;

  // In HopperKernel, one warp calls this before the block synchronises.
  JC_DEVICE void prepare() const {}

  // A derived schedule may move a tile here. `Unit` is the GemmShape of a cluster's tiles.
  template <class Unit, int BatchRank>
  JC_DEVICE void adjust(Tile<BatchRank>&, uint32 /*matrix*/) const {}

  JC_DEVICE uint32 divide(uint32 value, uint32 divisor, Divisor) const { return value / divisor; }
};

// A schedule in which each tile has a cluster, whose blocks take one range of K each.
template <int Splits>
struct SplitInCluster : SchedulerParams {
  static constexpr int kClusterSplits = Splits;
};

// A schedule that multiplies instead of dividing. Three divisions would hold up every tile.
template <class Params = SchedulerParams>
struct WithReciprocals : Params {
  // For each Divisor: a multiplier in the low half, and a shift in the high half.
  uint64 reciprocals[4];

  // For values below 2^31.
  JC_DEVICE uint32 divide(uint32 value, uint32, Divisor which) const {
    const uint64 reciprocal = reciprocals[int(which)];
    return uint64(value) * uint32(reciprocal) >> uint32(reciprocal >> 32);
  }
};

// A schedule for a sum of products. K runs on through further pairs of factors, each from a whole
// step, and TMA fills the gaps with zeros. Their maps are the kernel's last.
template <class Params, int Count>
struct WithFurtherTerms : Params {
  static constexpr int kFurtherTerms = Count;
  int64 term_starts[Count];
};

// A schedule whose units HopperKernel claims from a counter. See ClaimedUnits.
template <class Params>
struct WithCounter : Params {
  static constexpr bool kHasCounter = true;
  GlobalAddress counter;
};

// Units run down bands of a few rows, and bands alternate in direction, so that the tiles in flight
// share their operands in L2. Iterating deals them out to clusters in turn, so a grid of any size
// covers any problem.
template <class Desc, class TileShape, class Cluster = Shape<1, 1>, class Params = SchedulerParams>
class TileScheduler {
 public:
  using Tile = jax_cutlass::Tile<Desc::kBatchRank>;

  class Iterator {
   public:
    JC_DEVICE Iterator(const TileScheduler& scheduler, uint32 unit)
        : scheduler_(scheduler), unit_(unit) {}
    JC_DEVICE Tile operator*() const { return scheduler_.tile(unit_); }
    JC_DEVICE void operator++() { unit_ += arch::block_count() / Cluster::kCount; }
    JC_DEVICE bool operator!=(uint32 end) const { return unit_ < end; }

   private:
    const TileScheduler& scheduler_;
    uint32 unit_;
  };

  JC_DEVICE TileScheduler(const Desc& desc, const Params& params) : desc_(desc), params_(params) {}

  JC_DEVICE Iterator begin() const { return {*this, arch::block_index() / Cluster::kCount}; }
  JC_DEVICE uint32 end() const { return uint32(params_.units) * Params::kClusterSplits; }

  // This block's tile of a unit.
  JC_DEVICE Tile tile(uint32 unit) const {
    const uint32 rows = params_.unit_rows;
    const uint32 columns = params_.unit_columns;
    const uint32 band_rows = params_.band_rows;
    const uint32 split = unit % Params::kClusterSplits;
    unit /= Params::kClusterSplits;
    Tile tile;

    const uint32 matrix = params_.divide(unit, rows * columns, Divisor::kMatrix);
    unit -= matrix * rows * columns;
    uint32 outer = matrix;
#pragma unroll
    for (int axis = Desc::kBatchRank - 1; axis > 0; --axis) {
      tile.batch.index[axis] = outer % uint32(desc_.batch_sizes[axis]);
      outer /= uint32(desc_.batch_sizes[axis]);
    }
    tile.batch.index[0] = outer;

    const uint32 band = params_.divide(unit, band_rows * columns, Divisor::kBand);
    unit -= band * band_rows * columns;
    const uint32 height = smaller(band_rows, rows - band * band_rows);
    const uint32 across =
        params_.divide(unit, height, height == band_rows ? Divisor::kRows : Divisor::kLastRows);
    const uint32 row = band * band_rows + unit - across * height;
    const uint32 column = band % 2 ? columns - 1 - across : across;
    using Place = ClusterPlace<Cluster>;
    tile.origin = {int((row * Cluster::kRows + Place::row()) * TileShape::kM),
                   int((column * Cluster::kColumns + Place::column()) * TileShape::kN)};

    tile.row_end = desc_.m;
    tile.regular_row = tile.origin.row;

    const uint32 length = params_.split_length;
    tile.k_begin = (Params::kClusterSplits > 1 ? split : outer) * length;
    tile.k_end = length ? smaller(tile.k_begin + length, uint32(desc_.k)) : desc_.k;
    using Unit =
        GemmShape<Cluster::kRows * TileShape::kM, Cluster::kColumns * TileShape::kN, TileShape::kK>;
    params_.template adjust<Unit>(tile, matrix);
    return tile;
  }

 private:
  const Desc& desc_;
  const Params& params_;
};

}  // namespace jax_cutlass
