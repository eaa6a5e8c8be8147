// Elementwise operations with JAX's meaning, where that is not C++'s.
#pragma once

#include <jax_cutlass/core/element.h>

namespace jax_cutlass::math {

template <class T>
inline constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;
template <class T>
inline constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
inline constexpr int kWidth = 8 * sizeof(T);

// Integers wrap round, so their arithmetic is done unsigned.
template <class T>
using Wrapping = Conditional<kIsFloat<T>, T, Conditional<sizeof(T) == 8, uint64, uint32>>;

template <class T>
JC_DEVICE T highest() {
  if constexpr (kIsFloat<T>) {
    return bit_cast<float>(0x7f800000u);
  } else {
    return T(~0ull >> (64 - kWidth<T> + kIsSigned<T>));
  }
}

template <class T>
JC_DEVICE T lowest() {
  if constexpr (kIsFloat<T>) {
    return -highest<T>();
  } else {
    return kIsSigned<T> ? T(-1 - int64(highest<T>())) : T(0);
  }
}

template <class T>
JC_DEVICE T add(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
JC_DEVICE T subtract(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}

template <class T>
JC_DEVICE T multiply(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
JC_DEVICE T negate(T a) {
  return subtract(T(0), a);
}

template <class T>
JC_DEVICE T absolute(T a) {
  return kIsSigned<T> && a < T(1) ? negate(a) : a;
}

// Integer division never traps: x / 0 has all bits set, and x % 0 is x.
template <class T>
JC_DEVICE T divide(T a, T b) {
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? negate(a) : T(a / b);
}

template <class T>
JC_DEVICE T remainder(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

// NaN and both zeros map to themselves.
template <class T>
JC_DEVICE T sign(T a) {
  return a > 0 ? T(1) : kIsSigned<T> && a < T(0) ? T(-1) : a;
}

template <class T>
JC_DEVICE T maximum(T a, T b) {
  if constexpr (kSame<T, float>) {
    return arch::maximum(a, b);
  } else {
    return a > b || a != a ? a : b;
  }
}

template <class T>
JC_DEVICE T minimum(T a, T b) {
  if constexpr (kSame<T, float>) {
    return arch::minimum(a, b);
  } else {
    return a < b || a != a ? a : b;
  }
}

template <class T>
JC_DEVICE bool is_finite(T a) {
  return (kSame<T, float> ? fabsf(a) : fabs(a)) < highest<T>();
}

// A shift by the width or more, or by a negative count, shifts every bit out.
template <class T>
JC_DEVICE T shift_left(T a, T count) {
  return Format<T>::encode(count) < kWidth<T> ? T(Wrapping<T>(a) << count) : T(0);
}

template <class T>
JC_DEVICE T shift_right_logical(T a, T count) {
  return Format<T>::encode(count) < kWidth<T> ? T(Format<T>::encode(a) >> count) : T(0);
}

template <class T>
JC_DEVICE T shift_right_arithmetic(T a, T count) {
  const int64 at_top = int64(uint64(a) << (64 - kWidth<T>));
  const uint64 limited = smaller<uint64>(Format<T>::encode(count), kWidth<T> - 1);
  return T(at_top >> (64 - kWidth<T> + limited));
}

template <class T>
JC_DEVICE T population_count(T a) {
  return T(arch::population_count(Format<T>::encode(a)));
}

template <class T>
JC_DEVICE T leading_zeros(T a) {
  return T(arch::leading_zeros(Format<T>::encode(a)) - (64 - kWidth<T>));
}

// Rounds towards zero and saturates. NaN becomes 0.
template <class T, class Float>
JC_DEVICE T to_integer(Float a) {
  if (a >= Float(highest<T>())) return highest<T>();
  if (a <= Float(lowest<T>())) return lowest<T>();
  return a == a ? T(a) : T(0);
}

template <class To, class From>
JC_DEVICE ValueOf<To> reinterpret(ValueOf<From> a) {
  return Format<To>::decode(Format<From>::encode(a));
}

// Rounds to a narrower format that has no subnormals.
template <int Exponent, int Mantissa, class T>
JC_DEVICE T reduce_precision(T a) {
  using Bits = typename Format<T>::Bits;
  constexpr int kOwnMantissa = kSame<T, float> ? 23 : 52;
  constexpr int kOwnExponent = kWidth<T> - 1 - kOwnMantissa;
  constexpr Bits kSign = Bits(1) << (kWidth<T> - 1);
  Bits bits = bit_cast<Bits>(a);
  if constexpr (Mantissa < kOwnMantissa) {
    constexpr int kDropped = kOwnMantissa - Mantissa;
    bits += (Bits(1) << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
    bits = bits >> kDropped << kDropped;
  }
  if constexpr (Exponent < kOwnExponent) {
    const int power = int((bits & ~kSign) >> kOwnMantissa) - (1 << (kOwnExponent - 1)) + 1;
    constexpr int kBias = (1 << (Exponent - 1)) - 1;
    if (power > kBias) bits = (bits & kSign) | bit_cast<Bits>(highest<T>());
    if (power <= -kBias) bits &= kSign;
  }
  return a == a ? bit_cast<T>(bits) : a;
}

}  // namespace jax_cutlass::math
