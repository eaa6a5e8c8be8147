// The reductions that a port can run.
//
// A reducer has a `State`, which starts as `identity()`. `absorb` adds a Run of elements to it,
// `combine` joins the states of two lanes, and `stored` gives the partial result. `is_first` tells
// `absorb` that the state is still the identity.
#pragma once

#include <jax_cutlass/core/approximate.h>
#include <jax_cutlass/core/math.h>
#include <jax_cutlass/epilogue/fragment_iterator.h>

namespace jax_cutlass {

// The elements of one row or column that a lane holds in a slice, in rising order of position.
template <class T, int Count>
struct Run {
  T values[Count];
  // An element's position is `origin` and its step.
  int origin;
  int steps[Count];
  // False beyond the matrix's edge.
  bool inside[Count];
  // Whether the compiler knows them all to be inside.
  bool is_whole;
};

// The base of a reducer whose state is one value.
template <class T, class Reducer>
struct ValueReducer {
  using Value = T;
  using State = T;

  template <int Count>
  static JC_DEVICE T absorb(T total, const Run<T, Count>& run, bool is_first = false) {
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      if (is_first && index == 0) {
        total = run.inside[0] ? run.values[0] : total;
      } else {
        total = run.inside[index] ? Reducer::combine(total, run.values[index]) : total;
      }
    }
    return total;
  }
  static JC_DEVICE T stored(T total) { return total; }
};

template <class T>
struct Sum : ValueReducer<T, Sum<T>> {
  static JC_DEVICE T identity() { return 0; }
  static JC_DEVICE T combine(T a, T b) { return math::add(a, b); }
};

// The base of a reducer that gives one of its elements, so that their order does not matter.
template <class T, class Reducer>
struct ExtremeReducer : ValueReducer<T, Reducer> {
  // Of a whole run. It reads no state, so all the ports that need it share its instructions.
  template <int Count>
  static JC_DEVICE T extreme_of(const Run<T, Count>& run) {
    T extreme = run.values[0];
#pragma unroll
    for (int index = 1; index < Count; ++index) {
      extreme = Reducer::combine(extreme, run.values[index]);
    }
    return extreme;
  }

  template <int Count>
  static JC_DEVICE T absorb(T total, const Run<T, Count>& run, bool is_first = false) {
    if (!run.is_whole) return ValueReducer<T, Reducer>::absorb(total, run, is_first);
    return is_first ? extreme_of(run) : Reducer::combine(total, extreme_of(run));
  }
};

template <class T>
struct Maximum : ExtremeReducer<T, Maximum<T>> {
  static JC_DEVICE T identity() { return math::lowest<T>(); }
  static JC_DEVICE T combine(T a, T b) { return math::maximum(a, b); }
  // NaN beats any number, and nothing beats NaN.
  static JC_DEVICE bool beats(T a, T b) { return !(a <= b) && b == b; }
};

template <class T>
struct Minimum : ExtremeReducer<T, Minimum<T>> {
  static JC_DEVICE T identity() { return math::highest<T>(); }
  static JC_DEVICE T combine(T a, T b) { return math::minimum(a, b); }
  static JC_DEVICE bool beats(T a, T b) { return !(a >= b) && b == b; }
};

// An extreme value, and something that is measured against it. Only the latter is stored: the
// caller gets the extreme from a second port.
template <class T, class Other>
struct WithExtreme {
  T extreme;
  Other other;
};

template <class T, class Other>
JC_DEVICE WithExtreme<T, Other> exchange(WithExtreme<T, Other> state, int lane_mask) {
  return {exchange(state.extreme, lane_mask), exchange(state.other, lane_mask)};
}

// What elements with this maximum are measured from. As in jax.nn.logsumexp, it is always finite.
template <class T>
JC_DEVICE T shift_for(T maximum) {
  return math::is_finite(maximum) ? maximum : T(0);
}

template <class T>
JC_DEVICE T exponential(T x) {
  if constexpr (kSame<T, float>) {
    return approximate::exp2(1.44269504f * x);
  } else {
    return exp(x);
  }
}

// The sum of exp(value - shift).
template <class T>
struct SumOfExponentials {
  using Value = T;
  using State = WithExtreme<T, T>;

  static JC_DEVICE State identity() { return {Maximum<T>::identity(), 0}; }

  template <int Count>
  static JC_DEVICE State absorb(State state, const Run<T, Count>& run, bool is_first = false) {
    const T maximum = Maximum<T>::absorb(state.extreme, run, is_first);
    const T shift = shift_for(maximum);
    T sum = is_first ? T(0) : state.other * exponential(state.extreme - shift);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const T term = exponential(run.values[index] - shift);
      sum = run.inside[index] ? (is_first && index == 0 ? term : sum + term) : sum;
    }
    return {maximum, sum};
  }

  // The state that has the maximum keeps its scale, so one exponential will do.
  static JC_DEVICE State combine(State a, State b) {
    const T maximum = math::maximum(a.extreme, b.extreme);
    const T scale = exponential(math::minimum(a.extreme, b.extreme) - shift_for(maximum));
    const bool a_leads = a.extreme > b.extreme;
    return {maximum, (a_leads ? a.other : b.other) + (a_leads ? b.other : a.other) * scale};
  }

  static JC_DEVICE T stored(State state) { return state.other; }
};

template <class T>
struct Weighted {
  T value;
  T weight;
};

template <class T>
struct Differences {
  T maximum;
  T weight;
  T sum;
};

template <class T>
JC_DEVICE Differences<T> exchange(Differences<T> state, int lane_mask) {
  return {exchange(state.maximum, lane_mask), exchange(state.weight, lane_mask),
          exchange(state.sum, lane_mask)};
}

// The sum of weight * (value - shift), in which a weight of 0 leaves its element out. Subtracting
// the shift after the sum would cancel all the digits of large values.
template <class T>
struct SumOfDifferences {
  using Value = Weighted<T>;
  using State = Differences<T>;

  static JC_DEVICE State identity() { return {Maximum<T>::identity(), 0, 0}; }

  template <int Count>
  static JC_DEVICE State absorb(State state, const Run<Value, Count>& run, bool = false) {
    T maximum = state.maximum;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      maximum = run.inside[index] ? math::maximum(maximum, run.values[index].value) : maximum;
    }
    const T shift = shift_for(maximum);
    state = {maximum, state.weight, sum_from(state, shift)};
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const auto [value, weight] = run.values[index];
      const bool counts = run.inside[index] && weight != 0;
      state.weight = counts ? state.weight + weight : state.weight;
      state.sum = counts ? state.sum + weight * (value - shift) : state.sum;
    }
    return state;
  }

  static JC_DEVICE State combine(State a, State b) {
    const T maximum = math::maximum(a.maximum, b.maximum);
    const T shift = shift_for(maximum);
    return {maximum, a.weight + b.weight, sum_from(a, shift) + sum_from(b, shift)};
  }

  static JC_DEVICE T stored(State state) { return state.sum; }

 private:
  static JC_DEVICE T sum_from(State state, T shift) {
    return state.sum + state.weight * (shift_for(state.maximum) - shift);
  }
};

// The sum of exp(value - shift) * (value - shift), as an entropy needs. Its weights are the terms
// of SumOfExponentials, written alike so that the two ports share their instructions.
template <class T>
struct SumOfMoments {
  using Value = T;
  using State = Differences<T>;

  static JC_DEVICE State identity() { return {Maximum<T>::identity(), 0, 0}; }

  template <int Count>
  static JC_DEVICE State absorb(State state, const Run<T, Count>& run, bool is_first = false) {
    const T maximum = Maximum<T>::absorb(state.maximum, run, is_first);
    const T shift = shift_for(maximum);
    state = is_first ? State{maximum, 0, 0} : measured_from(state, maximum);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const T difference = run.values[index] - shift;
      const T weight = exponential(difference);
      state.weight = run.inside[index] ? state.weight + weight : state.weight;
      state.sum = run.inside[index] ? state.sum + weight * bounded(difference) : state.sum;
    }
    return state;
  }

  static JC_DEVICE State combine(State a, State b) {
    const T maximum = math::maximum(a.maximum, b.maximum);
    a = measured_from(a, maximum);
    b = measured_from(b, maximum);
    return {maximum, a.weight + b.weight, a.sum + b.sum};
  }

  static JC_DEVICE T stored(State state) { return state.sum; }

 private:
  // The exponential of anything lower is 0, and must not meet an infinity.
  static JC_DEVICE T bounded(T difference) { return math::maximum(difference, T(-1000)); }

  static JC_DEVICE State measured_from(State state, T maximum) {
    const T distance = state.maximum - shift_for(maximum);
    const T scale = exponential(distance);
    return {maximum, state.weight * scale, (state.sum + state.weight * bounded(distance)) * scale};
  }
};

// The first position of the extreme value, or of a NaN. It stays the greatest int while no element
// beats the identity.
template <class Extreme>
struct PositionOf {
  using Value = typename Extreme::Value;
  using State = WithExtreme<Value, int32>;

  static JC_DEVICE State identity() { return {Extreme::identity(), math::highest<int32>()}; }

  template <int Count>
  static JC_DEVICE State absorb(State state, const Run<Value, Count>& run, bool = false) {
    const bool fits_a_float = Count < 24 && run.steps[Count - 1] < 127;
    if (run.is_whole && Count > 4 && fits_a_float) return absorb_whole(state, run);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const Value value = run.values[index];
      const bool wins = run.inside[index] && Extreme::beats(value, state.extreme);
      state = {run.inside[index] ? Extreme::combine(state.extreme, value) : state.extreme,
               wins ? run.origin + run.steps[index] : state.other};
    }
    return state;
  }

  static JC_DEVICE State combine(State a, State b) {
    const int32 position = Extreme::beats(a.extreme, b.extreme)   ? a.other
                           : Extreme::beats(b.extreme, a.extreme) ? b.other
                                                                  : smaller(a.other, b.other);
    return {Extreme::combine(a.extreme, b.extreme), position};
  }

  static JC_DEVICE int32 stored(State state) { return state.other; }

 private:
  // Finds the extreme first and then looks for it, so that no comparison waits for another.
  template <int Count>
  static JC_DEVICE State absorb_whole(State state, const Run<Value, Count>& run) {
    const Value extreme = Extreme::extreme_of(run);
    int step = first_step(run, [&](Value value) { return value == extreme; });
    if (__builtin_expect(extreme != extreme, false)) {
      step = first_step(run, [](Value value) { return value != value; });
    }
    return {Extreme::combine(state.extreme, extreme),
            Extreme::beats(extreme, state.extreme) ? run.origin + step : state.other};
  }

  // Each match adds 2^-step to a float, whose exponent then tells the least step. Selections would
  // share the unit that compares, and additions do not.
  template <int Count>
  static JC_DEVICE int first_step(const Run<Value, Count>& run, auto matches) {
    float marks = 0;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      const float mark = bit_cast<float>((127 - run.steps[index]) << 23);
      marks = fmaf(matches(run.values[index]) ? 1.0f : 0.0f, mark, marks);
    }
    return 127 - (bit_cast<int32>(marks) >> 23);
  }
};

template <class T>
using ArgMaximum = PositionOf<Maximum<T>>;
template <class T>
using ArgMinimum = PositionOf<Minimum<T>>;

}  // namespace jax_cutlass
