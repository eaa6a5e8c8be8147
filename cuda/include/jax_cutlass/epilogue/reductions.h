// Ports that reduce a result. Each warp writes its own partial results, with no atomics, and the
// caller folds those.
#pragma once

#include <jax_cutlass/epilogue/port.h>
#include <jax_cutlass/epilogue/reducers.h>

namespace jax_cutlass {

// Reduces along N. The tensor has one column for each warp across N.
template <class Fragments, class Reducer>
class PerRowReduction : public Port {
 public:
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;

  JC_DEVICE void begin(const auto&) {
#pragma unroll
    for (auto& strip : totals_) {
#pragma unroll
      for (State& total : strip) total = Reducer::identity();
    }
  }

  JC_DEVICE void write(const auto& access, int slice,
                       const typename Fragments::template Values<Value>& values) {
    const int lane = arch::lane_index();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(lane);
    const Coord remaining = access.remaining(first);
    auto& totals = totals_[Fragments::strip(slice)];
#pragma unroll
    for (int row = 0; row < Fragments::kRows; ++row) {
      Run<Value, Fragments::kColumns> run;
      run.origin = access.origin.column + first.column;
      run.is_whole = access.is_inside;
#pragma unroll
      for (int index = 0; index < Fragments::kColumns; ++index) {
        const int element = Fragments::element_at(row, index);
        const int column = Fragments::step(element).column;
        run.values[index] = values[element];
        run.steps[index] = column;
        run.inside[index] = column < remaining.column;
      }
      totals[row] = Reducer::absorb(totals[row], run);
    }
    if (slice < Fragments::kSlices - Fragments::kStrips) return;

    const auto partials = access.template matrix<decltype(Reducer::stored(State())), Strided>();
#pragma unroll
    for (int index = 0; index < Fragments::kRows; ++index) {
      const State total = Fragments::template reduce_row<Reducer>(totals[index]);
      const int row = Fragments::step(Fragments::element_at(index, 0)).row;
      partials.store(
          {access.origin.row + first.row + row, access.origin.column / Fragments::kWarpColumns},
          Reducer::stored(total), Fragments::leads_row(lane) && row < remaining.row);
    }
  }

 private:
  State totals_[Fragments::kStrips][Fragments::kRows];
};

// Reduces along M. The tensor has one row for each warp down M.
template <class Fragments, class Reducer>
class PerColumnReduction : public Port {
 public:
  using Value = typename Reducer::Value;
  using State = typename Reducer::State;

  JC_DEVICE void write(const auto& access, int slice,
                       const typename Fragments::template Values<Value>& values) {
    const int lane = arch::lane_index();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(lane);
    const Coord remaining = access.remaining(first);
    const bool is_first = Fragments::strip(slice) == 0;
#pragma unroll
    for (int column = 0; column < Fragments::kColumns; ++column) {
      Run<Value, Fragments::kRows> run;
      run.origin = access.origin.row + first.row;
      run.is_whole = access.is_inside;
#pragma unroll
      for (int index = 0; index < Fragments::kRows; ++index) {
        const int element = Fragments::element_at(index, column);
        const int row = Fragments::step(element).row;
        run.values[index] = values[element];
        run.steps[index] = row;
        run.inside[index] = row < remaining.row;
      }
      const State before = is_first ? Reducer::identity() : totals_[column];
      totals_[column] = Reducer::absorb(before, run, is_first);
    }
    if (Fragments::strip(slice) < Fragments::kStrips - 1) return;

    const int first_kept = Fragments::template reduce_columns<Reducer>(totals_, lane);
    const auto partials = access.template matrix<decltype(Reducer::stored(State())), Strided>();
    const int row = Fragments::warp_row_index(access.regular_row);
    const bool leads = Fragments::leads_columns(lane);
#pragma unroll
    for (int index = 0; index < Fragments::kReducedColumns; ++index) {
      const int column = Fragments::step(Fragments::element_at(0, first_kept + index)).column;
      partials.store({row, access.origin.column + first.column + column},
                     Reducer::stored(totals_[index]), leads && column < remaining.column);
    }
  }

 private:
  State totals_[Fragments::kColumns];
};

}  // namespace jax_cutlass
