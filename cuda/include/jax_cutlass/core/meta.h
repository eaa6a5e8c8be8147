// The little of <type_traits>, <utility> and <tuple> that the kernels need.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass {

template <bool Condition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool Condition, class Then, class Else>
using Conditional = typename Choice<Condition, Then, Else>::Type;

template <class... Types>
struct List {
  static constexpr int kSize = sizeof...(Types);
};

template <int... Values>
struct Indices {};
template <int Count, int... Values>
struct CountUp : CountUp<Count - 1, Count - 1, Values...> {};
template <int... Values>
struct CountUp<0, Values...> {
  using Type = Indices<Values...>;
};
template <int Count>
using IndicesBelow = typename CountUp<Count>::Type;

template <int Index, class T>
struct TupleItem {
  T item;
};
template <class Positions, class... Types>
struct TupleOf;
template <int... Positions, class... Types>
struct TupleOf<Indices<Positions...>, Types...> : TupleItem<Positions, Types>... {};

template <class... Types>
struct Tuple : TupleOf<IndicesBelow<sizeof...(Types)>, Types...> {};

template <class... Types>
JC_DEVICE Tuple<Types...> tuple_of(const Types&... items) {
  return {{{items}...}};
}

template <int Index, class T>
JC_DEVICE T& get(TupleItem<Index, T>& tuple) {
  return tuple.item;
}
template <int Index, class T>
JC_DEVICE const T& get(const TupleItem<Index, T>& tuple) {
  return tuple.item;
}

template <class T>
JC_CONSTEXPR T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
JC_CONSTEXPR T larger(T a, T b) {
  return a < b ? b : a;
}

// It cannot overflow, and 0 gives 1.
JC_CONSTEXPR int divide_up(int value, int divisor) { return (value - 1) / divisor + 1; }
JC_CONSTEXPR int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

}  // namespace jax_cutlass
