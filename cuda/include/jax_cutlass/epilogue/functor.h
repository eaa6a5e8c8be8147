// What the epilogue applies to each element.
#pragma once

#include <jax_cutlass/core/meta.h>

namespace jax_cutlass {

// A functor derives from this and adds
//
//   static Tuple<Results...> apply(products..., operands...);
//
// which maps one element's values to its unrounded results. One that has a typical case also adds
//
//   static Tuple<Results...> apply_typical(products..., operands...);
//   static Tuple<bool> is_typical(operands..., int32 span);
//
// The second says whether the first is right for an element and the next `span` of its row.
struct Functor {
  static constexpr bool kHasTypicalCase = false;

  // Whether operand `Index` must be read, judging by the scalar operands before it.
  template <int Index, class Operands>
  static JC_DEVICE bool needs(const Operands&) {
    return true;
  }
};

// alpha * product + beta * c, less the terms that are not there. Its operands are the scalar alpha
// if `HasAlpha`, then the scalar beta and c if `HasSource`. As in BLAS, beta = 0 leaves c unread.
template <class T, bool HasAlpha = true, bool HasSource = true>
struct LinearScaling : Functor {
  static constexpr int kBeta = HasAlpha ? 1 : 0;

  template <int Index, class Operands>
  static JC_DEVICE bool needs(const Operands& operands) {
    if constexpr (HasSource && Index == kBeta + 1) {
      return get<kBeta>(operands).value() != 0;
    } else {
      return true;
    }
  }

  static JC_DEVICE Tuple<T> apply(T product) { return tuple_of(product); }
  static JC_DEVICE Tuple<T> apply(T product, T alpha) { return tuple_of(alpha * product); }

  static JC_DEVICE Tuple<T> apply(T product, T beta, T source) {
    return tuple_of(product + (beta == 0 ? T(0) : beta * source));
  }
  static JC_DEVICE Tuple<T> apply(T product, T alpha, T beta, T source) {
    return apply(alpha * product, beta, source);
  }
};

}  // namespace jax_cutlass
