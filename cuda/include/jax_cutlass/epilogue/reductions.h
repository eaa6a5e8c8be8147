// Ports that reduce a result. Each warp writes its own partial results, with no atomics, and the
// caller folds those.
#pragma once

#include <jax_cutlass/core/math.h>
#include <jax_cutlass/epilogue/fragment_iterator.h>
#include <jax_cutlass/epilogue/port.h>

namespace jax_cutlass {

template <class T>
struct Sum {
  using Value = T;
  static JC_DEVICE T identity() { return 0; }
  static JC_DEVICE T combine(T a, T b) { return math::add(a, b); }
};

template <class T>
struct Maximum {
  using Value = T;
  static JC_DEVICE T identity() { return math::lowest<T>(); }
  static JC_DEVICE T combine(T a, T b) { return math::maximum(a, b); }
};

template <class T>
struct Minimum {
  using Value = T;
  static JC_DEVICE T identity() { return math::highest<T>(); }
  static JC_DEVICE T combine(T a, T b) { return math::minimum(a, b); }
};

// Reduces along N. The tensor has one column for each warp across N.
template <class Fragments, class Reducer>
class PerRowReduction : public Port {
 public:
  using Value = typename Reducer::Value;

  JC_DEVICE void begin(const auto&) {
#pragma unroll
    for (auto& strip : totals_) {
#pragma unroll
      for (Value& total : strip) total = Reducer::identity();
    }
  }

  JC_DEVICE void write(const auto& access, int slice,
                       const typename Fragments::template Values<Value>& values) {
    const int lane = arch::lane_index();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(lane);
    const Coord remaining = access.remaining(first);
    auto& totals = totals_[Fragments::strip(slice)];
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      const bool inside = Fragments::step(element).column < remaining.column;
      Value& total = totals[Fragments::row_of(element)];
      total = inside ? Reducer::combine(total, values[element]) : total;
    }
    if (slice < Fragments::kSlices - Fragments::kStrips) return;

    const auto partials = access.template matrix<Value, Strided>();
#pragma unroll
    for (int index = 0; index < Fragments::kRows; ++index) {
      const Value total = Fragments::template reduce_row<Reducer>(totals[index]);
      const int row = Fragments::step(Fragments::element_at(index, 0)).row;
      partials.store(
          {access.origin.row + first.row + row, access.origin.column / Fragments::kWarpColumns},
          total, Fragments::leads_row(lane) && row < remaining.row);
    }
  }

 private:
  Value totals_[Fragments::kStrips][Fragments::kRows];
};

// Reduces along M. The tensor has one row for each warp down M.
template <class Fragments, class Reducer>
class PerColumnReduction : public Port {
 public:
  using Value = typename Reducer::Value;

  JC_DEVICE void write(const auto& access, int slice,
                       const typename Fragments::template Values<Value>& values) {
    const int lane = arch::lane_index();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(lane);
    const Coord remaining = access.remaining(first);
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      const bool inside = Fragments::step(element).row < remaining.row;
      Value& total = totals_[Fragments::column_of(element)];
      if (Fragments::strip(slice) == 0 && Fragments::row_of(element) == 0) {
        total = inside ? values[element] : Reducer::identity();
      } else {
        total = inside ? Reducer::combine(total, values[element]) : total;
      }
    }
    if (Fragments::strip(slice) < Fragments::kStrips - 1) return;

    const int first_kept = Fragments::template reduce_columns<Reducer>(totals_, lane);
    const auto partials = access.template matrix<Value, Strided>();
    const int row = Fragments::warp_row_index(access.regular_row);
    const bool leads = Fragments::leads_columns(lane);
#pragma unroll
    for (int index = 0; index < Fragments::kReducedColumns; ++index) {
      const int column = Fragments::step(Fragments::element_at(0, first_kept + index)).column;
      partials.store({row, access.origin.column + first.column + column}, totals_[index],
                     leads && column < remaining.column);
    }
  }

 private:
  Value totals_[Fragments::kColumns];
};

}  // namespace jax_cutlass
